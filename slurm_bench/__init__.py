"""Benchmark LLM serving on Slurm.

Example:
    import slurm_bench as sb

    bench = sb.Benchmark.from_yaml("dsr1-fp4-mi355x-disagg")
    run = sb.Cluster.load("mi355x").submit(bench, only="tp8")
    run.wait()
    run.results().to_pandas()
"""

import importlib.util
import sys
from typing import TYPE_CHECKING

from slurm_bench.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from slurm_bench.api.public import *  # noqa: F403
else:
    # The public names are imported at their first use, which keeps `slurm-bench --help` quick.

    def __dir__() -> list[str]:
        public = importlib.import_module("slurm_bench.api.public")
        return ["__version__", *(name for name in vars(public) if not name.startswith("_"))]

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return __dir__()
        # `from slurm_bench import markup` asks here first, and must not import the whole package.
        if not name.isidentifier() or importlib.util.find_spec(f"slurm_bench.{name}") or name not in __dir__():
            raise AttributeError(f"module 'slurm_bench' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module("slurm_bench.api.public"), name)
        return value

    # A notebook completes a call's arguments only for a name that the module already holds.
    if "IPython" in sys.modules:
        from slurm_bench.api.public import *  # noqa: F403
