"""Read the cause of a fault out of logs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from slurm_bench.contract.signs import Signature
from slurm_bench.node.common.faults import Fault
from slurm_bench.node.common.signatures import GENERAL, INVALID_CONFIG

_HARMLESS = re.compile(r"\b(WARNING|Warning|INFO|DEBUG)\b|\w+Warning:|Failed to import|Ignore import error")
_EXCEPTION = re.compile(r"\b[A-Z]\w*(Error|Exception)(: |$)")
_PROCESS_TAG = re.compile(r"^\S*\(\w+ pid=\d+\)\S*( ERROR [^\]]*\])?")


class Cause(NamedTuple):
    signature: Signature
    process: str
    line: str

    def explain(self, fault: Fault) -> Fault:
        """The fault with this line as its evidence."""
        known = self.signature
        return replace(
            fault, line=self.line, hint=known.hint, blames_node=known.blames_node, port_in_use=known.port_in_use
        )


def _is_harmless(line: str) -> bool:
    """A log line of a low level, or of an optional import. An exception's own text may well begin with "Warning"."""
    level = _HARMLESS.search(line[:120])
    return bool(level and "ERROR" not in line[:120] and not _EXCEPTION.search(line[: level.start()]))


def _with_reasons(lines: list[tuple[float, str, str]]) -> Iterator[tuple[float, str, str]]:
    """pydantic says that there is an error on one line, and which on the next two."""
    for at, (when, process, line) in enumerate(lines):
        if re.search(INVALID_CONFIG, line):
            following = [text for _, source, text in lines[at + 1 : at + 3] if source == process]
            reasons = [_PROCESS_TAG.sub("", text).partition(" [type=")[0].strip() for text in following]
            line = ": ".join([line, *(text for text in reasons if text and not text.startswith("For further"))])
        yield when, process, line


def first_cause(
    lines: Iterable[tuple[float, str, str]],
    own: Sequence[Signature] = (),
    culprit: str | None = None,
    culprit_died: bool = False,
) -> Cause | None:
    """The line that began it, among (time, process, line). `own` holds the signatures of the programs that ran.

    The earliest known cause wins. Failing that, the culprit's first exception; and only then an echo. If the culprit
    died, the other processes' echoes follow from that, and tell nothing of why.
    """
    signatures = sorted([*own, *GENERAL], key=lambda signature: signature.echo)
    found: list[tuple[int, float, Cause]] = []
    for when, process, line in _with_reasons(list(lines)):
        if _is_harmless(line):
            continue
        signature = next((known for known in signatures if re.search(known.pattern, line)), None)
        if signature and not signature.echo:
            rank = 0
        elif signature and process == culprit:
            rank = 2
        elif signature and not culprit_died:
            rank = 3
        elif process == culprit and _EXCEPTION.search(line):
            signature, rank = Signature("server_crash", ""), 1
        else:
            continue
        found.append((rank, when, Cause(signature, process, line.strip()[:500])))
    return min(found, key=lambda ranked: ranked[:2])[2] if found else None


def _telling(output: Sequence[str]) -> list[str]:
    """The last lines. A report of several lines may have pushed the exception out of them, and then it comes first."""
    last = [line for line in output if re.search(r"\w", line)][-5:]
    raised = [line for line in output if _EXCEPTION.search(line) and not _is_harmless(line)][-1:]
    return [*(line for line in raised if line not in last), *last]


def from_output(fault: Fault, output: Sequence[str], own: Sequence[Signature] = ()) -> Fault:
    """The fault of a command that failed with this output. It keeps its kind if the output shows no other."""
    cause = first_cause(((0, "", line) for line in output), own)
    if cause is None:
        return replace(fault, tail=[line[:300] for line in _telling(output)])
    return cause.explain(replace(fault, kind=cause.signature.kind))
