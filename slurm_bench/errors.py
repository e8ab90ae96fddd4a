"""This module defines the errors that slurm-bench raises, and the exit code of each."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

from slurm_bench import markup

FieldPath = tuple[str | int, ...]
EXIT_CODES = {
    0: "The command succeeded.",
    1: "A point or a check did not succeed, or no point meets the SLO.",
    2: "The input is wrong. Nothing was submitted.",
    3: "The cluster could not be reached, or refused the request.",
    130: "The command was interrupted with Ctrl-C.",
}
"""What each exit code of `slurm-bench` means."""


class SlurmBenchError(Exception):
    """The base of every error that slurm-bench raises on purpose.

    Example:
        try:
            cluster.submit(bench)
        except sb.SlurmBenchError as error:
            print(error)
    """

    exit_code = 1


class InputError(SlurmBenchError, ValueError):
    """A recipe, cluster file, run directory or argument is wrong. Nothing was submitted.

    Example:
        sb.Workers(tpp=8)  # InputError: tpp is not a field. Did you mean "tp"?
    """

    exit_code = 2


class ClusterError(SlurmBenchError):
    """The cluster could not be reached, or refused the request.

    Example:
        sb.Cluster(partition="gpus").submit(bench)  # ClusterError: sbatch refused the job
    """

    exit_code = 3


class ConnectionLost(ClusterError):
    """The network failed in a way that may be temporary, so a retry makes sense."""


class NoRsync(ClusterError):
    """This machine or the cluster does not have a usable rsync."""


class FieldError(InputError):
    """A field has a wrong value. A caller that knows the source file adds the line number to the message."""

    def __init__(self, path: FieldPath | str, problem: str) -> None:
        self.path: FieldPath = tuple(path.split(".")) if isinstance(path, str) else path
        self.problem = problem
        super().__init__(f"{dotted(self.path)} {problem}".strip())


class UnknownField(FieldError):
    """A recipe or a cluster file has a key that is not a field."""


def dotted(path: FieldPath) -> str:
    return ".".join(map(str, path))


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return the sentence that suggests a correction for a name that is not among `choices`."""
    names = list(choices)
    lowered = {name.lower(): name for name in reversed(names)}
    if close := get_close_matches(str(word).lower(), lowered, n=1, cutoff=0.6):
        return f'Did you mean "{lowered[close[0]]}"?'
    names = [name for name in names if name.lower().startswith(f"{word}_".lower())] or names
    full_stop = "" if len(names) > 30 else "."
    return f"Choose from: {markup.join_first(names, 30)}{full_stop}" if names else ""
