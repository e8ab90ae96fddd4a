"""This module turns the lines of one log into errors and signs of progress, and follows each rank's tracebacks."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from slurm_bench.common.diagnosis import components, severity
from slurm_bench.common.diagnosis.signatures import INVALID_CONFIG, NO_MEMORY
from slurm_bench.contract.diagnostics import Signature
from slurm_bench.contract.results import ErrorKind

_LONGEST_LINE = 2000
"""The rest of a line is not read, as some patterns take a time that grows with the square of its length."""
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LINE_PREFIX = re.compile(
    r"^(?P<speaker>(\d+: )?(\(\w[\w :-]* (rank=\d+ )?pid=\d+[^)]*\) ?)*(\[rank\d+\]: ?)?)"
    r"((ERROR|CRITICAL) [\d:. -]+\[?[\w./-]+:\d+\] ?)?( *\| ?)?"
)
"""The task, process name, rank and log header that may precede the text of a line."""
_FRAME = re.compile(r'\s*File "([^"]*)"(?:, line \d+,? in (\S+))?')
_CHAIN_NOTICE = re.compile(r"During handling of the above|The above exception was")
_TRACEBACK_FRAMING = re.compile(rf"Traceback \(most recent|{_CHAIN_NOTICE.pattern}|For further information")
_CLEAN_UP = re.compile(r"Exception ignored (in|on)|Error in atexit|--- Logging error")
_CLEAN_UP_MESSAGE = re.compile(r"(?i)clean ?up failed|failed to (clean|destroy|remove)|(during|while) (clean|shut)")
_CLEAN_UP_FRAME = re.compile(r":(__del__|_exitfunc|shutdown|destroy_\w+)$|resource_tracker")
_CLEAN_UP_ERROR = Signature("server_crash", "", echo=True)


class LogEntry(NamedTuple):
    """A log line that is an error or a sign of progress."""

    position: int
    """The index of the line in the log."""
    text: str
    speaker: str
    """The process or rank that the line's prefix names. It is empty if the line has no such prefix."""
    signature: Signature | None = None
    is_raised: bool = False
    """True for an exception, as opposed to a message that was only logged."""
    has_traceback: bool = False
    is_chained: bool = False
    """True if the exception was raised because of the exception before it."""
    is_progress: bool = False

    @property
    def kind(self) -> ErrorKind | None:
        return self.signature.kind if self.signature else None

    @property
    def is_vague(self) -> bool:
        return bool(self.signature and self.signature.vague)

    @property
    def is_echo(self) -> bool:
        return bool(self.signature and self.signature.echo)

    @property
    def is_reason(self) -> bool:
        """True if the kind of the error is known, from a signature or from the component that reported it."""
        return bool(self.signature) and not (self.is_vague or self.is_echo)

    @property
    def is_specific(self) -> bool:
        """True if a signature names the cause. A component's signature has no pattern, and gives only the kind."""
        return bool(self.signature and self.signature.pattern) and self.is_reason


@dataclass
class _Traceback:
    """What one speaker has printed since its last exception."""

    frames: list[str] = field(default_factory=list)
    statement: str = ""
    """The source code of the last frame."""
    in_frame: bool = False
    is_chained: bool = False
    is_clean_up: bool = False

    def take(self, message: str) -> bool:
        """Read a line, and return whether it is a frame or its source code, whose messages were never printed."""
        if frame := _FRAME.match(message):
            self.frames.append(f"{frame[1]}:{frame[2]}")
            self.statement, self.in_frame = "", True
            self.is_clean_up = self.is_clean_up or bool(_CLEAN_UP_FRAME.search(self.frames[-1]))
        elif self.in_frame and message.startswith("   "):
            self.statement = self.statement or message.strip()
        else:
            self.in_frame = False
            self.is_chained = self.is_chained or bool(_CHAIN_NOTICE.search(message))
            self.is_clean_up = self.is_clean_up or bool(_CLEAN_UP.search(message))
            if "Traceback (most recent" in message:
                self.frames = []
        return self.in_frame


def _with_reason(line: str, following: Sequence[str], statement: str) -> str:
    """Return the line. If it is only the heading of an error, append the reason or the assertion that failed."""
    if line.endswith("AssertionError") and statement:
        return f"{line}: {statement}"
    if re.search(INVALID_CONFIG, line):
        reasons = following[:2]
    elif line.endswith(":") and (severity.EXCEPTION.search(line) or re.search(r"Last error:$|panicked at", line)):
        reasons = following[:1]
    else:
        return line
    bare = [_LINE_PREFIX.sub("", text).partition(" [type=")[0].strip() for text in reasons]
    return ": ".join([line.rstrip(":"), *(text for text in bare if text and not _TRACEBACK_FRAMING.search(text))])


def _signature(text: str, frames: Sequence[str], signatures: Sequence[Signature]) -> Signature | None:
    """Return the first of `signatures` that matches an error, or else that of the component that reported it."""
    matched = next((candidate for candidate in signatures if re.search(candidate.pattern, text)), None)
    spoken = components.classify(text, frames)
    if matched is NO_MEMORY and spoken and spoken.kind == "fabric":
        return spoken
    if matched and (matched.kind != "server_crash" or not (matched.vague or matched.echo)):
        return matched
    if not (matched and spoken) or spoken.kind == "server_crash":
        return matched or spoken
    if matched.vague:  # The line is a heading that quotes its reason.
        return replace(matched, kind=spoken.kind, hint=spoken.hint)
    # A lost connection is an echo between ranks, but a reason when it leads to a registry or the hub.
    return spoken if components.names_a_library(text) and spoken.kind != "fabric" else matched


def entries(log: Sequence[str], signatures: Sequence[Signature]) -> Iterator[LogEntry]:
    """Yield the errors and the signs of progress in a log. `signatures` are tried in their order."""
    lines = [_COLOUR.sub("", line[:_LONGEST_LINE]) for line in log]
    tracebacks: dict[str, _Traceback] = defaultdict(_Traceback)
    for position, line in enumerate(lines):
        prefix = _LINE_PREFIX.match(line)
        assert prefix
        speaker, message = prefix["speaker"].strip(), line[prefix.end() :]
        traceback = tracebacks[speaker]
        if not message.strip() or traceback.take(message):
            continue
        text = _with_reason(line.strip(), lines[position + 1 : position + 3], traceback.statement)
        if not severity.is_harmless(line):
            if severity.EXCEPTION.search(message.strip()):
                signature = _CLEAN_UP_ERROR if traceback.is_clean_up else _signature(text, traceback.frames, signatures)
                yield LogEntry(position, text, speaker, signature, True, bool(traceback.frames), traceback.is_chained)
                del tracebacks[speaker]
                continue
            is_error = severity.is_error(line) and not _TRACEBACK_FRAMING.search(message)
            if is_error or any(re.search(candidate.pattern, text) for candidate in signatures):
                signature = _CLEAN_UP_ERROR if _CLEAN_UP_MESSAGE.search(text) else _signature(text, (), signatures)
                yield LogEntry(position, text, speaker, signature)
                continue
        if severity.is_progress(line, message):
            del tracebacks[speaker]
            yield LogEntry(position, text, speaker, is_progress=True)
