"""This module picks the log line that shows the cause of a fault. docs/topics/troubleshooting.md gives the rules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from slurm_bench.common.diagnosis import log_errors
from slurm_bench.common.diagnosis.first_error import first_error
from slurm_bench.common.diagnosis.log_errors import LogEntry
from slurm_bench.common.diagnosis.signatures import GENERAL
from slurm_bench.common.faults import Fault
from slurm_bench.contract.diagnostics import Signature

Line = tuple[float, str, str]
"""A log line: its time, the name of its process, and its text."""
UNKNOWN = Signature("server_crash", "")
"""The signature of an error that matches no known pattern."""


class Cause(NamedTuple):
    signature: Signature
    process: str
    line: str

    @property
    def is_known(self) -> bool:
        """False if no signature matched, or if the line is an echo of a crash, which shows only that one happened."""
        return self.signature is not UNKNOWN and not (self.signature.echo and self.signature.kind == "server_crash")

    def explain(self, fault: Fault) -> Fault:
        """Return a copy of the fault with this line as its evidence, and with the signature's advice."""
        fault = replace(fault, line=self.line, hint=self.signature.hint)
        return replace(fault, blames_node=self.signature.blames_node, port_in_use=self.signature.port_in_use)


def _shortened(line: str) -> str:
    """Return at most 500 characters of a line. The end is kept, as an error that wraps others ends on the reason."""
    return line if len(line) <= 500 else f"{line[:300]} ... {line[-195:]}"


def _applicable_signatures(engine_signatures: Sequence[Signature], code: int | None) -> list[Signature]:
    """Return the signatures that fit the exit code. Specific ones come first, as a line may also match a vague one."""
    possible = [each for each in (*engine_signatures, *GENERAL) if code is None or each.exit_code in (None, code)]
    return sorted(possible, key=lambda signature: (signature.echo and not signature.transfer, signature.vague))


def _rank(entry: LogEntry, is_culprit: bool, culprit_died: bool, culprit_logged_error: bool) -> int | None:
    """Rank a process's fatal error as the cause of the fault. The lowest rank wins, and None rules the error out."""
    if is_culprit and entry.is_reason:
        return 0
    if is_culprit:
        return 3 if entry.is_echo else 1
    if not entry.signature or (culprit_died and not entry.is_reason):
        return None
    if culprit_died and entry.signature.kind == "fabric" and not culprit_logged_error:
        return None  # When a process is killed, the others report the loss of their peer as a fabric error.
    if entry.is_specific:
        return 0
    return 2 if entry.is_reason else 4


def first_cause(
    lines: Iterable[Line],
    engine_signatures: Sequence[Signature] = (),
    culprit: str | None = None,
    culprit_died: bool = False,
    code: int | None = None,
) -> Cause | None:
    """Return the error that began a fault, chosen from the errors that the processes ended on, or None.

    `engine_signatures` are the signatures of the programs that ran. `culprit` is the process in which the fault was
    noticed, and `code` is its exit code.
    """
    logs: dict[str, list[Line]] = {}
    for line in lines:
        logs.setdefault(line[1], []).append(line)
    fatal_errors = {}
    for process, log in logs.items():
        exit_code = code if process == culprit else None
        # A signature that names an exit code applies only to a program that has exited with that code.
        signatures = _applicable_signatures(engine_signatures, (exit_code or 0) if culprit is not None else None)
        entries = list(log_errors.entries([text for _, _, text in log], signatures))
        if error := first_error(entries, exit_code):
            fatal_errors[process] = error
    candidates = []
    for process, error in fatal_errors.items():
        rank = _rank(error, process == culprit, culprit_died, culprit in fatal_errors)
        if rank is not None:
            cause = Cause(error.signature or UNKNOWN, process, _shortened(error.text))
            candidates.append((rank, logs[process][error.position][0], cause))
    return min(candidates, key=lambda candidate: candidate[:2])[2] if candidates else None


def failed_transfer(lines: Iterable[Line], engine_signatures: Sequence[Signature]) -> Cause | None:
    """Return the earliest line that reports a failed KV transfer. Such a failure ends a request, but not the engine."""
    transfers = [signature for signature in (*engine_signatures, *GENERAL) if signature.transfer]
    for _, process, text in sorted(lines, key=lambda line: line[0]):
        # An engine may report a failed transfer as a warning, but a library's line counts only as an error.
        matches = [signature for signature in transfers if re.search(signature.pattern, text)]
        for signature in (*matches, *(entry.signature for entry in log_errors.entries([text], ()))):
            if signature and signature.transfer:
                return Cause(signature, process, _shortened(text.strip()))
    return None


def _log_tail(output: Sequence[str]) -> list[str]:
    """Return the last lines of the output, preceded by the last exception if a long report has pushed it out."""
    last = [line for line in output if re.search(r"\w", line)][-5:]
    raised = [output[entry.position] for entry in log_errors.entries(output, ()) if entry.is_raised][-1:]
    return [*(line for line in raised if line not in last), *last]


def explain_from_output(fault: Fault, output: Sequence[str], engine_signatures: Sequence[Signature] = ()) -> Fault:
    """Add the cause from a failed command's output to a fault. The kind changes only if the output shows a cause."""
    cause = first_cause(((0, "", line) for line in output), engine_signatures)
    if cause is None:
        return replace(fault, tail=[line[:300] for line in _log_tail(output)])
    names_no_cause = cause.signature.vague or not cause.signature.pattern
    if (names_no_cause and fault.hint) or (not cause.is_known and fault.kind != "unknown"):
        return replace(fault, line=cause.line)  # The caller knows what was tried, which says more than the line.
    return cause.explain(replace(fault, kind=cause.signature.kind))
