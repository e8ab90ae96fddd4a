"""Work out where a job's time went, from its events and from the start-up steps that its engines timed.

Every second counts for exactly one part, so the parts add up to the time in the queue plus the time on the nodes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import dropwhile, pairwise
from typing import get_args

from slurm_bench import markup
from slurm_bench.contract import events
from slurm_bench.contract.diagnostics import StartupStep
from slurm_bench.contract.events import Event
from slurm_bench.run.store.directory import RunDirectory

JobTime = dict[str, float | None]
"""The seconds of each of `PARTS`. A step of the start-up that the engine did not time is None."""
PARTS = {
    "queue": "queue",
    "image": "image",
    "weights": "weights",
    "compile": "compiling",
    "graph_capture": "graph capture",
    "other_startup": "other start-up",
    "accuracy": "accuracy",
    "load": "load",
    "other": "other",
}
"""The key of each part, and its name in a sentence."""
_PART_AFTER: dict[type[Event], str] = {
    events.Started: "other",
    events.ServersStarting: "other_startup",
    events.Ready: "other",
    events.AccuracyStarted: "accuracy",
    events.AccuracyEnded: "other",
    events.PointStarted: "load",
    events.PointEnded: "other",
    events.Retry: "other",
    events.Fault: "other",
    events.TemporaryFolder: "other",
    events.Images: "other",
    events.Terminated: "other",
    events.Ended: "other",
}
"""The part that each event begins. Any other event changes nothing."""


def _part_between(first: Event, second: Event) -> str:
    ended_in_fetch = isinstance(second, events.Ended) and second.error and second.error.kind == "image"
    if isinstance(second, events.Images) or (isinstance(first, events.TemporaryFolder) and ended_in_fetch):
        return "image"
    return _PART_AFTER[type(first)]


def _timed_steps(logged: Sequence[Event], began: float, ended: float) -> dict[str, float]:
    """Return the seconds of one server start that each kind of step had to itself.

    Only the worker that was ready last counts, because the job waited for that one. Its ranks work at the same time, so
    their steps are laid on one time line. A moment at which ranks are in different kinds of step counts for none.
    """
    ready = events.last(events.WorkersReady, (event for event in logged if began <= event.time <= ended))
    last = ready.last.partition(".")[0] if ready and ready.last else None
    steps = [step for step in events.every(events.StepTimed, logged) if began <= step.ended <= ended]
    steps = [step for step in steps if last in (None, step.process.partition(".")[0])]
    spans = [(max(step.ended - step.seconds, began), step.ended, step.step) for step in steps]
    seconds: dict[str, float] = {step.step: 0 for step in steps}
    for start, end in pairwise(sorted({moment for span in spans for moment in span[:2]})):
        kinds = {kind for first, final, kind in spans if first <= start and end <= final}
        if len(kinds) == 1:
            seconds[kinds.pop()] += end - start
    return seconds


def _stretches(logged: Sequence[Event]) -> Iterator[tuple[str, float, float]]:
    """Yield the part, the beginning and the end of each stretch of a job, from its first event to its last."""
    milestone = logged[0]
    for previous, event in pairwise(logged):
        if isinstance(event, events.Started):  # A job that was killed held its nodes at least until its last event.
            yield _PART_AFTER[type(milestone)], milestone.time, previous.time
            yield "queue", previous.time, event.time
            milestone = event
        elif type(event) in _PART_AFTER:
            yield _part_between(milestone, event), milestone.time, event.time
            milestone = event
    yield _PART_AFTER[type(milestone)], milestone.time, logged[-1].time


def from_events(logged: Sequence[Event], submitted: float | None, unlogged_s: float = 0) -> JobTime | None:
    """Return where a job's time went, or None if the job has not started.

    `submitted` is when the job was queued. `unlogged_s` is how much longer the job held its nodes than its events show.
    """
    logged = list(dropwhile(lambda event: not isinstance(event, events.Started), logged))
    if not logged:
        return None
    seconds: defaultdict[str, float] = defaultdict(float, other=unlogged_s)
    for part, began, ended in _stretches(logged):
        steps = _timed_steps(logged, began, ended) if part == "other_startup" else {}
        for name, spent in (steps | {part: max(ended - began - sum(steps.values()), 0)}).items():
            seconds[name] += spent
    untold = [step for step in get_args(StartupStep) if step not in seconds]
    if submitted is None:
        untold.append("queue")
    else:
        # If the job has logged its end, the unlogged time came before its first event, as the cluster's `setup` does.
        has_end = events.last(events.Ended, logged) or events.last(events.Terminated, logged)
        seconds["queue"] += max(logged[0].time - submitted - (unlogged_s if has_end else 0), 0)
    return {part: None if part in untold else round(seconds[part], 2) for part in PARTS}


def of_job(run: RunDirectory, name: str) -> JobTime | None:
    """Return where the time of one of the run's jobs went, or has gone so far. None if the job has not started."""
    if (end := run.end(name)) and end.time_s:
        return end.time_s
    submitted = run.submitted(name)
    return from_events(run.events(name), submitted.time if submitted else None)


def total(times: Iterable[JobTime]) -> JobTime:
    """Add up the times of several jobs. A part is None only if it is None in all of them."""
    times = list(times)
    known = {part: [seconds for time in times if (seconds := time.get(part)) is not None] for part in PARTS}
    return {part: round(sum(seconds), 2) if seconds else None for part, seconds in known.items()}


def names(time: Mapping[str, float | None]) -> dict[str, str]:
    """Return each part's name. If the engine timed no step, the other start-up is all of the start-up."""
    has_steps = any(time.get(step) is not None for step in get_args(StartupStep))
    return PARTS if has_steps else PARTS | {"other_startup": "start-up"}


def describe(time: Mapping[str, float | None]) -> str:
    """Return the parts that took a second or more, as in "queue 12 min, weights 45 s, load 2 min 26 s"."""
    shown = {name: seconds for part, name in names(time).items() if round(seconds := time.get(part) or 0)}
    return ", ".join(f"{name} {markup.duration(seconds)}" for name, seconds in shown.items()) or "under a second"
