"""`sb.Run`."""

from __future__ import annotations

import contextlib
import logging
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slurm_bench.api import display
from slurm_bench.errors import ClusterError, ConnectionLost, InputError, SlurmBenchError
from slurm_bench.interop import export
from slurm_bench.results import claims, reading
from slurm_bench.results.table import Results
from slurm_bench.run.rerunning import rerun
from slurm_bench.run.store import housekeeping, index
from slurm_bench.run.store.attempts import AttemptReader
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.submitting.launching import Launching
from slurm_bench.run.submitting.secrets import MissingSecret
from slurm_bench.run.tracking import access, attach, cancelling, status
from slurm_bench.run.tracking.logs import Follower
from slurm_bench.run.tracking.status import Status
from slurm_bench.run.tracking.tracker import Tracker
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec

if TYPE_CHECKING:
    from slurm_bench.cluster.transfer import Progress

log = logging.getLogger("slurm_bench")
_PATIENCE_S = 24 * 3600


class WaitTimeout(SlurmBenchError, TimeoutError):
    pass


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
        """The points that the last `rerun` submitted."""
        self.kept: dict[str, list[str]] = {}
        """By folder, the files that `remove` left because the run did not write them."""
        self._lacks_a_secret = False
        self._told_of: set[str] = set()

    @classmethod
    def open(cls, run: Run | str | Path) -> Run:
        """Open a run by its directory or its name.

        Example:
            sb.Run.open("dsr1-20261225-101500")
        """
        if isinstance(run, Run):
            return run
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
        """Its records, as they are here."""
        return self._directory

    @property
    def conflicts(self) -> list[str]:
        """The results and records that a fetch has kept as they are here, though the cluster has another version."""
        return list(self._tracker.conflicts)

    def refreshed(self) -> RunDirectory:
        """The directory, brought up to date if the cluster answers. What is already here reads without it."""
        try:
            self._tracker.refresh(always_fetch=True)
        except (ClusterError, PermissionError) as error:
            log.warning("Showing what was fetched earlier. %s", error)
        return self._directory

    def status(self, refresh: bool = True) -> Status:
        """The state of every job and point. Without `refresh`, the cluster is not asked.

        Example:
            run.status().state
        """
        if refresh:
            self._tracker.refresh()
            self._look_for_reruns()
        return status.build(self._directory, self._reader.read(self._tracker.seen), self._tracker.seen)

    def _look_for_reruns(self, progress: Progress = lambda name: None) -> None:
        """A run that has ended still reads without the cluster."""
        known = set(self._directory.jobs)
        for error in self._tracker.look_for_reruns(progress=progress)[:1]:
            if not isinstance(error, access.NoRoute):
                log.warning("Any rerun from another copy of the run is not shown. %s", error)
        if self._directory.jobs.keys() - known:
            self._tracker.refresh(progress)

    def wait(
        self, timeout: float | None = None, *, progress: bool = True, until: Callable[[Status], object] | None = None
    ) -> Status:
        """Follow the run to its end, fetching as it goes. Interrupting it leaves the jobs running.

        Example:
            assert run.wait().state == "succeeded"
        """
        began, heard, now = time.monotonic(), None, self.status(refresh=False)
        # Often at first, then ever more gently on Slurm's controller.
        shortest, longest = (0.1, 0.5) if self._directory.submissions[-1].cluster.is_local else (1.0, 15.0)
        pause = shortest
        try:
            with display.live(progress) as show:
                while True:
                    note, before = "", [job.state for job in now.jobs]
                    try:
                        now = self._poll(lambda name: show(now, f"fetching {name}"))  # noqa: B023
                        heard = time.monotonic()
                    except ConnectionLost as error:
                        # A cluster that has never answered is an error. One that stops answering is waited for.
                        if time.monotonic() - (heard or began) > (_PATIENCE_S if heard else 5):
                            raise
                        note = f"{str(error).splitlines()[0]} Trying again."
                    show(now, note)
                    if not note and (now.done or (until and until(now))):
                        return now
                    left = float("inf") if timeout is None else began + timeout - time.monotonic()
                    if left <= 0:
                        raise WaitTimeout(f"{self.name} is still {now.state} after {timeout:g} s. Its jobs go on.")
                    pause = shortest if before != [job.state for job in now.jobs] else min(pause * 1.1, longest)
                    time.sleep(min(pause, left))
        except KeyboardInterrupt:
            if not until:
                log.warning(
                    "The jobs go on. Come back with: slurm-bench wait %s\n  In Python: sb.Run.open(%r).wait()",
                    shlex.quote(str(self.path)),
                    str(self.path),
                )
            raise

    def _poll(self, progress: Progress) -> Status:
        directory = self._directory
        self._tracker.refresh(progress)
        if any(seen.state == "UNSUBMITTED" and not directory.end(name) for name, seen in self._tracker.seen.items()):
            self._tracker.send_unsent()
            self._tracker.refresh(progress)
        made = self._reader.read(self._tracker.seen) if directory.manifest.retries else {}
        if made and any(
            rerun.deserves_retry(directory, made[point]) for point in rerun.unfinished_points(directory, made)
        ):
            self._retry()
        if not directory.open_jobs():
            self._look_for_reruns(progress)
        now = self.status(refresh=False)
        self._tell_of_holds(now)
        return now

    def _retry(self) -> None:
        if self._lacks_a_secret:
            return
        try:
            retried = rerun.rerun(self._tracker, rerun.RerunRequest(is_retry=True))
        except MissingSecret as error:  # The other jobs are still to be followed.
            self._lacks_a_secret = True
            log.warning("Nothing is retried. %s", error)
        else:
            log.warning("Retrying %s: the fault was not the recipe's.", ", ".join(retried) or "elsewhere")

    def _tell_of_holds(self, now: Status) -> None:
        for job in now.jobs:
            if job.shell and job.name not in self._told_of:
                self._told_of.add(job.name)
                causes = [point.error["message"] for point in now.points if point.job == job.name and point.error]
                log.warning("%s is %s. %s\nGet in with:\n  %s", job.name, job.detail, "".join(causes[:1]), job.shell)

    def fetch(self, large: bool = False, *, progress: Progress = lambda name: None) -> list[str]:
        """Bring the run's files here. Returns the traces, profiles and files over 64 MiB that only `large` brings.

        Example:
            run.fetch(large=True)
        """
        return self._tracker.fetch(large, progress)

    def cancel(self, points: str | Sequence[str] = (), *more: str) -> Status:
        """Cancel these points, or every job that has not ended. Finished points are kept.

        Without points it also withdraws whatever is being submitted, from any copy of the run. It raises
        `ClusterError` if Slurm does not confirm that the jobs are cancelled.

        Example:
            run.cancel()
        """
        if not (named := [*as_list(points), *more]):
            cancelling.cancel_run(self._tracker)
        elif not cancelling.cancel_points(self._tracker, named):
            log.warning("Nothing is cancelled: %s ended already.", ", ".join(named))
        return self.status(refresh=False)

    def remove(self, *, on_cluster: bool = False, confirm: Callable[[], bool] | None = None) -> list[str]:
        """Delete a run that has ended, and with `on_cluster` its copy there. Returns the folders that held it.

        Only the files that the run wrote are deleted. `kept` then lists the others, by folder.

        Example:
            run.remove(on_cluster=True)
        """
        if confirm:
            housekeeping.check_ended(self._tracker, on_cluster)
        removed = housekeeping.remove(self._tracker, on_cluster) if not confirm or confirm() else {}
        self.kept = {folder: names for folder, names in removed.items() if names}
        return list(removed)

    def shell(self, process: str, command: Sequence[str] = ()) -> int:
        """Open a shell beside a running worker, or run a command there. Returns its exit code.

        Example:
            run.shell("decode-0", ["rocm-smi"])
        """
        return attach.enter(self._tracker, process, shlex.split(command) if isinstance(command, str) else command)

    def profile(
        self,
        point: str,
        *,
        kind: str | None = None,
        roles: Sequence[str] = (),
        steps: int | None = None,
        here: bool = False,
    ) -> Run:
        """Measure a point again under a profiler, as a new point that names it as its parent.

        Example:
            run.profile("dep8-c512", roles=["decode"]).wait()
            run.results().kernels()
        """
        found = self.refreshed().find_point(point)
        given = {"kind": kind, "roles": roles, "steps": steps}
        profile = {name: value for name, value in given.items() if value not in (None, (), [])}
        settings = {"profile": profile, "accuracy": None, "load.repeats": None, "load.precision": None}
        if self._directory.planned(found).load.start:
            settings["load.starts"] = None
        return self.rerun(found, set=settings, here=here)

    def rerun(
        self,
        points: str | Sequence[str] = (),
        *more: str,
        set: Mapping[str, Any] | None = None,
        cluster: ClusterSpec | str | Path | None = None,
        hold_on_failure: float | str | None = None,
        here: bool = False,
    ) -> Run:
        """Submit these points again, or all that did not succeed. A setting that changes a point makes a new one.

        Example:
            run.rerun("dep8-c512", set={"deployment.decode.args.mem-fraction-static": 0.8}).wait()
        """
        target = cluster if cluster is None or isinstance(cluster, ClusterSpec) else ClusterSpec.load(cluster)
        launching = Launching.of(hold_on_failure, here)
        request = rerun.RerunRequest([*as_list(points), *more], set or {}, target, launching)
        self.resubmitted = rerun.rerun(self._tracker, request)
        return self

    def results(self, attempts: bool = False, probes: bool = False) -> Results:
        """For each point its newest attempt that succeeded, else its newest; or with `attempts`, all of them.

        A search is there as its answers, and with `probes` as all that it sent. Until it succeeds it has a row too.
        The server starts of `load.starts` are one row, unless `attempts` is given.
        A point that has been mended gives way to its changed copy. Rows are in the order of their series and load.

        Example:
            run.results().plot()
        """
        directory = self.refreshed()
        return Results(reading.rows_of(directory, self._reader.read(self._tracker.seen), attempts, probes))

    def logs(self, pattern: str | None = None, lines: int | None = None) -> dict[str, str]:
        """The logs of a job, point, role or process, by path. `lines` keeps only the end of each.

        Example:
            run.logs("decode-1", lines=50)
        """
        texts: dict[str, list[str]] = {}
        for path, text in self.follow_logs(pattern, lines, wait=False):
            texts.setdefault(path, []).append(text)
        return {path: "".join(own) for path, own in texts.items()}

    def follow_logs(
        self, pattern: str | None = None, lines: int | None = None, *, wait: bool = True
    ) -> Iterator[tuple[str, str]]:
        """Yield (path, new lines) until the run ends. With `wait=False`, stop at the end of what is written now.

        Unlike `logs`, this holds only a few megabytes at a time, however large the logs are.

        Example:
            for path, text in run.follow_logs("prefill"):
                print(text, end="")
        """
        follower = Follower(self._directory, pattern, lines)
        while self.refreshed().open_jobs() and wait:
            yield from follower.news(to_the_end=False)
            time.sleep(2)
        yield from follower.news(to_the_end=True)

    def recipe(self, point: str) -> Benchmark:
        """The one-point benchmark that reproduces a point.

        Example:
            run.recipe("dep8-c512").to_yaml("dep8-c512.yaml")
        """
        return export.recipe(self._directory, point)

    def check(self, path: str | Path) -> list[claims.Verdict]:
        """Test the figures that a claims file states. A claim gets a verdict for each workload that it covers.

        Example:
            run.check("claims.yaml")
        """
        stated, results = claims.read_claims(path), self.results()
        return [verdict for claim, where in stated for verdict in claims.judge(claim, where, results)]

    def to_inferencex(self) -> list[dict[str, Any]]:
        """The succeeded points, with the fields and definitions of InferenceX's results.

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

    Example:
        sb.runs()[0].wait()  # after the kernel has restarted
    """
    found = []
    for entry in sorted(index.with_workdirs(), key=lambda entry: -entry.created):
        with contextlib.suppress(InputError):
            found.append(Run(RunDirectory(Path(entry.path))))
    return found
