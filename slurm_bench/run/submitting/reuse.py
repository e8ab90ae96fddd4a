"""Implement `--reuse`: take over another run's results, where the environment is verified to be the same.

A result is reused only if its point has the same digest, and if its environment fingerprint equals the one that a job
would get now.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slurm_bench import markup
from slurm_bench.cluster.connection import connect
from slurm_bench.contract import login, placeholders
from slurm_bench.contract.identity import CLUSTER_ID, Identity, merge_identities
from slurm_bench.contract.processes import Image
from slurm_bench.plan.jobs import Job
from slurm_bench.plan.planner import Plan, build_jobs
from slurm_bench.plan.points import WorkItem
from slurm_bench.plan.prefetch import nodes_machine
from slurm_bench.plan.sessions import ServerSession
from slurm_bench.plan.site import Site
from slurm_bench.run import searches
from slurm_bench.run.store import fingerprint
from slurm_bench.run.store.attempts import Attempt, AttemptReader, Attempts, best_attempt
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.submitting import secrets

log = logging.getLogger("slurm_bench")


@dataclass(frozen=True)
class _Candidate:
    """A planned point for which the earlier run has a result."""

    point: WorkItem
    session: ServerSession
    attempt: Attempt
    """The earlier run's successful attempt."""
    recorded: Identity | None
    """The identities that the attempt's job recorded. None for a run of an earlier release."""

    def questions(self) -> list[login.IdentityQuery]:
        """Return what the login node must look up to verify the recorded identities."""
        if not self.recorded:
            return []
        envs = self.recorded.setup_env
        return [login.IdentityQuery(needs, envs.get(needs.process, {})) for needs in self.session.dependencies()]


def _is_same_measurement(point: WorkItem, earlier: RunDirectory, old_id: str) -> bool:
    """Return whether an earlier work item with the same digest also has what the digest does not cover.

    The accuracy check must be the same, if one is asked for. A search must have an answer for each SLO, because one
    that was pruned may now compete with other layouts.
    """
    record = earlier.search_records.get(old_id)
    if record and not all(state.answer for state in record.states):
        return False
    return point.accuracy is None or earlier.planned(old_id).accuracy == point.accuracy


def _candidates(plan: Plan, earlier: RunDirectory, attempts: Attempts) -> Iterator[_Candidate]:
    by_digest = {item.digest: item.id for item in earlier.work.values()}
    for session in (session for job in plan.jobs for session in job.sessions):
        for point in session.work:
            attempt = best_attempt(attempts[by_digest[point.digest]]) if point.digest in by_digest else None
            if attempt and attempt.state == "succeeded" and _is_same_measurement(point, earlier, attempt.point):
                recorded = fingerprint.recorded_identity(earlier, attempt.point, attempt.number)
                yield _Candidate(point, session, attempt, recorded)


def _images_of(job: Job) -> Iterator[Image]:
    """Yield the job's images, with the files for its nodes' CPU architecture, which may not be the login node's."""
    machine = nodes_machine(job)
    for image in job.images:
        yield replace(image, file=placeholders.with_machine(image.file, machine)) if image.file and machine else image


class _CurrentEnvironment:
    """The environment that the candidates' jobs would get if they ran now, from one request to the login node."""

    def __init__(self, plan: Plan, candidates: Sequence[_Candidate]) -> None:
        self._site = plan.site
        cluster = plan.site.cluster
        self._questions = {candidate.point.id: candidate.questions() for candidate in candidates}
        distinct = {repr(question): question for questions in self._questions.values() for question in questions}
        # Docker and podman keep a store on each node, which the login node cannot see.
        images = {image.name: image for job in plan.jobs for image in _images_of(job) if image.file or cluster.is_local}
        variables = secrets.variables_for(plan.jobs, plan.site)
        request = login.ReadIdentities(
            cluster.workdir, cluster.is_local, [*distinct.values()], [*images.values()], variables
        )
        self._identities = connect(cluster).call(request) if distinct else login.Identities(None, [], {})
        self._by_question = dict(zip(distinct, self._identities.servers, strict=True))

    def fingerprint_for(self, candidate: _Candidate, earlier: RunDirectory) -> dict[str, Any]:
        images = {name: {"id": image_id} for name, image_id in self._identities.image_ids.items()}
        servers = [self._by_question[repr(question)] for question in self._questions[candidate.point.id]]
        from_site = fingerprint.site_fingerprint(self._site, images, earlier, candidate.attempt.point)
        return from_site | merge_identities(servers).parts | {CLUSTER_ID: self._identities.cluster}


