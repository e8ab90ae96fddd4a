"""This module reads the severity of a log line, in the formats of Python, glog, spdlog, NCCL, UCX and the runtimes."""

from __future__ import annotations

import re

from slurm_bench.common.diagnosis import components

EXCEPTION = re.compile(
    r"\b([A-Za-z]\w*(Error|Exception|Exceeded|Resources)|Exception)(\(\w+\))?(: |:?$)|what\(\): |^Error: \S"
    r"|^([a-z_]\w*\.)+[A-Z]\w+(?<!Warning): "
)
"""The line that names an exception: in Python, in C++, or as the result of a Rust program."""
_ERROR = re.compile(
    r"\b(ERROR|FATAL|CRITICAL|[Ee]rror ?:|[Ff]atal ?:)|\[(error|critical|E|F)\]|(^|[\s\[])[EF]\d{4,8} [\d:.]{8}"
    r"|[NR]CCL WARN|level=(error|fatal)|^Error "  # NCCL has no level above WARN.
    r"|^[EF] \w+\.\w+:\d+\]|Assertion .*failed|panicked at|\b(CUDA|Cuda|HIP) (error|failure)\b"
)
_LOW_LEVEL = re.compile(
    r"\b((?<![NR]CCL )WARN|WARNING|Warning|INFO|DEBUG|TRACE|DIAG)\b|\w+Warning:|\bwarning:"
    r"|\[(warn|warning|info|debug|W|I)\]|(^|[\s\[])[WI]\d{4,8} [\d:.]{8}|level=(warning|info)"
)
_FAILURE = re.compile(
    r"(?i)\b(fail(ed|ure)|errors?|unable|cannot|can't|could ?n[o']t|time(d )?out(?![=:] ?\d)|denied|no such)\b"
    r"|non-zero status|NULL value"
)
_RECOVERED = re.compile(
    r"Failed to import|Ignore import error|[Rr]etrying|[Ff]all(ing)? ?back to|server_args="
    r"|Local segment descriptor not found"  # Mooncake logs this error in a healthy start.
    # NCCL's advice about the node, and its optional parts.
    r"|[NR]CCL WARN.*(can lead to|may (result|cause|be)|NUMA auto|[Ii]gnoring|[Dd]isabling|[Pp]lugin|\bRAS\b|MSCCL)"
    r"|\b(ras/\w+|alt_rsmi)\.cc"
)
_PROGRESS = re.compile(r"\bINFO\b|\[(info|I)\]|^\[\d{4}-\d\d-\d\d [^\]]*\] \w|\d+% Completed|\d+%\|")
_COMMUNICATOR_READY = re.compile(r"[NR]CCL INFO .*Init COMPLETE")
_NOT_PROGRESS = re.compile(
    r"(?i)shut|terminat|exit|kill|clean|abort|stop|clos(e|ing)|finished server|waiting for|dump|sig(quit|term)"
    r'|fail|error|warn|[NR]CCL INFO|"GET /|" [45]\d\d\b'
)
"""Lines that look like progress, but that a program also prints while it fails or shuts down."""


def is_harmless(line: str) -> bool:
    """Return whether the line has a low log level, or reports a problem that the program recovered from.

    Such a word does not count after an exception's name or an error's level, because it is then part of the message.
    """
    if "Ignoring this choice" in line or "Aborted by AbortReq" in line:  # These quote the exception first.
        return True
    level = _LOW_LEVEL.search(line[:160]) if "ERROR" not in line[:160] else None
    # pyxis relays all of enroot's output as errors, so a level in brackets is the true one.
    if level and _ERROR.search(line[: level.start()]) and not line[: level.start()].endswith("["):
        level = None
    marker = level or _RECOVERED.search(line)
    return bool(marker and not EXCEPTION.search(line[: marker.start()]))


def is_error(line: str) -> bool:
    """Return whether a line that is not harmless has an error's level. A library that prints no level is believed."""
    return bool(_ERROR.search(line) or (_FAILURE.search(line) and components.names_a_library(line)))


def is_unfinished_bar(line: str) -> bool:
    """Return whether the line is a progress bar below 100%. tqdm draws it once more when an exception closes it."""
    return bool(re.search(r"(?<!\d)\d\d?%(\|| Completed)", line))


def is_progress(line: str, message: str) -> bool:
    """Return whether the line shows that the program went on working. `message` is the line without its prefix."""
    if _COMMUNICATOR_READY.search(line):
        return True
    return bool(_PROGRESS.search(line) and not _NOT_PROGRESS.search(message))
