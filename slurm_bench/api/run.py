"""This module defines `sb.Run`, through which a submitted benchmark is followed, read, rerun and cancelled."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from slurm_bench.api import display
from slurm_bench.cluster.transfer import Progress
from slurm_bench.errors import ClusterError, ConnectionLost, InputError, SlurmBenchError
from slurm_bench.interop import export
from slurm_bench.results import claims, reading
from slurm_bench.results.table import Results
from slurm_bench.run.rerunning import rerun
from slurm_bench.run.store import housekeeping, index
from slurm_bench.run.store.attempts import AttemptReader, Attempts
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.submitting.launching import LaunchOptions
from slurm_bench.run.submitting.secrets import MissingSecret
from slurm_bench.run.tracking import access, attach, cancelling, status
from slurm_bench.run.tracking.logs import Follower
from slurm_bench.run.tracking.status import Status
from slurm_bench.run.tracking.tracker import Tracker
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.values import seconds_of

log = logging.getLogger("slurm_bench")
_PATIENCE_S = 24 * 3600
"""How long `wait` keeps trying to reach a cluster that has stopped responding."""


class WaitTimeout(SlurmBenchError, TimeoutError):
    """The timeout of `Run.wait` passed before the run ended."""


def as_list(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


class Run:
    """A submitted benchmark. All its state is in its directory, so any process can open it again.

    Example:
        run = sb.Run.open("runs/dsr1-20261225-101500")
        run.wait()
        run.rerun()  # every point that did not succeed
    """

    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._tracker, self._reader = directory, Tracker(directory), AttemptReader(directory)
        self.resubmitted: list[str] = []
        """The ids of the points that the last `rerun` submitted."""
        self.kept: dict[str, list[str]] = {}
        """The files that `remove` kept because the run did not write them, keyed by folder."""
        self._lacks_a_secret = False
        """True once an automatic retry has failed for a missing secret. No further retry is tried."""
        self._reported_holds: set[str] = set()
        """The held jobs that `wait` has already reported."""

    @classmethod
    def open(cls, run: Run | str | Path) -> Run:
        """Open an existing run, without contacting the cluster.

        Args:
            run: A run directory, a run's name, or a benchmark's name for its newest run. A `Run` is returned as it is.

        Returns:
            The run.

        Raises:
            InputError: There is no such run, or its manifest is unreadable, damaged or from a newer release.

        Example:
            sb.Run.open("dsr1-20261225-101500")
        """
        if isinstance(run, Run):
            return run
        if not isinstance(run, str | os.PathLike):
            raise InputError(f"Give one run, or its directory or name, not this {type(run).__name__}.")
        directory = RunDirectory(index.locate(run))
        for problem in directory.problems.values():
            log.warning("%s", problem)
        return cls(directory)

    @property
    def path(self) -> Path:
        """The run directory on this machine."""
        return self._directory.path

    @property
    def name(self) -> str:
        """The name that `Run.open` and the command line take."""
        return self._directory.name

    @property
    def directory(self) -> RunDirectory:
        """The run's records as they are on this machine, without a refresh from the cluster."""
        return self._directory

    @property
    def conflicts(self) -> list[str]:
        """The results and records that a fetch kept as they are here, although the cluster has a different version."""
        return list(self._tracker.conflicts)

    def refreshed(self) -> RunDirectory:
        """Fetch the run's new files, and return its records.

        If the cluster cannot be reached, a warning is logged, and the records hold what was fetched earlier.
        """
        try:
            self._tracker.refresh(always_fetch=True)
        except (ClusterError, PermissionError) as error:
            log.warning("Showing what was fetched earlier. %s", error)
        return self._directory

    def status(self, refresh: bool = True) -> Status:
        """Return the state of the run, and of every job, point and search.

        Args:
            refresh: Whether to query the cluster first. Without it, the last known state is returned.

        Returns:
            The status, which is a snapshot: call `status` again for a newer one.

        Raises:
            ClusterError: Some jobs have not ended, and their cluster cannot be reached.

        Example:
            run.status().state
        """
        if refresh:
            self._tracker.refresh()
            self._look_for_reruns()
        return status.build(self._directory, self._attempts(), self._tracker.job_states)

    def _attempts(self) -> Attempts:
        return self._reader.read(self._tracker.job_states)

    def _look_for_reruns(self, progress: Progress = lambda name: None) -> None:
        """Fetch the reruns that other copies of the run have submitted.

        An unreachable cluster gives at most a warning, so that a run that has ended can be read without it.
        """
        known = set(self._directory.jobs)
        errors = self._tracker.look_for_reruns(progress=progress)
        if errors and not isinstance(errors[0], access.NoRoute):
            log.warning("Any rerun from another copy of the run is not shown. %s", errors[0])
        if self._directory.jobs.keys() - known:
            self._tracker.refresh(progress)

    def wait(
        self,
        timeout: float | str | None = None,
        *,
        progress: bool = True,
        until: Callable[[Status], object] | None = None,
    ) -> Status:
        """Wait until the run ends, and fetch its files as they appear. An interruption leaves the jobs running.

        While it waits, this call also submits the jobs that are not queued yet, and makes the recipe's `retries`.

        Args:
            timeout: The longest time to wait, in seconds or as a text such as `"2h"`. By default there is no limit.
            progress: Whether to show the live progress.
            until: A function that gets the status after each poll. The wait ends early when it returns a true value.

        Returns:
            The last status. A run that failed is returned, and raises no error.

        Raises:
            TimeoutError: The timeout has passed. The jobs go on. The error is also a `SlurmBenchError`.
            ClusterError: The cluster cannot be reached at the start, or has stopped responding for a day.

        Example:
            assert run.wait().state == "succeeded"
        """
        timeout = None if timeout is None else seconds_of("timeout", timeout)
        began, last_contact, now = time.monotonic(), None, self.status(refresh=False)
        # Polls slow down while no job changes its state, to spare Slurm's controller.
        shortest, longest = (0.1, 0.5) if self._directory.submissions[-1].cluster.is_local else (1.0, 15.0)
        pause = shortest
        try:
            with display.live(progress) as show:
                while True:
                    note, before = "", [job.state for job in now.jobs]
                    try:
                        now = self._poll(lambda name: show(now, f"fetching {name}"))  # noqa: B023
                        last_contact = time.monotonic()
                    except ConnectionLost as error:
                        # A cluster that has never responded is an error. One that stops responding is waited for.
                        if time.monotonic() - (last_contact or began) > (_PATIENCE_S if last_contact else 5):
                            raise
                        note = f"{str(error).splitlines()[0]} Trying again."
                    show(now, note)
                    if not note and (now.done or (until and until(now))):
                        return now
                    remaining_s = float("inf") if timeout is None else began + timeout - time.monotonic()
                    if remaining_s <= 0:
                        raise WaitTimeout(f"{self.name} is still {now.state} after {timeout:g} s. Its jobs go on.")
                    pause = shortest if before != [job.state for job in now.jobs] else min(pause * 1.1, longest)
                    time.sleep(min(pause, remaining_s))
        except KeyboardInterrupt:
            if not until:
                log.warning(
                    "The jobs go on. Come back with: slurm-bench wait %s\n  In Python: sb.Run.open(%r).wait()",
                    shlex.quote(str(self.path)),
                    str(self.path),
                )
            raise

    def _poll(self, progress: Progress) -> Status:
        """Do one step of `wait`: refresh, submit unsent jobs and retries, and return the new status."""
        directory, tracker = self._directory, self._tracker
        tracker.refresh(progress)
        if any(job.state == "UNSUBMITTED" and not directory.end(name) for name, job in tracker.job_states.items()):
            tracker.send_unsent()
            tracker.refresh(progress)
        if directory.manifest.retries and not self._lacks_a_secret:
            self._retry()
        if not directory.open_jobs():
            self._look_for_reruns(progress)
        now = self.status(refresh=False)
        self._report_holds(now)
        return now

    def _retry(self) -> None:
        """Rerun the points that failed through the cluster's fault and have retries left, if there are any."""
        run, attempts = self._directory, self._attempts()
        if not any(rerun.deserves_retry(run, attempts[point]) for point in rerun.unfinished_points(run, attempts)):
            return
        try:
            retried = rerun.rerun(self._tracker, rerun.RerunRequest(is_retry=True))
        except MissingSecret as error:  # The other jobs are still to be followed.
            self._lacks_a_secret = True
            log.warning("Nothing is retried. %s", error)
        else:
            if retried:
                log.warning("Retrying %s: the fault was not the recipe's.", ", ".join(retried))

    def _report_holds(self, now: Status) -> None:
        """Log how to attach to each job that is held after a fault, once for each job."""
        for job in now.jobs:
            if job.shell and job.name not in self._reported_holds:
                self._reported_holds.add(job.name)
                causes = [point.error["message"] for point in now.points if point.job == job.name and point.error]
                log.warning("%s is %s. %s\nGet in with:\n  %s", job.name, job.detail, "".join(causes[:1]), job.shell)

    def fetch(self, large: bool = False, *, progress: Progress = lambda name: None) -> list[str]:
        """Copy the run's new files from the cluster into the run directory.

        Args:
            large: Whether to also fetch traces, profiles and files over 64 MiB.
            progress: A function that is called with the name of each file as it is fetched.

        Returns:
            The large files that are still only on the cluster.

        Raises:
            ClusterError: The cluster cannot be reached.
            InputError: The run directory is read-only.

        Example:
            run.fetch(large=True)
        """
        return self._tracker.fetch(large, progress)

    def cancel(self, points: str | Sequence[str] = (), *more: str) -> Status:
        """Cancel some points, or the whole run. The results of finished points are kept.

        Args:
            points: One or more ids, unique prefixes, labels or globs. Without any, every job that has not ended is
                cancelled, and any submission that is under way from any copy of the run is withdrawn.
            *more: Further points, in the same forms.

        Returns:
            The status after the cancellation.

        Raises:
            InputError: A name matches no point, or is ambiguous.
            ClusterError: The cluster cannot be reached, or Slurm does not confirm that the jobs are cancelled.

        Example:
            run.cancel()
        """
        if not (named := [*as_list(points), *more]):
            cancelling.cancel_run(self._tracker)
        elif not cancelling.cancel_points(self._tracker, named):
            log.warning("Nothing is cancelled: %s ended already.", ", ".join(named))
        return self.status(refresh=False)

    def remove(self, *, on_cluster: bool = False, confirm: Callable[[], bool] | None = None) -> list[str]:
        """Delete a run that has ended. Only the files that the run wrote are deleted, and `kept` lists the others.

        Args:
            on_cluster: Whether to also delete the run's folder on the cluster.
            confirm: A function that is called once the run is known to have ended. If it returns false, nothing is
                deleted.

        Returns:
            The folders that the run was removed from.

        Raises:
            InputError: A job of the run has not ended.
            ClusterError: The cluster is needed and cannot be reached.

        Example:
            run.remove(on_cluster=True)
        """
        if confirm:
            housekeeping.check_ended(self._tracker, on_cluster)
        removed = housekeeping.remove(self._tracker, on_cluster) if not confirm or confirm() else {}
        self.kept = {folder: names for folder, names in removed.items() if names}
        return list(removed)

    def shell(self, process: str, command: Sequence[str] = ()) -> int:
        """Open a shell, or run a command, on the node of a running worker and in its container.

        Args:
            process: The worker, such as `"decode-0"`, or a role for its first worker. If several jobs have such a
                worker, write `"JOB/decode-0"`.
            command: The command and its arguments. Without it, an interactive shell is opened.

        Returns:
            The exit code of the shell or the command.

        Raises:
            InputError: No running worker has that name, or several have.
            ClusterError: The cluster cannot be reached.

        Example:
            run.shell("decode-0", ["rocm-smi"])
        """
        argv = shlex.split(command) if isinstance(command, str) else command
        return attach.run_beside_worker(self._tracker, process, argv)

    def profile(
        self,
        point: str,
        *,
        kind: str | None = None,
        roles: Sequence[str] = (),
        steps: int | None = None,
        here: bool = False,
    ) -> Run:
        """Measure a point again under a profiler, as a new point that names the original as its parent.

        The profiled point is measured once, without an accuracy check.

        Args:
            point: The id, unique prefix or label of one point.
            kind: The profiler: `torch` (the default), `nsys` or `rocprof`.
            roles: The roles whose first worker is recorded: `workers`, `prefill` or `decode`. The default is all.
            steps: The number of engine steps to record. The default is 20.
            here: Whether to run the job in the Slurm allocation that this process is in.

        Returns:
            This run, without waiting for the job.

        Raises:
            InputError: `point` does not select exactly one point, or the point cannot be profiled in this way.
            ClusterError: The cluster cannot be reached, or refuses the job.

        Example:
            run.profile("dep8-c512", roles=["decode"]).wait()
            run.results().kernels()
        """
        point_id = self.refreshed().find_point(point)
        given = {"kind": kind, "roles": roles, "steps": steps}
        profile = {name: value for name, value in given.items() if value not in (None, (), [])}
        settings = {"profile": profile, "accuracy": None, "load.repeats": None, "load.precision": None}
        if self._directory.planned(point_id).load.start:
            settings["load.starts"] = None
        return self.rerun(point_id, set=settings, here=here)

    def rerun(
        self,
        points: str | Sequence[str] = (),
        *more: str,
        set: Mapping[str, Any] | None = None,
        cluster: ClusterSpec | str | Path | None = None,
        hold_on_failure: float | str | None = None,
        here: bool = False,
        check_fit: bool = True,
    ) -> Run:
        """Submit points again, as the run recorded them or with changed settings.

        An unchanged point gets a new attempt. A setting that changes what is measured makes a new point, which names
        the original as its `parent`. If the original had not succeeded, and the new point succeeds with the same
        model, lengths and load level, the new point supersedes the original: it takes the original's place in the
        results, and the original no longer fails the run. `run/rerunning/superseding.py` has the whole rule.

        Args:
            points: One or more ids, unique prefixes, labels or globs. The default is every point that has not succeeded
                and is not superseded. A point that is still queued or running is skipped.
            *more: Further points, in the same forms.
            set: Settings to change, keyed by dotted path, under `deployment`, `load`, `accuracy`, `timeouts`, `search`
                or `profile`.
            cluster: The cluster to run on, or its name or file. By default each point goes where it last ran.
            hold_on_failure: How long a job keeps its nodes after its first fault, so that `shell` can attach. It is a
                number of seconds, or a text such as `"30m"`.
            here: Whether to run the jobs one after another in the Slurm allocation that this process is in.
            check_fit: Whether to refuse changed settings with which the model certainly does not fit its GPUs.

        Returns:
            This run, without waiting for the jobs. `resubmitted` lists the points that were queued.

        Raises:
            InputError: A point or a setting is wrong, a secret is not exported, or the run directory is read-only.
            ClusterError: The cluster cannot be reached, or refuses a job.

        Example:
            run.rerun("dep8-c512", set={"deployment.decode.args.mem-fraction-static": 0.8}).wait()
        """
        target = cluster if cluster is None or isinstance(cluster, ClusterSpec) else ClusterSpec.load(cluster)
        launching = LaunchOptions.parse(hold_on_failure, here)
        request = rerun.RerunRequest([*as_list(points), *more], set or {}, target, launching, check_fit)
        self.resubmitted = rerun.rerun(self._tracker, request)
        return self

    def results(self, attempts: bool = False, probes: bool = False) -> Results:
        """Fetch the run's new results, and return them. Without the cluster, those fetched earlier are returned.

        Args:
            attempts: Whether to give a row for every attempt, including those of superseded points. By default a point
                has one row, from its newest attempt that succeeded or else its newest. The server starts of
                `load.starts` are then joined into one row, and a superseded point gives way to its changed copy.
            probes: Whether to include every trial of a search. By default a search gives only its answers. Until a
                search has succeeded, it also has a row of its own.

        Returns:
            The rows, in the order of their series and load.

        Example:
            run.results().plot()
        """
        return Results(reading.read_rows(self.refreshed(), self._attempts(), attempts, probes))

    def logs(self, pattern: str | None = None, lines: int | None = None) -> dict[str, str]:
        """Return the text of logs, keyed by their paths in the run directory, with secrets masked.

        Args:
            pattern: The name of a job, point, role or process, or a glob. The default is all logs.
            lines: How many lines to keep from the end of each log. The default is all.

        Returns:
            The text of each log that matches, keyed by its path.

        Raises:
            InputError: `lines` is negative, or the run has ended and nothing matches the pattern.

        Example:
            run.logs("decode-1", lines=50)
        """
        texts: dict[str, list[str]] = {}
        for path, text in self.follow_logs(pattern, lines, wait=False):
            texts.setdefault(path, []).append(text)
        return {path: "".join(parts) for path, parts in texts.items()}

    def follow_logs(
        self, pattern: str | None = None, lines: int | None = None, *, wait: bool = True
    ) -> Iterator[tuple[str, str]]:
        """Yield (path, new lines) as logs grow, until the run ends.

        Unlike `logs`, this holds only a few megabytes in memory at a time, however large the logs are.

        Args:
            pattern: The name of a job, point, role or process, or a glob. The default is all logs.
            lines: How many of the existing lines of each log to begin with. The default is all.
            wait: Whether to wait for more text. Without it, the iteration stops at the end of what is written now.

        Yields:
            The path of a log in the run directory, and its new lines, with secrets masked.

        Raises:
            InputError: `lines` is negative, or the run has ended and nothing matches the pattern.

        Example:
            for path, text in run.follow_logs("prefill"):
                print(text, end="")
        """
        follower = Follower(self._directory, pattern, lines)
        while self.refreshed().open_jobs() and wait:
            yield from follower.read_new_text(to_the_end=False)
            time.sleep(2)
        yield from follower.read_new_text(to_the_end=True)

    def recipe(self, point: str) -> Benchmark:
        """Return the one-point benchmark that reproduces a point.

        Args:
            point: The id, unique prefix or label of one point.

        Returns:
            A benchmark that plans the same point, with the same id.

        Raises:
            InputError: `point` does not select exactly one point.

        Example:
            run.recipe("dep8-c512").to_yaml("dep8-c512.yaml")
        """
        return export.recipe(self._directory, point)

    def check(self, path: str | Path) -> list[claims.Verdict]:
        """Test the metrics that a claims file states against the run's results.

        Args:
            path: The YAML file of claims, which docs/topics/results.md describes.

        Returns:
            A verdict for each claim and each workload that it covers. A claim that does not hold raises no error.

        Raises:
            InputError: The file cannot be read, or a claim is malformed or ambiguous.

        Example:
            run.check("claims.yaml")
        """
        stated, results = claims.read_claims(path), self.results()
        return [verdict for claim, where in stated for verdict in claims.judge(claim, where, results)]

    def to_inferencex(self) -> list[dict[str, Any]]:
        """Return a record for each point that succeeded, with the fields and definitions of InferenceX's results.

        Returns:
            The records, as plain data for `json.dump`.

        Example:
            json.dump(run.to_inferencex(), file)
        """
        return [export.inferencex(row) for row in self.results().succeeded()]

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def _repr_html_(self) -> str:
        self.refreshed()
        return self.status(refresh=False)._repr_html_()


def runs() -> list[Run]:
    """Return the runs that were submitted from this machine, newest first.

    On a login node, the runs in its workdirs are included. A run that cannot be read is left out.

    Returns:
        The runs. Listing them contacts no cluster.

    Example:
        sb.runs()[0].wait()  # after the kernel has restarted
    """
    opened = []
    for entry in sorted(index.all_entries(), key=lambda entry: -entry.created):
        with contextlib.suppress(InputError):
            opened.append(Run(RunDirectory(Path(entry.path))))
    return opened
