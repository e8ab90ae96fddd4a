"""This module defines the layout of a run directory. With `Path()` as the root, the paths are relative to the run."""

from fnmatch import fnmatchcase
from pathlib import Path

MANIFEST = "manifest.json"
RESULT = "result.json"
REQUESTS = "requests.jsonl"
DISTURBED_REQUESTS = "requests-disturbed.jsonl"
SEARCH = "search.json"
FETCHED = (MANIFEST, "jobs", "points", "reruns", "locations", "cancels", "inputs", "stop-[0-9]", "stop-[0-9][0-9]")
"""Patterns of the top-level names that a fetch copies from the run's folder. Anything else there may be the user's."""


class _InFolder:
    """A path in a job's folder. It is joined only when it is read, because most commands need few of a job's paths."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, job: "JobPaths", owner: type) -> Path:
        return job.folder / self.name


class JobPaths:
    script = _InFolder("job.sbatch")
    plan = _InFolder("plan.json")
    slurm_log = _InFolder("slurm.log")
    events = _InFolder("events.jsonl")
    progress = _InFolder("progress.json")
    telemetry = _InFolder("telemetry.jsonl")
    submitted = _InFolder("submitted.json")
    end = _InFolder("end.json")
    search_states = _InFolder("standings.json")
    """What the job's searches have found so far, for the run's other jobs to read."""
    checks = _InFolder("checks.json")
    """The findings of `doctor --deep` or of a prefetch."""
    inventory = _InFolder("inventory.json")
    """The files that engines, clients and profilers wrote for the job. The supervisor lists them as it ends."""
    cancel = _InFolder("cancel")
    """This file exists once the job has been cancelled."""
    submitting = _InFolder(".submitting")
    """This file exists once sbatch has been started for the job, and is locked while that sbatch runs.

    It holds the value that SLURM_CLUSTERS had for that sbatch, as JSON.
    """
    alive = _InFolder(".alive")
    """On the local cluster, the supervisor holds a lock on this file while it runs."""
    done = _InFolder(".done")
    """This file exists once the local queue, or a step of the user's allocation, has finished with the job."""
    inbox = _InFolder("inbox")
    """The folder in which a `serve` job receives the points that it is to measure."""
    logs = _InFolder("logs")
    diagnostics = _InFolder("diagnostics")
    tokenizer = _InFolder("tokenizer")

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = folder.name

    def log(self, process: str) -> Path:
        return self.logs / f"{process}.log"

    def point_cancel_mark(self, point: str) -> Path:
        """Return the path of the file that marks one point of the job as cancelled."""
        return self.folder / "cancelled" / point

    def process_folder(self, process: str) -> Path:
        """Return the folder for one process's files."""
        return self.folder / "files" / process

    def accuracy(self, session: int) -> Path:
        return self.folder / "accuracy" / str(session)


JOB_FILE_NAMES = [path.name for path in vars(JobPaths).values() if isinstance(path, _InFolder)]


class RunPaths:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.jobs = root / "jobs"
        self.inputs = root / "inputs"
        self.cancels = root / "cancels"
        """The folder of cancel marks: one empty file for each time that the whole run was cancelled."""
        self.ledger = root / ".slurm-bench-written"
        self.lock = root / ".lock"
        """A command holds this lock from when it decides what to submit until it has submitted it."""
        self.submit_lock = root / ".submit.lock"
        """This lock is held while a submission is stored, and on the cluster also while its jobs are being queued."""
        self.remote_dir_mark = root / ".home"
        """This file holds the path of the run's folder on the cluster, so that a copy can be told from the original."""
        self._jobs: dict[str, JobPaths] = {}

    def job(self, name: str) -> JobPaths:
        if name not in self._jobs:
            self._jobs[name] = JobPaths(self.jobs / name)
        return self._jobs[name]

    def attempt(self, point: str, number: int) -> Path:
        return self.root / f"points/{point}/attempt-{number}"

    def result(self, point: str, number: int) -> Path:
        return self.root / f"points/{point}/attempt-{number}/{RESULT}"

    def search(self, point: str, number: int) -> Path:
        return self.attempt(point, number) / SEARCH

    def data_set(self, digest: str) -> Path:
        return self.inputs / f"{digest}.jsonl"

    def location(self, submission: int) -> Path:
        """Return the file that records where the cluster keeps a submission. It appears once the cluster accepts it."""
        return self.root / f"locations/{submission:04}.json"

    def records(self) -> list[Path]:
        """Return the record files of the reruns, in order."""
        candidates = (self.root / "reruns").glob("[0-9][0-9][0-9][0-9]*.json")
        return sorted(path for path in candidates if path.stem.isdigit())

    def cancel_marks(self) -> set[str]:
        return {path.name for path in self.cancels.glob("[0-9a-f]" * 16)}

    def stop(self, submission: int) -> Path:
        """Return the file that, under `--fail-fast`, names the point that ended the sweep."""
        return self.root / f"stop-{submission}"


def is_fetched(name: str) -> bool:
    """Return whether a fetch copies this top-level name from the run's folder."""
    return any(fnmatchcase(name, pattern) for pattern in FETCHED)


def relative_job_paths(job: str) -> JobPaths:
    """Return a job's paths relative to the run directory, as messages and requests spell them."""
    return JobPaths(Path("jobs", job))


def submission_file(number: int) -> str:
    """Return the path of a submission's record, relative to the run directory."""
    return MANIFEST if number == 1 else f"reruns/{number:04}.json"
