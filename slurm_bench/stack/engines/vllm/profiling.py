"""How vLLM is told to record. Its window is set at launch, as older releases read no body."""

from __future__ import annotations

import math

from slurm_bench.contract.profiling import Routes
from slurm_bench.spec.profile import Profile
from slurm_bench.stack.base import Launch, Role
from slurm_bench.stack.profiling import FOLDER


def _counts_requests(role: Role) -> bool:
    """A prefill worker makes empty steps while its KV caches are read, and they would use up the window."""
    return role.name == "prefill"


def routes(role: Role) -> Routes:
    return Routes("/start_profile", "/stop_profile", {}, stops_twice=True, counts_requests=_counts_requests(role))


def launch(profile: Profile, role: Role) -> Launch:
    env = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(max(300, math.ceil(profile.timeout)))}  # It writes within a step.
    window = {} if _counts_requests(role) else {"max_iterations": profile.steps}
    if profile.kind == "nsys":
        return Launch(
            {"profiler-config": {"profiler": "cuda", **window}}, {**env, "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
        )
    config = {
        "profiler": "torch",
        "torch_profiler_dir": FOLDER,
        **window,
        "ignore_frontend": True,
        "torch_profiler_with_stack": False,
        "torch_profiler_dump_cuda_time_total": False,
    }
    return Launch({"profiler-config": config}, env)
