"""The simulator refuses the requests and flags that the real engines' own models and parsers refuse, and no others."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

from slurm_bench.node.simulator import flag_values, request_models
from slurm_bench.node.simulator.request_models import CHAT, GENERATE, MODELS
from tests.helpers.support import ROOT, tool

VALUES = [-3, -1, 0, 0.5, 1, 1.5, 3, 40, "1", "word", True, [], {}]
WORDS = ["1", "0.5", "8k", "8Ki", "auto", "word", "{}", ""]


def request_with(path, fields):
    if path == GENERATE:
        return {"input_ids": [1], "sampling_params": {"max_new_tokens": 8, **fields}}
    prompt = {"messages": [{"role": "user", "content": "a"}]} if path == CHAT else {"prompt": "a"}
    return {"model": "model", "stream": True, "max_tokens": 8, **prompt, **fields}


def probes(engine):
    requests = []
    for (kind, path), model in MODELS.items():
        changes = [{name: value} for name in model.fields for value in VALUES]
        if path == GENERATE:  # SGLang lets a fractional top_k pass this check, though its sampler needs an integer.
            changes.remove({"top_k": 1.5})
        changes += [{}, {"unheard_of": 1}, {"stream": False, "stream_options": {"include_usage": True}}]
        changes += [{name: None} for name in model.allowed or ()]
        requests += [(path, request_with(path, change)) for change in changes if kind == engine]
    commands = [(name, word) for name in flag_values.KINDS[engine] for word in WORDS]
    return requests, commands + [(name, word) for name in flag_values.FOREIGN[engine] for word in ("1", "{}", "")]


def real_verdicts(engine, requests, commands, file):
    argvs = [[f"--{name}", *word.split()] for name, word in commands]
    file.write_text(json.dumps({"requests": requests, "commands": argvs}))
    script = ROOT / "tests/helpers/engines/verdicts.py"
    subprocess.run([tool(f"{engine}/bin/python"), "-I", script, engine, file], check=True, timeout=600)
    verdicts = json.loads(file.read_text())
    return verdicts["requests"] + verdicts["commands"]


def simulated_verdicts(engine, requests, commands):
    found = [request_models.find_problem(engine, path, body) for path, body in requests]
    return [*map(bool, found), *(bool(flag_values.find_problem(engine, {name: word})) for name, word in commands)]


def disagreements(engine, folder):
    requests, commands = probes(engine)
    real = real_verdicts(engine, requests, commands, folder / f"{engine}.json")
    verdicts = zip(requests + commands, real, simulated_verdicts(engine, requests, commands), strict=True)
    return [(engine, probe, "refused" if refused else "taken") for probe, refused, ours in verdicts if refused != ours]


def test_the_simulator_refuses_what_the_engines_refuse(tmp_path):
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda engine: disagreements(engine, tmp_path), ("vllm", "sglang")))
    assert found == [[], []]
