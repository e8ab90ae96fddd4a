"""Read the cause of a fault out of logs. docs/troubleshooting.md gives the rules."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from slurm_bench.common.diagnosis import log_errors
from slurm_bench.common.diagnosis.log_errors import Entry
from slurm_bench.common.diagnosis.signatures import GENERAL
from slurm_bench.common.faults import Fault
from slurm_bench.contract.diagnostics import Signature

Line = tuple[float, str, str]
"""Its time, its process and its text."""
UNKNOWN = Signature("server_crash", "")
_STRUCK = [code for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV) for code in (-number, 128 + number)]
"""Exit codes that no printed error leads to. A container's runtime gives the second of each."""


class Cause(NamedTuple):
    signature: Signature
    process: str
    line: str

    @property
    def is_known(self) -> bool:
        """An echo of a crash says no more than that there was one."""
        known = self.signature
        return known is not UNKNOWN and not (known.echo and known.kind == "server_crash")

    def explain(self, fault: Fault) -> Fault:
        """The fault with this line as its evidence."""
        known = self.signature
        return replace(
            fault, line=self.line, hint=known.hint, blames_node=known.blames_node, port_in_use=known.port_in_use
        )


def _is_reason(entry: Entry) -> bool:
    return bool(entry.signature and not (entry.signature.vague or entry.signature.echo))


def _is_echo(entry: Entry) -> bool:
    return bool(entry.signature and entry.signature.echo)


def _since_progress(entries: Sequence[Entry]) -> Sequence[Entry]:
    outlived = max((at + 1 for at, entry in enumerate(entries) if entry.is_progress), default=0)
    return entries[outlived:]


def _ending(entries: Sequence[Entry]) -> tuple[Sequence[Entry], Sequence[Entry], bool]:
    """The errors that led up to the program's end, those of the end itself, and whether it announced that end."""
    for at, entry in enumerate(entries):
        if entry.signature and entry.signature.ends:
            return _since_progress(entries[:at]), [later for later in entries[at:] if not later.is_progress], True
    last = _since_progress(entries)
    chains = [at for at, entry in enumerate(last) if entry.is_raised and not (entry.is_chained or _is_echo(entry))]
    begins = max(chains, default=0)
    return last[:begins], last[begins:], False


def _last_word(entries: Sequence[Entry], was_struck: bool) -> Entry | None:
    """The error that ended one program, or that it is stuck on."""
    before, final, announced = _ending(entries)
    if was_struck and not announced:
        return None
    if reasons := [entry for entry in final if _is_reason(entry)]:
        return reasons[0 if announced else -1]  # Once one rank has announced its end, the others follow from it.
    vague = [entry for entry in final if entry.signature and entry.signature.vague]
    unknown = [entry for entry in final if not entry.signature and entry.is_raised]
    if unknown and not (vague and vague[0].at < unknown[-1].at):
        return unknown[-1]
    choices = (
        [entry for entry in before if _is_reason(entry)][-1:],
        [entry for entry in before if not entry.signature and entry.is_raised][-1:],
        vague,
        [entry for entry in (*before, *final) if entry.signature and entry.signature.transfer],
        [entry for entry in before if entry.signature and entry.signature.vague][-1:],
        [entry for entry in (*before, *final) if not entry.signature][-1:],
        final,
    )
    return next((choice[0] for choice in choices if choice), None)


def _in_order(own: Sequence[Signature], code: int | None) -> list[Signature]:
    """One line may hold both a reason and a heading or an echo."""
    possible = [known for known in (*own, *GENERAL) if code is None or known.exit_code in (None, code)]
    return sorted(possible, key=lambda known: (known.echo and not known.transfer, known.vague))


def _weight(entry: Entry, is_culprit: bool, culprit_died: bool, culprit_spoke: bool) -> int | None:
    """Lowest first, and None for what cannot be the cause."""
    known = entry.signature
    if is_culprit and _is_reason(entry):
        return 0
    if is_culprit:
        return 2 if _is_echo(entry) else 1
    if not known or (culprit_died and not _is_reason(entry)):
        return None
    if culprit_died and known.kind == "fabric" and not culprit_spoke:  # The survivors of a kill lose their peer.
        return None
    return 0 if _is_reason(entry) else 3


def first_cause(
    lines: Iterable[Line],
    own: Sequence[Signature] = (),
    culprit: str | None = None,
    culprit_died: bool = False,
    code: int | None = None,
) -> Cause | None:
    """What began it, among the errors that each process ended on. `code` is the culprit's exit code.

    `own` holds the signatures of the programs that ran.
    """
    logs: dict[str, list[Line]] = {}
    for line in lines:
        logs.setdefault(line[1], []).append(line)
    words = {}
    for process, log in logs.items():
        exited = code if process == culprit else None
        # A program that still runs, or whose code is not the one of a signature, did not end on that line.
        signatures = _in_order(own, (exited or 0) if culprit is not None else None)
        entries = list(log_errors.entries([text for _, _, text in log], signatures))
        if word := _last_word(entries, was_struck=exited in _STRUCK):
            words[process] = word
    found = []
    for process, word in words.items():
        weight = _weight(word, process == culprit, culprit_died, culprit in words)
        if weight is not None:
            cause = Cause(word.signature or UNKNOWN, process, word.text[:500])
            found.append((weight, logs[process][word.at][0], cause))
    return min(found, key=lambda weighed: weighed[:2])[2] if found else None


def failed_transfer(lines: Iterable[Line], own: Sequence[Signature]) -> Cause | None:
    """An engine outlives a failed KV transfer, and its request does not."""
    transfers = [known for known in (*own, *GENERAL) if known.transfer]
    for _, process, text in sorted(lines):
        if known := next((known for known in transfers if re.search(known.pattern, text)), None):
            return Cause(known, process, text.strip()[:500])
    return None


def _telling(output: Sequence[str]) -> list[str]:
    """The last lines. A report of several lines may have pushed the exception out of them, and then it comes first."""
    last = [line for line in output if re.search(r"\w", line)][-5:]
    raised = [output[entry.at] for entry in log_errors.entries(output, ()) if entry.is_raised][-1:]
    return [*(line for line in raised if line not in last), *last]


def from_output(fault: Fault, output: Sequence[str], own: Sequence[Signature] = ()) -> Fault:
    """The fault of a command that failed with this output. It keeps its kind if the output shows no other."""
    cause = first_cause(((0, "", line) for line in output), own)
    if cause is None:
        return replace(fault, tail=[line[:300] for line in _telling(output)])
    if cause.signature.vague and fault.hint:  # The caller knows what was tried, and the line gives no reason.
        return replace(fault, line=cause.line)
    return cause.explain(replace(fault, kind=cause.signature.kind))
