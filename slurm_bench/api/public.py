"""This module lists the names that `import slurm_bench` offers. Type checkers read `X as X` as a re-export."""

from slurm_bench.api.analysis import compare as compare, diff as diff, history as history, report as report
from slurm_bench.api.cluster import Cluster as Cluster
from slurm_bench.api.doctor import Check as Check
from slurm_bench.api.endpoint import Endpoint as Endpoint
from slurm_bench.api.run import Run as Run, runs as runs
from slurm_bench.contract.login.cache import CacheEntry as CacheEntry, CacheListing as CacheListing
from slurm_bench.errors import (
    ClusterError as ClusterError,
    InputError as InputError,
    SlurmBenchError as SlurmBenchError,
)
from slurm_bench.interop.importer import import_file as import_file
from slurm_bench.plan.fit.report import Fit as Fit, RoleFit as RoleFit
from slurm_bench.plan.planner import Plan as Plan
from slurm_bench.results.comparison.compare import Comparison as Comparison
from slurm_bench.results.explaining.explanation import Explanation as Explanation, Explanations as Explanations
from slurm_bench.results.history.history import History as History
from slurm_bench.results.result import Result as Result
from slurm_bench.results.table import Results as Results
from slurm_bench.run.tracking.status import Status as Status
from slurm_bench.spec.backends import (
    NIXL as NIXL,
    UCX as UCX,
    DeepEP as DeepEP,
    MegaMoE as MegaMoE,
    Mooncake as Mooncake,
    MoRI as MoRI,
    MoRIMoE as MoRIMoE,
)
from slurm_bench.spec.benchmark import Benchmark as Benchmark, Timeouts as Timeouts
from slurm_bench.spec.cluster import SSH as SSH, Fabric as Fabric, Hardware as Hardware
from slurm_bench.spec.deployment import Aggregated as Aggregated, Disaggregated as Disaggregated, Workers as Workers
from slurm_bench.spec.engines import (
    ATOM as ATOM,
    TRTLLM as TRTLLM,
    VLLM as VLLM,
    CustomEngine as CustomEngine,
    SGLang as SGLang,
)
from slurm_bench.spec.load import (
    Accuracy as Accuracy,
    AIPerf as AIPerf,
    BuiltinClient as BuiltinClient,
    CustomClient as CustomClient,
    Goodput as Goodput,
    Load as Load,
    SGLangBench as SGLangBench,
    Tolerance as Tolerance,
    VLLMBench as VLLMBench,
    VLLMRustBench as VLLMRustBench,
)
from slurm_bench.spec.profile import Profile as Profile
from slurm_bench.spec.routers import (
    Atomesh as Atomesh,
    DefaultRouter as DefaultRouter,
    Dynamo as Dynamo,
    SGLangRouter as SGLangRouter,
    TRTLLMRouter as TRTLLMRouter,
    VLLMRouter as VLLMRouter,
)
from slurm_bench.spec.search import Search as Search
from slurm_bench.spec.services import Service as Service
