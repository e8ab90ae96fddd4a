"""Build the command lines that reproduce a run."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from slurm_bench import shipped
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.submitting import api_key
from slurm_bench.spec.base import as_override
from slurm_bench.spec.benchmark import Benchmark
from slurm_bench.spec.cluster import ClusterSpec, clusters_folder
from slurm_bench.spec.secrets import redact_secrets


def _as_flags(settings: Mapping[str, Any]) -> list[str]:
    """Return settings as `--set` arguments, with the values in JSON, which is valid YAML.

    Secrets are hidden, because the commands are pasted into pull requests.
    """
    shown = redact_secrets(api_key.without_keys(as_override(settings), set()))
    texts = {path: json.dumps(value, ensure_ascii=False, separators=(", ", ": ")) for path, value in shown.items()}
    return [word for path, text in texts.items() for word in ("--set", f"{path}={text}")]


def submit_arguments(
    bench: Benchmark, cluster: ClusterSpec, only: Sequence[str], settings: Mapping[str, Any]
) -> list[str] | None:
    """Return the arguments of `submit` that choose the points and the cluster, or None if there is no recipe file."""
    if not (file := bench.source.file):
        return None
    recipe = Path(file).stem if Path(file) in shipped.recipes().values() else file
    is_known_by_name = not cluster.source.file or Path(cluster.source.file).parent == clusters_folder()
    cluster_argument = Path(cluster.source.file or cluster.name).stem if is_known_by_name else cluster.source.file
    only_flags = [word for pattern in only for word in ("--only", pattern)]
    return [recipe, "--cluster", cluster_argument, *only_flags, *_as_flags(settings)]


def commands(run: RunDirectory) -> list[str]:
    """Return the command for the run's submission, and one for each rerun that made new points.

    A run without a recipe file gets one command, which reruns all its points.
    """
    if not (arguments := run.manifest.arguments):
        return [shlex.join(["slurm-bench", "rerun", run.name, "*", "--wait"])]
    lines = [["submit", *arguments, *(["--rehearse"] if run.simulated else []), "--wait"]]
    for submission in run.submissions[1:]:
        parents = dict.fromkeys(item.parent for item in submission.record.work if item.parent)
        if parents and (settings := submission.record.settings):
            lines.append(["rerun", run.manifest.benchmark, *parents, *_as_flags(settings), "--wait"])
    return [shlex.join(["slurm-bench", *words]) for words in lines]
