"""A colleague's command, or an engine's own config file, becomes a recipe."""

from pathlib import Path

import pytest

import slurm_bench as sb
from tests.helpers.support import cli

VLLM = """\
#!/bin/bash
set -euo pipefail  # it's strict
MODEL="org/big model"
TP=${TP:-4}
EXTRA="--enforce-eager --seed 7"
export VLLM_USE_DEEP_GEMM=1 HF_TOKEN=hf_abcdefghijklmnop
NOT_EXPORTED=1
cat >notes <<'END'
don't vllm serve this
END
CUDA_VISIBLE_DEVICES=0,1 NCCL_DEBUG='a $b' nohup numactl -m 0 /opt/bin/vllm serve "$MODEL" \\
    -tp $TP -dp=2 -ep --port 8000 $EXTRA \\
    --max-model-len=512 --api-key open-sesame \\
    --max-num-seqs "$(touch was-run)" --download-dir $SCRATCH/hf \\
    --speculative-config '{"method": "mtp"}' > "log file" 2>&1 &
wait
"""
SGLANG = """\
python3 -u -m sglang.launch_server --model-path org/m --tp 8 --disaggregation-mode prefill \\
  --disaggregation-transfer-backend mori &
python -m sglang.launch_server --model-path org/m --tp-size 8 --dp-size 8 --enable-dp-attention --ep-size 8 \\
  --disaggregation-mode decode --moe-a2a-backend mori --port 1 &
python -m sglang.launch_server --model-path org/m --tp-size 8 --dp-size 8 --enable-dp-attention --ep-size 8 \\
  --disaggregation-mode decode --moe-a2a-backend mori --port 2 &
"""


def imported(name, text):
    Path(name).write_bytes(text.encode())
    done = sb.import_file(name, out="out")
    assert not done.skipped
    (recipe,) = done.recipes
    assert sb.Cluster(hardware="mi355x").plan(recipe).points
    return sb.Benchmark.from_yaml(recipe), recipe.read_text()


@pytest.mark.parametrize("text", [VLLM, "\ufeff" + VLLM.replace("\n", "\r\n")])
def test_a_script_gives_its_model_layout_flags_and_variables_and_nothing_in_it_runs(text):
    recipe, written = imported("serve.sh", text)
    deployment = recipe.deployment
    assert (deployment.model, deployment.workers.to_dict()) == (
        "org/big model",
        {"tp": 4, "dp": 2, "ep": 8, "wrapper": ["numactl", "-m", "0"]},
    )
    assert deployment.engine.args == {
        "enforce-eager": True,
        "seed": 7,
        "max-model-len": 512,
        "api-key": True,
        "speculative-config": {"method": "mtp"},
    }
    assert deployment.engine.env == {"VLLM_USE_DEEP_GEMM": "1", "NCCL_DEBUG": "a $b", "HF_TOKEN": "<<secret:HF_TOKEN>>"}
    assert "--max-num-seqs is left out" in written and "$SCRATCH/hf" in written and "HF_TOKEN is left out" in written
    assert "open-sesame" not in written and "hf_abc" not in written and not Path("was-run").exists()


def test_prefill_and_decode_in_one_script_are_one_deployment():
    deployment = imported("pd.txt", SGLANG)[0].deployment
    assert (deployment.prefill.to_dict(), deployment.transfer.kind) == ({"tp": 8}, "mori")
    assert deployment.decode.to_dict() == {"count": 2, "dp": 8, "ep": 8, "moe": {"kind": "mori"}}


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("model: org/m\ntensor_parallel_size: 2\nstream-interval: 1\n", "vllm"),
        ("model-path: org/m\ntp-size: 2\nstream-interval: 1\n", "sglang"),
    ],
)
def test_an_engines_config_file_is_read_alone_or_from_a_script(text, kind):
    deployment = imported("config.yaml", text)[0].deployment
    assert (deployment.model, deployment.engine.kind, deployment.workers.tp) == ("org/m", kind, 2)
    deployment = imported("run.sh", f"{kind} serve --config config.yaml --stream-interval 2\n")[0].deployment
    assert (deployment.model, deployment.workers.tp, deployment.engine.args) == ("org/m", 2, {"stream-interval": 2})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("echo hello\n", "has no command that starts vLLM"),
        ("\nvllm serve 'org/m\n", "run.sh:2: a quote that opens here is never closed"),
        ("vllm serve m --config gone.yaml\n", "gone.yaml, is not beside the script"),
        (SGLANG.partition("&")[0], "it starts prefill alone"),
    ],
)
def test_a_script_that_cannot_be_read_says_why(text, said):
    Path("run.sh").write_text(text)
    done = cli("import", "run.sh")
    assert done.code and said in " ".join((done.out + done.err).split())
