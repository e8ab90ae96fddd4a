import pytest

from slurm_bench.node.simulator.injected_faults import inject_if_due
from slurm_bench.node.simulator.settings import Settings


@pytest.mark.parametrize(
    ("engine", "flags", "is_due"),
    [
        ("vllm", ["--gpu-memory-utilization", "0.97"], True),
        ("vllm", ["--gpu-memory-utilization", "0.95"], False),
        ("sglang", ["--mem-fraction-static", "0.97"], True),
        ("sglang", [], False),
    ],
)
def test_a_fault_above_a_share_of_the_memory_spares_a_worker_with_less(monkeypatch, engine, flags, is_due):
    monkeypatch.setenv("SLURM_BENCH_SIMULATE", "fault=stall,at=4,above=0.95")
    argv = [engine, "serve", "org/model", "--host", "127.0.0.1", "--port", "8000", *flags]
    settings = Settings(
        {"engine": engine, "role": "worker", "gpus": 1, "user_flags": [flag[2:] for flag in flags[:1]]}, argv
    )
    assert inject_if_due(settings, in_flight=4) == is_due
