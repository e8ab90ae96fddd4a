"""This module picks, among the errors of one log, the one that began the program's end."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable, Sequence
from itertools import takewhile

from slurm_bench.common.diagnosis import severity
from slurm_bench.common.diagnosis.log_errors import LogEntry

_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV)
_SIGNAL_EXIT_CODES = [code for number in _SIGNALS for code in (-number, 128 + number)]
"""The exit codes of signals that no logged error leads to. A container runtime reports 128 plus the signal."""
_PROGRAMMING_ERROR = re.compile(r"\b(Key|Index|Attribute|Type|Name|UnboundLocal)Error\b")
"""Exceptions that no library raises to pass on an error that it has logged, and that code often catches."""


def _first(*choices: Iterable[LogEntry]) -> LogEntry | None:
    """Return the first entry of the first choice that has any."""
    return next((entry for choice in choices for entry in choice), None)


def _ends(entry: LogEntry) -> bool:
    return bool(entry.signature and entry.signature.ends)


def _is_conclusive(entry: LogEntry) -> bool:
    """Return whether a signature names the cause. A crash, such as a GPU's illegal access, may follow from another."""
    return entry.is_specific and (entry.kind != "server_crash" or bool(entry.signature and entry.signature.port_in_use))


def _since_progress(entries: Sequence[LogEntry]) -> list[LogEntry]:
    """Return the entries after the last sign of progress. The program survived any error before that."""
    start = max((index + 1 for index, entry in enumerate(entries) if entry.is_progress), default=0)
    return list(entries[start:])


def _last_errors(entries: Sequence[LogEntry]) -> list[LogEntry]:
    """Return the errors that the program did not outlive. Progress does not count once its end has been announced."""
    end = next((index for index, entry in enumerate(entries) if _ends(entry)), len(entries))
    return [*_since_progress(entries[:end]), *(entry for entry in entries[end:] if not entry.is_progress)]


def _silenced_ranks(entries: Sequence[LogEntry]) -> list[LogEntry]:
    """Return the exceptions after which their own rank made no progress, though other ranks may have."""
    progress = {entry.speaker: entry.position for entry in entries if entry.is_progress}
    raised = [entry for entry in entries if entry.speaker and entry.has_traceback and not entry.is_echo]
    return [entry for entry in raised if entry.position > progress.get(entry.speaker, -1)]


def _first_failure(errors: Sequence[LogEntry]) -> list[LogEntry]:
    """Return the first error that ended a rank, with the exceptions that were raised from it.

    An exception without a traceback may have been caught and printed, so it counts only once the end has been
    announced, or if no other follows.
    """
    announced_at = next((entry.position for entry in errors if _ends(entry)), float("inf"))
    fatal = [entry for entry in errors if (entry.is_raised or _ends(entry)) and not entry.is_echo]
    start = _first(
        (entry for entry in fatal if entry.has_traceback or entry.position >= announced_at),
        (entry for entry in reversed(fatal) if not entry.is_chained),
        fatal,
    )
    if start is None:
        return []
    later = [entry for entry in fatal if entry.position > start.position and entry.speaker == start.speaker]
    return [start, *takewhile(lambda entry: entry.is_chained, later)]


def _most_telling(errors: Sequence[LogEntry]) -> LogEntry | None:
    """Return the first of the errors that say the most about their cause."""
    vague = [entry for entry in errors if entry.is_vague and entry.kind != "server_crash"]
    return _first(
        filter(_is_conclusive, errors),
        (entry for entry in errors if entry.is_reason),
        (entry for entry in vague if entry.signature and entry.signature.pattern),
        vague,
        (
            entry
            for entry in errors
            if entry.is_raised and not (entry.signature or _PROGRAMMING_ERROR.search(entry.text))
        ),
        (entry for entry in errors if entry.is_raised and not entry.signature),
        (entry for entry in errors if entry.is_vague),
    )


def _reason_for(failure: LogEntry, errors: Sequence[LogEntry]) -> LogEntry:
    """Return the error that explains a failure. A library often logs its reason, and then raises only a status."""
    if _is_conclusive(failure) or _PROGRAMMING_ERROR.search(failure.text):
        return failure
    before = [entry for entry in errors if entry.position < failure.position and entry.is_reason]
    logged = [entry for entry in before if not entry.is_raised]
    if not failure.is_vague:
        related = [entry for entry in logged if _is_conclusive(entry) or failure.kind in (None, entry.kind)]
        return _most_telling(related) or failure
    after = [entry for entry in errors if entry.position > failure.position and not entry.is_echo]
    if failure.kind == "server_crash":  # A heading, such as "terminate called", is followed by its exception.
        details = [entry for entry in after if entry.is_raised or entry.is_specific]
    else:
        details = [entry for entry in after if entry.is_specific or (entry.is_reason and entry.kind == failure.kind)]
    return _most_telling(before) or _most_telling(details) or failure


def first_error(entries: Sequence[LogEntry], code: int | None) -> LogEntry | None:
    """Return the error that ended one program, or that the program is stuck on.

    `code` is the exit code, if any. After a signal from outside, an error is the cause only if the end was announced.
    """
    if code and entries and entries[-1].is_progress and severity.is_unfinished_bar(entries[-1].text):
        entries = entries[:-1]
    errors = _last_errors(entries)
    if code in _SIGNAL_EXIT_CODES and not any(map(_ends, errors)):
        return None
    if failure := _most_telling(_first_failure(errors)):
        return _reason_for(failure, errors)
    return _most_telling(errors) or _first(
        _silenced_ranks(entries) if errors else (),
        (entry for entry in errors if entry.signature and entry.signature.transfer),
        (entry for entry in errors if not entry.signature),
        errors,
    )