def _unverified(then: Mapping[str, Any], now: Mapping[str, Any], compared: Mapping[str, Any]) -> list[str]:
    """Return the paths of the identities, other than those of images, that one side lacks or could not read.

    `then` and `now` are the two fingerprints, and `compared` holds the paths that both of them know.
    """
    paths = (path for path in {**then, **now} if not path.startswith(("images.", "checkouts.")))
    return [path for path in paths if not fingerprint.is_setting(path) and path not in compared]


def _unverified_images(
    candidate: _Candidate, site: Site, now: Mapping[str, Any], compared: Mapping[str, Any]
) -> list[str]:
    """Return the images that the point's processes run in, and that could be compared by neither digest nor id."""
    used = {process.image for process in candidate.session.processes}
    paths = [path.removesuffix(".id") for path in now if path.startswith("images.") and path.endswith(".id")]
    images = [path for path in paths if site.image(path.removeprefix("images.")) in used]
    return [image for image in images if f"{image}.id" not in compared and f"{image}.digest" not in compared]


def _why_not_reusable(candidate: _Candidate, now: dict[str, Any], site: Site, earlier: RunDirectory) -> str | None:
    """Return why the result cannot be reused, as a clause for the warning, or None if it can be.

    `now` is the environment fingerprint that the point would get if it ran now.
    """
    if not candidate.recorded:
        return f"{earlier.name} is from a release that did not record which weights and engine it measured"
    then = fingerprint.attempt_fingerprint(earlier, candidate.attempt.point, candidate.attempt.number)
    old, new = fingerprint.comparable([then, now])
    if changed := sorted(path for path in old | new if old.get(path) != new.get(path)):
        return f"{', '.join(changed)} changed since {earlier.name}"
    if unknown := sorted([*_unverified(then, now, new), *_unverified_images(candidate, site, now, new)]):
        return f"{', '.join(unknown)} could not be verified, from the login node, to be the same as in {earlier.name}"
    return None


def _result_folders(candidate: _Candidate, earlier: RunDirectory) -> dict[str, Path]:
    """Return the folders to copy, by point id: the result's folder and, for a search, those of its trials."""
    old_id = candidate.attempt.point
    record = earlier.search_records.get(old_id)
    trials = {trial.id: earlier.paths.attempt(trial.id, 1) for trial in (record.trials if record else ())}
    result = {candidate.point.id: earlier.paths.attempt(old_id, candidate.attempt.number)}
    return result | {name: folder for name, folder in trials.items() if folder.exists()}


def reuse(plan: Plan, earlier: RunDirectory) -> tuple[Plan, dict[str, Path]]:
    """Return the plan without jobs for the points that `earlier` has measured, and the folders of those results.

    Each point that has a result and cannot be reused is named in a warning.
    """
    if earlier.simulated != plan.site.rehearse:
        kinds = ("is a rehearsal", "a real run") if earlier.simulated else ("is a real run", "a rehearsal")
        log.warning("Nothing is reused: %s %s, and this is %s.", earlier.name, *kinds)
        return plan, {}
    attempts = AttemptReader(earlier).read({})
    candidates = list(_candidates(plan, earlier, attempts))
    current = _CurrentEnvironment(plan, candidates)
    folders: dict[str, Path] = {}
    refused: dict[str, list[str]] = {}
    for candidate in candidates:
        if reason := _why_not_reusable(candidate, current.fingerprint_for(candidate, earlier), plan.site, earlier):
            refused.setdefault(reason, []).append(candidate.point.id)
        else:
            folders |= _result_folders(candidate, earlier)
    for reason, points in refused.items():
        log.warning("Not reused, as %s: %s.", reason, markup.join_first(points, 5))
    rest = [searches.with_hints(point, earlier, attempts) for point in plan.points if point.id not in folders]
    return replace(plan, jobs=build_jobs(rest, plan.benchmark.name, plan.site, plan.benchmark.pack)), folders
