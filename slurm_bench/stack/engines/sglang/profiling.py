"""How SGLang is told to record."""

from __future__ import annotations

import math

from slurm_bench.contract.profiling import Routes
from slurm_bench.spec.profile import Profile
from slurm_bench.stack.base import Launch
from slurm_bench.stack.profiling import FOLDER

ACTIVITIES = {"torch": ["CPU", "GPU"], "nsys": ["CUDA_PROFILER"], "rocprof": ["ROCPROF"]}


def routes(profile: Profile) -> Routes:
    body = {"num_steps": profile.steps, "activities": ACTIVITIES[profile.kind], "with_stack": False}
    return Routes("/start_profile", "/stop_profile", body, stops_twice=False)


def launch(profile: Profile) -> Launch:
    patience_s = max(300, math.ceil(profile.timeout))  # It writes within a step.
    return Launch({"watchdog-timeout": patience_s}, {"SGLANG_TORCH_PROFILER_DIR": FOLDER})
