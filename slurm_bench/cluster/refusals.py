"""Convert the login node's refusals into the package's public errors."""

from slurm_bench.contract.login import Cause
from slurm_bench.errors import ClusterError, ConnectionLost, NoRsync

_BY_CAUSE: dict[Cause, type[ClusterError]] = {"passing": ConnectionLost, "no_rsync": NoRsync}


def error_for(cause: Cause, message: str) -> ClusterError:
    return _BY_CAUSE.get(cause, ClusterError)(message)
