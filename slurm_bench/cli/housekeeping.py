"""Handle `list` and `rm`."""

import contextlib
import sys
import time
from argparse import Namespace
from typing import Any

import slurm_bench as sb
from slurm_bench import markup, shipped
from slurm_bench.cli import output
from slurm_bench.run.tracking import access
from slurm_bench.spec.cluster import saved_clusters


def _described(what: str) -> list[dict[str, Any]]:
    """Return the name and the description of each shipped recipe, or of each of the user's clusters."""
    if what == "recipes":
        recipes = shipped.recipes().items()
        return [{"name": name, "description": sb.Benchmark.from_yaml(path).description} for name, path in recipes]
    local = {"name": "local", "description": "this machine, without Slurm"}
    return [local, *({"name": name, "description": str(path)} for name, path in saved_clusters().items())]


def _last_known_status(run: sb.Run) -> sb.Status:
    """Return a run's status. Only this machine's Slurm is asked, so a listing never waits for SSH or a password."""
    status = run.status(refresh=False)
    if not status.done and access.is_on_this_login_node(run.directory):
        with contextlib.suppress(sb.ClusterError):
            return run.status()
    return status


def _run_summary(run: sb.Run) -> dict[str, Any]:
    status, directory = _last_known_status(run), run.directory
    return {
        "name": status.name,
        "run": status.run,
        "state": status.state if status.done else "submitted",
        "simulated": status.simulated,
        "points": len(status.points),
        "created": directory.manifest.created,
        "model": ", ".join(dict.fromkeys(deployment["model"] for deployment in directory.deployments.values())),
        "cluster": ", ".join(dict.fromkeys(submission.cluster.name for submission in directory.submissions)),
    }


def _cells(row: dict[str, Any]) -> list[object]:
    date = time.strftime("%Y-%m-%d %H:%M", time.localtime(row["created"]))
    cluster = row["cluster"] + (", simulated" if row["simulated"] else "")
    return [row["name"], date, row["model"].rpartition("/")[2], cluster, row["state"], row["points"]]


def _print_runs(rows: list[list[object]]) -> None:
    """Print the table of runs. A narrow screen does without the date, which most names hold, and then the model."""
    header = ["run", "submitted", "model", "cluster", "last known\nstate", "points"]
    while header[1] != "cluster" and not output.fits(header, rows):
        header, rows = [header[0], *header[2:]], [[row[0], *row[2:]] for row in rows]
    output.table(header, rows, left=len(header) - 1)


def list_(options: Namespace) -> None:
    rows = list(map(_run_summary, sb.runs())) if options.what == "runs" else _described(options.what)
    if options.json:
        output.as_json(rows)
    elif options.what != "runs":
        output.say("\n".join(f"{row['name']}\n  {row['description']}" for row in rows))
    elif rows:
        _print_runs(list(map(_cells, rows)))
    else:
        output.say("No runs yet. `slurm-bench list recipes` shows what there is to submit.")


def _confirm_removal(run: sb.Run, on_cluster: bool) -> bool:
    """Ask the user to confirm the removal. Raise `InputError` if there is no terminal to ask at."""
    if not sys.stdin.isatty():
        raise sb.InputError(f"{run.path} is not removed, as there is no terminal to ask at. Add --yes.")
    also = ", and its copy on the cluster with any traces that were not fetched" if on_cluster else ""
    output.say(f"{run.status(refresh=False)!r}\nDelete the run's files in {run.path}{also}? [y/N]", stderr=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _describe_removal(run: sb.Run, folder: str) -> str:
    if kept := run.kept.get(folder):
        listed = markup.join_first(kept, 8)
        return f"Removed the run's files from {folder}. These are not the run's, and are kept: {listed}."
    if folder == str(run.path) and run.path.exists():
        return f"Removed the run's files from {folder}. The folder itself was there before the run, and is kept."
    return f"Removed {folder}"


def rm(options: Namespace) -> int:
    run = sb.Run.open(options.run)
    confirm = None if options.yes else lambda: _confirm_removal(run, options.on_cluster)
    removed = run.remove(on_cluster=options.on_cluster, confirm=confirm)
    if options.json:
        output.as_json({"removed": removed, **({"kept": run.kept} if run.kept else {})})
    lines = [_describe_removal(run, folder) for folder in removed]
    output.say("\n".join(lines) or "Nothing is removed.", stderr=options.json)
    return 0 if removed else 1
