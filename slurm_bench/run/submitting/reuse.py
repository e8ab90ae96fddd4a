"""Take over the points that another run has measured, where all that produced them is verified to be the same."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slurm_bench import markup
from slurm_bench.cluster.connection import connect
from slurm_bench.contract import login
from slurm_bench.contract.identity import CLUSTER_ID, Identity, combined
from slurm_bench.plan.planner import Plan, build_jobs
from slurm_bench.plan.points import WorkItem
from slurm_bench.plan.sessions import ServerSession
from slurm_bench.plan.site import Site
from slurm_bench.run import searches
from slurm_bench.run.store import fingerprint
from slurm_bench.run.store.attempts import Attempt, AttemptReader, best
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.submitting import secrets

log = logging.getLogger("slurm_bench")


@dataclass(frozen=True)
class _Candidate:
    """A planned point for which the earlier run has a result."""

    point: WorkItem
    session: ServerSession
    attempt: Attempt
    recorded: Identity | None

    def questions(self) -> list[login.IdentityQuestion]:
        if not self.recorded:
            return []
        setup_env = self.recorded.setup_env
        return [login.IdentityQuestion(one, setup_env.get(one.process, {})) for one in self.session.dependencies()]


def _is_same_measurement(point: WorkItem, earlier: RunDirectory, old: str) -> bool:
    record = earlier.search_records.get(old)
    if record and not all(standing.answer for standing in record.states):  # Its rivals may be others now.
        return False
    return point.accuracy is None or earlier.planned(old).accuracy == point.accuracy


def _candidates(plan: Plan, earlier: RunDirectory, made: Mapping[str, list[Attempt]]) -> Iterator[_Candidate]:
    by_digest = {about.digest: point for point, about in earlier.work.items()}
    for session in (session for job in plan.jobs for session in job.sessions):
        for point in session.work:
            old = by_digest.get(point.digest)
            if old and (attempt := best(made[old])).state == "succeeded" and _is_same_measurement(point, earlier, old):
                yield _Candidate(point, session, attempt, fingerprint.recorded(earlier, old, attempt.number))


class _Present:
    """What the candidates' jobs would get if they ran now. The login node is asked once for all of them."""

    def __init__(self, plan: Plan, candidates: Sequence[_Candidate]) -> None:
        self._site = plan.site
        cluster = plan.site.cluster
        self._questions = {candidate.point.id: candidate.questions() for candidate in candidates}
        distinct = {repr(question): question for own in self._questions.values() for question in own}
        # Docker and podman keep a store on each node, which the login node cannot see.
        images = {one.name: one for job in plan.jobs for one in job.images if one.file or cluster.is_local}
        variables = secrets.variables_for(plan.jobs, plan.site)
        request = login.ReadIdentities(
            cluster.workdir, cluster.is_local, [*distinct.values()], [*images.values()], variables
        )
        self._found = connect(cluster).call(request) if distinct else login.Identities(None, [], {})
        self._answers = dict(zip(distinct, self._found.servers, strict=True))

    def of(self, candidate: _Candidate, earlier: RunDirectory) -> dict[str, Any]:
        images = {name: {"id": found} for name, found in self._found.image_ids.items()}
        answers = [self._answers[repr(question)] for question in self._questions[candidate.point.id]]
        of_site = fingerprint.of_site(self._site, images, earlier, candidate.attempt.point)
        return of_site | combined(answers).parts | {CLUSTER_ID: self._found.cluster}


def _unverified(then: Mapping[str, Any], now: Mapping[str, Any], compared: Mapping[str, Any]) -> list[str]:
    """The identities, other than those of images, that one side lacks or could not read."""
    paths = (path for path in {**then, **now} if not path.startswith(("images.", "checkouts.")))
    return [path for path in paths if not fingerprint.is_setting(path) and path not in compared]


def _unverified_images(
    candidate: _Candidate, site: Site, now: Mapping[str, Any], compared: Mapping[str, Any]
) -> list[str]:
    """The images that the point's processes run in, and for which both sides know neither a digest nor an id."""
    used = {process.image for process in candidate.session.processes}
    paths = [path.removesuffix(".id") for path in now if path.startswith("images.") and path.endswith(".id")]
    images = [path for path in paths if site.image(path.removeprefix("images.")) in used]
    return [image for image in images if f"{image}.id" not in compared and f"{image}.digest" not in compared]


def _objection(candidate: _Candidate, present: _Present, site: Site, earlier: RunDirectory) -> str | None:
    """Why the result cannot be reused, as a clause for the message. None if it can."""
    if not candidate.recorded:
        return f"{earlier.name} is from a release that did not record which weights and engine it measured"
    then = fingerprint.of_attempt(earlier, candidate.attempt.point, candidate.attempt.number)
    now = present.of(candidate, earlier)
    old, new = fingerprint.comparable([then, now])
    if changed := sorted(path for path in old | new if old.get(path) != new.get(path)):
        return f"{', '.join(changed)} changed since {earlier.name}"
    if unknown := sorted([*_unverified(then, now, new), *_unverified_images(candidate, site, now, new)]):
        return f"{', '.join(unknown)} could not be verified, from the login node, to be the same as in {earlier.name}"
    return None


def _folders(candidate: _Candidate, earlier: RunDirectory) -> dict[str, Path]:
    """The result's folder and, for a search, those of its probes."""
    old = candidate.attempt.point
    record = earlier.search_records.get(old)
    trials = {trial.id: earlier.paths.attempt(trial.id, 1) for trial in (record.trials if record else ())}
    own = {candidate.point.id: earlier.paths.attempt(old, candidate.attempt.number)}
    return own | {name: folder for name, folder in trials.items() if folder.exists()}


def reuse(plan: Plan, earlier: RunDirectory) -> tuple[Plan, dict[str, Path]]:
    """The plan without jobs for the points that `earlier` has measured, and the folders of those results."""
    if earlier.simulated != plan.site.rehearse:
        kinds = ("is a rehearsal", "a real run") if earlier.simulated else ("is a real run", "a rehearsal")
        log.warning("Nothing is reused: %s %s, and this is %s.", earlier.name, *kinds)
        return plan, {}
    made = AttemptReader(earlier).read({})
    candidates = list(_candidates(plan, earlier, made))
    present = _Present(plan, candidates)
    folders: dict[str, Path] = {}
    refused: dict[str, list[str]] = {}
    for candidate in candidates:
        if objection := _objection(candidate, present, plan.site, earlier):
            refused.setdefault(objection, []).append(candidate.point.id)
        else:
            folders |= _folders(candidate, earlier)
    for objection, points in refused.items():
        log.warning("Not reused, as %s: %s.", objection, markup.some(points, 5))
    rest = [searches.with_hints(point, earlier, made) for point in plan.points if point.id not in folders]
    return replace(plan, jobs=build_jobs(rest, plan.benchmark.name, plan.site, plan.benchmark.pack)), folders
