"""Convert the login node's refusals into the package's public errors."""

from slurm_bench.contract.login import RefusalCause
from slurm_bench.errors import ClusterError, ConnectionLost, NoRsync

_BY_CAUSE: dict[RefusalCause, type[ClusterError]] = {"passing": ConnectionLost, "no_rsync": NoRsync}


def error_for(cause: RefusalCause, message: str) -> ClusterError:
    return _BY_CAUSE.get(cause, ClusterError)(message)
