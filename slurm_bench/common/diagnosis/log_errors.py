"""Tell the lines of one log apart: errors, signs that the program went on, and what is neither."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slurm_bench.common.diagnosis.signatures import INVALID_CONFIG
from slurm_bench.contract.diagnostics import Signature

_TAG = re.compile(r"^(\S*\(\w[\w ]* pid=\d+\)\S* ?)*(\[rank\d+\]: ?)?(ERROR [\d: -]+\[[^\]]*\] ?)?( *\| ?)?")
_EXCEPTION = re.compile(r"\b([A-Z]\w*(Error|Exception|Exceeded|Resources)|Exception)(: |:?$)|what\(\): ")
_LOGGED_ERROR = re.compile(r"\b(ERROR|FATAL|CRITICAL|[Ee]rror:|[Ff]atal:)|\[error\]")
# NCCL logs its errors as WARN.
_LOW_LEVEL = re.compile(r"\b((?<!NCCL )WARN|WARNING|Warning|INFO|DEBUG)\b|\w+Warning:|\[(warn|warning|info)\]")
_MENDED = re.compile(r"Failed to import|Ignore import error|[Rr]etrying|[Ff]all(ing)? ?back to")
_LINK = re.compile(r"During handling of the above|The above exception was")
_OUTLINE = re.compile(rf"Traceback \(most recent|{_LINK.pattern}|For further information")
_PROGRESS = re.compile(r"\bINFO\b|\[info\]|^\[\d{4}-\d\d-\d\d [^\]]*\] \w|\d+% Completed|\d+%\|")
_WINDING_DOWN = re.compile(
    r"(?i)shut|terminat|exit|kill|clean|abort|stop|clos(e|ing)|finished server|waiting for|dump|sig(quit|term)"
    r'|fail|error|warn|[NR]CCL INFO|"GET /|" [45]\d\d\b'
)


class Entry(NamedTuple):
    at: int
    text: str
    signature: Signature | None = None
    is_raised: bool = False
    """An exception, as opposed to a message that was only logged."""
    is_chained: bool = False
    """It was raised because of the exception before it."""
    is_progress: bool = False


def _is_harmless(line: str) -> bool:
    """A line of a low level, or of something mended. An exception's own text may well begin with "Warning"."""
    if "Ignoring this choice" in line:  # PyTorch's autotuner quotes the exception first.
        return True
    word = _LOW_LEVEL.search(line[:120]) if "ERROR" not in line[:120] else None
    word = word or _MENDED.search(line)
    return bool(word and not _EXCEPTION.search(line[: word.start()]))


def _with_reason(line: str, following: Sequence[str]) -> str:
    """Some errors are a heading, with the reason on the lines below."""
    if re.search(INVALID_CONFIG, line):
        reasons = following[:2]
    elif line.endswith(":") and _EXCEPTION.search(line):
        reasons = following[:1]
    else:
        return line
    bare = [_TAG.sub("", text).partition(" [type=")[0].strip() for text in reasons]
    return ": ".join([line.rstrip(":"), *(text for text in bare if text and not _OUTLINE.search(text))])


def entries(lines: Sequence[str], signatures: Sequence[Signature]) -> Iterator[Entry]:
    """The first of `signatures` that matches a line is its own."""
    in_frame = is_linked = False
    for at, line in enumerate(lines):
        bare = _TAG.sub("", line)
        # A traceback quotes source code, whose messages were not necessarily printed.
        in_frame = bare.lstrip().startswith('File "') or (in_frame and bare.startswith("   "))
        if in_frame or not bare.strip():
            continue
        is_linked = is_linked or bool(_LINK.search(bare))
        text = _with_reason(line.strip(), lines[at + 1 : at + 3])
        if not _is_harmless(line):
            signature = next((known for known in signatures if re.search(known.pattern, text)), None)
            is_raised = bool(_EXCEPTION.search(bare))
            if signature or is_raised or (_LOGGED_ERROR.search(line) and not _OUTLINE.search(bare)):
                yield Entry(at, text, signature, is_raised, is_linked)
                is_linked = is_linked and not is_raised
                continue
        if _PROGRESS.search(line) and not _WINDING_DOWN.search(bare):
            yield Entry(at, text, is_progress=True)
