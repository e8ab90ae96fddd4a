"""This module classifies the errors of a shared disk, and retries the errors that may be temporary."""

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
"""The variable that overrides how many seconds a job waits for its disk."""
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
REFUSED = (errno.EACCES, errno.EPERM, errno.EROFS)
BROKEN = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN)
_BROKEN_TIMEOUT_S, _REFUSED_TIMEOUT_S = 300, 60
"""How long a job waits for a broken disk, and for a disk that is full or unwritable."""
_BROKEN_MESSAGE = re.compile("|".join(os.strerror(number) for number in (errno.EIO, errno.ESTALE)))
_REFUSED_MESSAGE = re.compile("|".join(os.strerror(number) for number in (*NO_SPACE, *REFUSED)))


def is_transient(error: BaseException) -> bool:
    """Return whether the error is a disk error that may be temporary."""
    return isinstance(error, OSError) and error.errno in (*NO_SPACE, *REFUSED, *BROKEN)


def mentions_broken_disk(text: str) -> bool:
    """Return whether a program's output holds the error message of a broken disk."""
    return bool(_BROKEN_MESSAGE.search(text))


def mentions_unwritable_disk(text: str) -> bool:
    """Return whether a program's output holds the error message of a full or unwritable disk."""
    return bool(_REFUSED_MESSAGE.search(text))


def patience_s(error: OSError | None = None) -> float:
    """Return how long a job waits for a disk that raises `error`, or, without an error, for a disk that hangs."""
    with contextlib.suppress(KeyError, ValueError):
        return float(os.environ[PATIENCE_VARIABLE])
    return _REFUSED_TIMEOUT_S if error and error.errno not in BROKEN else _BROKEN_TIMEOUT_S


def retrying(work: Callable[[], T], should_retry: Callable[[OSError], bool] = is_transient) -> T:
    """Call `work` until it succeeds. Raise its last error after `patience_s`, or at once if `should_retry` says no."""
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
    """Convert a disk error to a fault. The disk is shared, so the fault does not blame the node.

    `what` is a clause for the message, such as `n1 cannot write its logs`.
    """
    if error.errno in NO_SPACE:
        return Fault("disk_full", f"The disk is full: {what}.", node=node)
    return Fault("disk_failure", f"The disk has failed: {what} ({error.strerror}).", node=node)
