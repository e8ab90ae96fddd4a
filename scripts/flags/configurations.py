"""Have an engine build its configuration from planned commands, for a stand-in model and without a GPU."""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from scripts.flags.commands import ENV, PROGRAMS, Command
from slurm_bench.node.client.words import write_tokenizer
from slurm_bench.plan.preflight import settings_check
from slurm_bench.stack.engines import ENGINES

_MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "num_hidden_layers": 4,
    "num_experts": 64,
    "max_position_embeddings": 2**20,
    "torch_dtype": "bfloat16",
}
"""Wide and long enough for every layout and recipe. It has no weights."""
_OUT_OF_REACH = re.compile(
    r"megamoe needs a CUDA|couldn't connect to|Invalid repository ID|its parser refuses it|EngramConfig requires"
)
"""It needs a GPU, a draft model or a model with Engram layers. What a parser refuses has been reported already."""
_TOO_LONG = str(2 * 2**20)


def _on_a_cpu(package: str, command: Command, model: Path) -> list[str]:
    argv = list(command.argv[ENGINES[package].parser_skips - PROGRAMS[command.program][2] :])
    if package == "vllm":
        return [str(model), *argv[1:]]
    argv[argv.index("--model-path") + 1] = str(model)
    if "--disaggregation-ib-device" in argv:
        at = argv.index("--disaggregation-ib-device")
        del argv[at : at + 2]
    return [*argv, "--device", "cpu"]


def problems(package: str, commands: list[Command], home: Path, folder: Path) -> Iterator[str]:
    engine, python = ENGINES[package], str(home / "bin/python")
    model = folder / "model"
    model.mkdir()
    write_tokenizer(model)
    (model / "config.json").write_text(json.dumps(_MODEL))
    plain = _on_a_cpu(package, commands[0], model)

    done = subprocess.run([python, *settings_check(engine)[1:], *plain, "--no-such-flag"], capture_output=True, env=ENV)
    if done.returncode != 2:
        yield f"the check of doctor --deep exits {done.returncode} on a flag that does not exist"

    # A build takes seconds, so of the commands that differ only in their numbers the first stands for all.
    distinct: dict[str, Command] = {}
    for command in commands:
        distinct.setdefault(re.sub(r"[\d ]+", " ", " ".join(command.argv)), command)
    orders = [{"argv": _on_a_cpu(package, command, model), "env": dict(command.env)} for command in distinct.values()]
    orders.append({"argv": [*plain, f"--{engine.context_flag}", _TOO_LONG], "env": {}})
    file = folder / "configurations.json"
    file.write_text(json.dumps({"engine": package, "check": engine.settings_check, "commands": orders}))
    program = [python, "-I", str(Path(__file__).with_name("configure.py")), str(file)]
    done = subprocess.run(program, capture_output=True, env=ENV)
    if done.returncode:
        yield f"no configuration was built: {done.stderr.decode()[-1500:]}"
        return
    *verdicts, too_long = json.loads(file.with_suffix(".verdicts").read_text())
    if _TOO_LONG not in too_long:
        yield f"a context longer than the model's is not refused for that: {too_long}"
    print(f"{home.name}: built {verdicts.count('')} of {len(verdicts)} configurations", flush=True)
    yield from (verdict for verdict in verdicts if verdict and not _OUT_OF_REACH.search(verdict))
