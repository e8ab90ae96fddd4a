"""This module classifies the lines of one log as errors, as signs of progress, or as neither."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slurm_bench.common.diagnosis.signatures import INVALID_CONFIG
from slurm_bench.contract.diagnostics import Signature

_LINE_PREFIX = re.compile(r"^(\S*\(\w[\w ]* pid=\d+\)\S* ?)*(\[rank\d+\]: ?)?(ERROR [\d: -]+\[[^\]]*\] ?)?( *\| ?)?")
"""The process name, rank and log header that may precede the text of a line."""
_EXCEPTION = re.compile(r"\b([A-Z]\w*(Error|Exception|Exceeded|Resources)|Exception)(: |:?$)|what\(\): ")
_LOGGED_ERROR = re.compile(r"\b(ERROR|FATAL|CRITICAL|[Ee]rror:|[Ff]atal:)|\[error\]")
# NCCL logs its errors as WARN.
_LOW_LEVEL = re.compile(r"\b((?<!NCCL )WARN|WARNING|Warning|INFO|DEBUG)\b|\w+Warning:|\[(warn|warning|info)\]")
_RECOVERED = re.compile(r"Failed to import|Ignore import error|[Rr]etrying|[Ff]all(ing)? ?back to")
_CHAIN_NOTICE = re.compile(r"During handling of the above|The above exception was")
_TRACEBACK_FRAMING = re.compile(rf"Traceback \(most recent|{_CHAIN_NOTICE.pattern}|For further information")
_PROGRESS = re.compile(r"\bINFO\b|\[info\]|^\[\d{4}-\d\d-\d\d [^\]]*\] \w|\d+% Completed|\d+%\|")
_NOT_PROGRESS = re.compile(
    r"(?i)shut|terminat|exit|kill|clean|abort|stop|clos(e|ing)|finished server|waiting for|dump|sig(quit|term)"
    r'|fail|error|warn|[NR]CCL INFO|"GET /|" [45]\d\d\b'
)
"""Lines that look like progress, but that a program also prints while it fails or shuts down."""


class LogEntry(NamedTuple):
    """A log line that is an error or a sign of progress."""

    position: int
    """The index of the line in the log."""
    text: str
    signature: Signature | None = None
    is_raised: bool = False
    """True for an exception, as opposed to a message that was only logged."""
    is_chained: bool = False
    """True if the exception was raised because of the exception before it."""
    is_progress: bool = False

    @property
    def is_vague(self) -> bool:
        return bool(self.signature and self.signature.vague)

    @property
    def is_echo(self) -> bool:
        return bool(self.signature and self.signature.echo)

    @property
    def is_reason(self) -> bool:
        """True if the line matches a signature that names a specific cause."""
        return bool(self.signature) and not (self.is_vague or self.is_echo)


def _is_harmless(line: str) -> bool:
    """Return whether the line has a low log level, or reports a problem that the program recovered from.

    Such a word does not count after the name of an exception, because an exception's text may begin with "Warning".
    """
    if "Ignoring this choice" in line:  # PyTorch's autotuner quotes the exception first.
        return True
    marker = _LOW_LEVEL.search(line[:120]) if "ERROR" not in line[:120] else None
    marker = marker or _RECOVERED.search(line)
    return bool(marker and not _EXCEPTION.search(line[: marker.start()]))


def _with_reason(line: str, following: Sequence[str]) -> str:
    """Return the line. If it is only the heading of an error, append the reason from the following lines."""
    if re.search(INVALID_CONFIG, line):
        reasons = following[:2]
    elif line.endswith(":") and _EXCEPTION.search(line):
        reasons = following[:1]
    else:
        return line
    bare = [_LINE_PREFIX.sub("", text).partition(" [type=")[0].strip() for text in reasons]
    return ": ".join([line.rstrip(":"), *(text for text in bare if text and not _TRACEBACK_FRAMING.search(text))])


def entries(lines: Sequence[str], signatures: Sequence[Signature]) -> Iterator[LogEntry]:
    """Yield the errors and the signs of progress in a log. Each error gets the first of `signatures` that matches."""
    in_frame = is_chained = False
    for position, line in enumerate(lines):
        bare = _LINE_PREFIX.sub("", line)
        # A traceback quotes source code, whose messages were not necessarily printed.
        in_frame = bare.lstrip().startswith('File "') or (in_frame and bare.startswith("   "))
        if in_frame or not bare.strip():
            continue
        is_chained = is_chained or bool(_CHAIN_NOTICE.search(bare))
        text = _with_reason(line.strip(), lines[position + 1 : position + 3])
        if not _is_harmless(line):
            signature = next((candidate for candidate in signatures if re.search(candidate.pattern, text)), None)
            is_raised = bool(_EXCEPTION.search(bare))
            if signature or is_raised or (_LOGGED_ERROR.search(line) and not _TRACEBACK_FRAMING.search(bare)):
                yield LogEntry(position, text, signature, is_raised, is_chained)
                is_chained = is_chained and not is_raised
                continue
        if _PROGRESS.search(line) and not _NOT_PROGRESS.search(bare):
            yield LogEntry(position, text, is_progress=True)
