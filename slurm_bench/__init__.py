"""Benchmark LLM serving on Slurm.

Example:
    import slurm_bench as sb

    bench = sb.Benchmark.from_yaml("dsr1-fp4-mi355x-disagg")
    run = sb.Cluster.load("mi355x").submit(bench)
    run.wait()
    run.results().to_pandas()
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from slurm_bench.version import VERSION as __version__

if TYPE_CHECKING:
    from slurm_bench.api.analysis import compare, diff, history, report
    from slurm_bench.api.cluster import Cluster
    from slurm_bench.api.doctor import Check
    from slurm_bench.api.endpoint import Endpoint
    from slurm_bench.api.run import Run
    from slurm_bench.errors import ClusterError, InputError, SlurmBenchError
    from slurm_bench.interop.importer import import_file
    from slurm_bench.plan.planner import Plan
    from slurm_bench.results.compare import Comparison
    from slurm_bench.results.history import History
    from slurm_bench.results.result import Result
    from slurm_bench.results.table import Results
    from slurm_bench.runs.status import Status
    from slurm_bench.spec.backends import NIXL, UCX, DeepEP, MegaMoE, Mooncake, MoRI, MoRIMoE
    from slurm_bench.spec.benchmark import Benchmark, Timeouts
    from slurm_bench.spec.cluster import SSH, Fabric, Hardware
    from slurm_bench.spec.deployment import Aggregated, Disaggregated, Workers
    from slurm_bench.spec.engines import ATOM, TRTLLM, VLLM, CustomEngine, SGLang
    from slurm_bench.spec.load import (
        Accuracy,
        AIPerf,
        BuiltinClient,
        CustomClient,
        Goodput,
        Load,
        SGLangBench,
        Tolerance,
        VLLMBench,
        VLLMRustBench,
    )
    from slurm_bench.spec.profile import Profile
    from slurm_bench.spec.routers import Atomesh, Dynamo, SGLangRouter, TRTLLMRouter, VLLMRouter
    from slurm_bench.spec.search import Search
    from slurm_bench.spec.services import Service

# Each is imported at its first use, which keeps `import slurm_bench` and `slurm-bench --help` quick.
_MODULES = {
    "api.analysis": "compare diff history report",
    "api.cluster": "Cluster",
    "api.doctor": "Check",
    "api.endpoint": "Endpoint",
    "api.run": "Run",
    "errors": "ClusterError InputError SlurmBenchError",
    "interop.importer": "import_file",
    "plan.planner": "Plan",
    "results.compare": "Comparison",
    "results.history": "History",
    "results.result": "Result",
    "results.table": "Results",
    "runs.status": "Status",
    "spec.backends": "NIXL UCX DeepEP MegaMoE Mooncake MoRI MoRIMoE",
    "spec.benchmark": "Benchmark Timeouts",
    "spec.cluster": "SSH Fabric Hardware",
    "spec.deployment": "Aggregated Disaggregated Workers",
    "spec.engines": "ATOM TRTLLM VLLM CustomEngine SGLang",
    "spec.load": (
        "Accuracy AIPerf BuiltinClient CustomClient Goodput Load SGLangBench Tolerance VLLMBench VLLMRustBench"
    ),
    "spec.profile": "Profile",
    "spec.routers": "Atomesh Dynamo SGLangRouter TRTLLMRouter VLLMRouter",
    "spec.search": "Search",
    "spec.services": "Service",
}
__all__ = [
    "ATOM",
    "NIXL",
    "SSH",
    "TRTLLM",
    "UCX",
    "VLLM",
    "AIPerf",
    "Accuracy",
    "Aggregated",
    "Atomesh",
    "Benchmark",
    "BuiltinClient",
    "Check",
    "Cluster",
    "ClusterError",
    "Comparison",
    "CustomClient",
    "CustomEngine",
    "DeepEP",
    "Disaggregated",
    "Dynamo",
    "Endpoint",
    "Fabric",
    "Goodput",
    "Hardware",
    "History",
    "InputError",
    "Load",
    "MegaMoE",
    "MoRI",
    "MoRIMoE",
    "Mooncake",
    "Plan",
    "Profile",
    "Result",
    "Results",
    "Run",
    "SGLang",
    "SGLangBench",
    "SGLangRouter",
    "Search",
    "Service",
    "SlurmBenchError",
    "Status",
    "TRTLLMRouter",
    "Timeouts",
    "Tolerance",
    "VLLMBench",
    "VLLMRouter",
    "VLLMRustBench",
    "Workers",
    "__version__",
    "compare",
    "diff",
    "history",
    "import_file",
    "report",
    "runs",
]

if TYPE_CHECKING:

    def runs() -> list[Run]:
        """The runs that were submitted from this machine, newest first."""
        ...


class _RunsPackage(ModuleType):
    """`sb.runs` is both a package and a function, since Python has one name for the two."""

    def __call__(self) -> list[Run]:
        known: list[Run] = importlib.import_module("slurm_bench.api.run").known_runs()
        return known


importlib.import_module("slurm_bench.runs").__class__ = _RunsPackage


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"slurm_bench.{module}"), name)
        raise AttributeError(f"module 'slurm_bench' has no attribute {name!r}")
