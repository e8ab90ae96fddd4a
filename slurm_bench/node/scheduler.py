"""Slurm's commands, as the login node runs them."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path
from typing import Any

from . import files, shell

Env = dict[str, str]
CACHE_VARIABLE = "SLURM_BENCH_CACHE"
"""Tells a job where the workdir's cache is, which only the login node can work out."""
KEY_VARIABLE = "SLURM_BENCH_API_KEY"
"""The run's API key, where its servers ask for one."""
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS", CACHE_VARIABLE, KEY_VARIABLE)
_SITE_DEFAULTS = ("account", "partition", "qos", "reservation")
_FIELDS = ("JobID", "State", "Reason", "exit_code", "NodeList", "WorkDir")


class Refusal(Exception):
    """Slurm or the login node said no. `passing` is for a controller that is only busy."""

    def __init__(self, message: str, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing


def clean(env: Env) -> Env:
    """Without what an enclosing job, or the user's defaults, would slip into our commands and our job."""
    prefixes: tuple[str, ...] = (
        "SLURM_",
        "SLURMD_",
        "SBATCH_",
        "SRUN_",
        "SALLOC_",
        "SQUEUE_",
        "SACCT_",
        "SCANCEL_",
        "SINFO_",
    )
    prefixes += (
        "PMI_",
        "PMIX_",
        "CUDA_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "GPU_DEVICE_ORDINAL",
    )
    return {name: value for name, value in env.items() if name in _KEPT or not name.startswith(prefixes)}


def _run(argv: list[str], env: Env, **options: Any) -> shell.Output:
    done = shell.run(argv, 60, env=env, **options)
    if done.code == 127 and "command not found" in done.err:
        raise Refusal(f"{argv[0]} is not on PATH. If the cluster is elsewhere, add `ssh:` to the cluster file.")
    return done


def sbatch(command: list[str], script: str, env: Env, **options: Any) -> shell.Output:
    """SBATCH_* variables beat #SBATCH lines, so a site's are kept only where the script is silent."""
    names = (f"SBATCH_{option.upper()}" for option in _SITE_DEFAULTS if f"#SBATCH --{option}=" not in script)
    return _run(command, {**clean(env), **{name: env[name] for name in names if name in env}}, **options)


def complaint(done: shell.Output) -> str:
    lines = [
        re.sub(r"^\w+: (error: )?(Batch job submission failed: )?", "", line) for line in done.err.strip().splitlines()
    ]
    return "; ".join(dict.fromkeys(lines[-3:])) or done.complaint


def queue(folders: dict[str, Path], ids: list[str], env: Env) -> dict[str, dict[str, Any]]:
    """The jobs that Slurm still remembers, in one query. A job is ours by its folder: ids come round again."""
    chosen = f"--jobs={','.join(ids)}" if len(ids) == len(folders) <= 1000 else f"--user={os.getuid()}"
    columns = ",".join(f"{field}:|" for field in _FIELDS)
    done = _run(["squeue", "--noheader", "--all", "--states=all", chosen, f"--Format={columns}"], clean(env))
    if done.code and "Invalid job id" not in done.err:
        raise Refusal(f"squeue failed: {complaint(done)}", passing=True)
    names = {os.path.realpath(folder): name for name, folder in folders.items()}
    found = {}
    for row in (line.strip()[:-1].split("|", len(_FIELDS) - 1) for line in done.out.splitlines()):
        if len(row) == len(_FIELDS) and row[-1] in names:
            status = int(row[3]) if row[3].isdigit() else 0
            found[names[row[-1]]] = {"id": row[0], "state": row[1], "reason": row[2], "code": status >> 8,
                                     "signal": status & 127, "nodes": row[4]}  # fmt: skip
    return found


def history(ids: dict[str, str], env: Env) -> dict[str, dict[str, Any]]:
    """What accounting knows of jobs that have left the queue. Nothing, on the many sites that have none."""
    command = ["sacct", "--noheader", "--parsable2", "--allocations", "--format=JobID,State,ExitCode,NodeList"]
    done = shell.run([*command, f"--jobs={','.join(ids)}"], 30, env=clean(env))
    found = {}
    for row in (line.split("|") for line in done.out.splitlines()):
        if len(row) == 4 and row[0] in ids and (code := re.fullmatch(r"(\d+):(\d+)", row[2])):
            found[ids[row[0]]] = {"id": row[0], "state": row[1].partition(" ")[0], "code": int(code[1]),
                                  "signal": int(code[2]), "nodes": row[3], "left_queue": True}  # fmt: skip
    return found


def went_down(node: str, since: float, env: Env) -> bool:
    """Whether the node is down now, or has booted since."""
    about = shell.run(["scontrol", "--oneliner", "show", "node", node], env=clean(env)).out
    booted = re.search(r"BootTime=(\d+-\d+-\d+T\d+:\d+:\d+)", about)
    again = booted and time.mktime(time.strptime(booted[1], "%Y-%m-%dT%H:%M:%S")) > since
    return bool(again or re.search(r"State=\S*(?<!POWERED_)(DOWN|NOT_RESPONDING)", about))


def submit_once(folder: Path, job: dict[str, Any], extra: list[str], env: Env) -> str:
    """The job's id. A mark goes down first, so that an answer which was lost is looked up and not asked for again."""
    if known := files.read_json(folder / "submitted.json"):
        return str(known["id"])
    mark, found = folder / ".submitting", None
    if mark.exists():
        started = next(
            (event["job_id"] for event in files.read_lines(folder / "events.jsonl") if "job_id" in event), None
        )
        found = started or queue({"job": folder}, [], env).get("job", {}).get("id")
    if not found:
        mark.touch(0o644)
        script, (program, *rest) = (folder / "job.sbatch").read_text(encoding="utf-8"), job["command"]
        done = sbatch([program, "--parsable", *extra, *rest], script, env, cwd=folder)
        if done.code and job.get("exclude_instead") is not None:  # Too few nodes are left without the suspect ones.
            done = sbatch(
                [program, "--parsable", f"--exclude={job['exclude_instead']}", *extra, *rest], script, env, cwd=folder
            )
        ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", done.out, re.MULTILINE)
        if done.code or not ids:
            unsure = done.code in (0, 124) or "timed out" in done.err
            raise Refusal(f"sbatch refused the job {folder.name}: {complaint(done)}", passing=unsure)
        found = ids[-1]
    files.write_json(folder / "submitted.json", {"id": found, "submission": job["submission"], "time": time.time()})
    return str(found)


def cancel(ids: list[str], env: Env) -> None:
    done = _run(["scancel", "--quiet", *ids], clean(env))
    if done.code:
        raise Refusal(f"scancel failed: {complaint(done)}")
