"""Where everything is in a run directory. With `Path()` as the root, the paths are relative to the run."""

from fnmatch import fnmatchcase
from pathlib import Path

MANIFEST = "manifest.json"
RESULT = "result.json"
REQUESTS = "requests.jsonl"
DISTURBED_REQUESTS = "requests-disturbed.jsonl"
SEARCH = "search.json"
FETCHED = (MANIFEST, "jobs", "points", "reruns", "locations", "cancels", "inputs", "stop-[0-9]", "stop-[0-9][0-9]")
"""Patterns for what a fetch brings from the top of the run's folder. The rest there may be the user's."""


class JobPaths:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = folder.name
        self.script = folder / "job.sbatch"
        self.plan = folder / "plan.json"
        self.slurm_log = folder / "slurm.log"
        self.events = folder / "events.jsonl"
        self.progress = folder / "progress.json"
        self.telemetry = folder / "telemetry.jsonl"
        self.submitted = folder / "submitted.json"
        self.end = folder / "end.json"
        self.search_states = folder / "standings.json"
        """What its searches have found, for the other jobs to read."""
        self.checks = folder / "checks.json"
        """What `doctor --deep` or a prefetch found."""
        self.inventory = folder / "inventory.json"
        """The files that engines, clients and profilers wrote for the job. The supervisor lists them as it ends."""
        self.cancel = folder / "cancel"
        self.submitting = folder / ".submitting"
        """It exists once sbatch has been started for the job, and is locked for as long as that sbatch runs."""
        self.alive = folder / ".alive"
        """On the local cluster, the supervisor holds a lock on it."""
        self.done = folder / ".done"
        """The local queue, or a step of the user's allocation, is done with the job."""
        self.inbox = folder / "inbox"
        """Where `serve` finds the points that it is to measure."""
        self.logs = folder / "logs"
        self.diagnostics = folder / "diagnostics"
        self.tokenizer = folder / "tokenizer"

    def log(self, process: str) -> Path:
        return self.logs / f"{process}.log"

    def cancel_of(self, point: str) -> Path:
        return self.folder / "cancelled" / point

    def files_of(self, process: str) -> Path:
        return self.folder / "files" / process

    def accuracy(self, session: int) -> Path:
        return self.folder / "accuracy" / str(session)


class RunPaths:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.jobs = root / "jobs"
        self.inputs = root / "inputs"
        self.cancels = root / "cancels"
        """Holds an empty file for each time that the whole run was cancelled."""
        self.ledger = root / ".slurm-bench-written"
        self.lock = root / ".lock"
        """Held by a command from when it decides what to submit until it has submitted it."""
        self.submit_lock = root / ".submit.lock"
        """Held while a submission is stored in this folder, and on the cluster also while its jobs are queued."""
        self.remote_dir_mark = root / ".home"
        """In the run's folder on the cluster, this file holds the folder's own path. A copy thus knows it is one."""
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
        """Where the cluster keeps a submission. The file appears when the cluster accepts the submission."""
        return self.root / f"locations/{submission:04}.json"

    def records(self) -> list[Path]:
        """The files of the reruns, in order."""
        found = (self.root / "reruns").glob("[0-9][0-9][0-9][0-9]*.json")
        return sorted(path for path in found if path.stem.isdigit())

    def cancel_marks(self) -> set[str]:
        return {path.name for path in self.cancels.glob("[0-9a-f]" * 16)}

    def stop(self, submission: int) -> Path:
        """Under fail-fast, it names the point that ended the sweep."""
        return self.root / f"stop-{submission}"


def is_fetched(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in FETCHED)


def in_run(job: str) -> JobPaths:
    """A job's paths as messages and requests give them."""
    return JobPaths(Path("jobs", job))


def submission_file(number: int) -> str:
    return MANIFEST if number == 1 else f"reruns/{number:04}.json"
