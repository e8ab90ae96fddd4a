"""The errors of a shared disk that may pass, and how long a job waits for that."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import time
from collections.abc import Callable
from typing import TypeVar

from slurm_bench.common.faults import Fault

T = TypeVar("T")
PATIENCE_VARIABLE = "SLURM_BENCH_DISK_PATIENCE"
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
REFUSED = (errno.EACCES, errno.EPERM, errno.EROFS)
BROKEN = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN)
_BROKEN_S, _REFUSED_S = 300, 60
_SAID = re.compile("|".join(os.strerror(number) for number in (errno.EIO, errno.ESTALE)))
_SAID_REFUSED = re.compile("|".join(os.strerror(number) for number in (*NO_SPACE, *REFUSED)))


def may_pass(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (*NO_SPACE, *REFUSED, *BROKEN)


def is_named_in(text: str) -> bool:
    """Whether a program's output has an error of a broken disk."""
    return bool(_SAID.search(text))


def is_refusal_in(text: str) -> bool:
    """Whether a program's output has an error of a disk that is full or unwritable."""
    return bool(_SAID_REFUSED.search(text))


def patience_s(error: OSError | None = None) -> float:
    """How long a job waits for a disk that gives this error. Without one, for a disk that does not answer."""
    with contextlib.suppress(KeyError, ValueError):
        return float(os.environ[PATIENCE_VARIABLE])
    return _REFUSED_S if error and error.errno not in BROKEN else _BROKEN_S


def retrying(work: Callable[[], T], should_retry: Callable[[OSError], bool] = may_pass) -> T:
    """Call `work` until the disk lets it succeed. Raises its last error once the patience for that has run out."""
    waited_s, pause_s = 0.0, 0.1
    while True:
        began = time.monotonic()
        try:
            return work()
        except OSError as error:
            waited_s += time.monotonic() - began
            if not should_retry(error) or waited_s >= patience_s(error):
                raise
        time.sleep(pause_s)
        waited_s += pause_s
        pause_s = min(2 * pause_s, 1)


def as_fault(error: OSError, what: str, node: str | None = None) -> Fault:
    """`what` is a clause such as `n1 cannot write its logs`. The disk is shared, so no node is blamed."""
    if error.errno in NO_SPACE:
        return Fault("disk_full", f"The disk is full: {what}.", node=node)
    return Fault("disk_failure", f"The disk has failed: {what} ({error.strerror}).", node=node)
