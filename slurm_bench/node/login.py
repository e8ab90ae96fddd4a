"""What runs on the login node. Each operation is one round trip, and safe to repeat."""

from __future__ import annotations

import base64
import contextlib
import os
import platform
import pwd
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import files, scheduler, shell, tools
from .scheduler import Env, Refusal


def resolve(text: str, env: Env) -> Path:
    """`~` and `$USER` are the cluster's, and a relative path starts at home."""
    expanded = re.sub(r"\$\{?(\w+)\}?", lambda match: env.get(match[1], match[0]), text)
    return Path.home() / os.path.expanduser(expanded)


def login_environment() -> Env:
    """The variables of a login shell, whichever shell that is. Slurm is often on PATH only there."""
    env = dict(os.environ)
    packed = 'base64.b64encode(b"\\0".join(map(b"=".join, os.environb.items()))).decode()'
    dump = f"{sys.executable} -I -c 'import os, base64; print(); print(\"ENV\", {packed})'\n"
    for program in dict.fromkeys((env.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell, "/bin/bash")):
        # A dash before its name is the one way to ask for a login shell that every shell understands.
        out = shell.run(["-" + os.path.basename(program)], 20, executable=program, input=dump).out
        if found := re.search(r"^ENV (\S+)$", out, re.MULTILINE):
            env = dict(os.fsdecode(pair).partition("=")[::2] for pair in base64.b64decode(found[1]).split(b"\0"))
            if shutil.which("sbatch", path=env.get("PATH")):
                break
    return env


def stage(env: Env, folder: str, contents: dict[str, str], record: str | None = None) -> None:
    """Write the files that are not there yet. `record` is the one that claims this submission's number."""
    home = resolve(folder, env)
    for name, encoded in sorted(contents.items(), key=lambda item: item[0] != record):
        path, data = home / name, base64.b64decode(encoded)
        if not path.exists() or (name.startswith("code/") and path.read_bytes() != data):
            files.make_folder(path.parent)
            files.write_bytes(path, data)
        elif name == record and path.read_bytes() != data:
            raise Refusal("Another copy of this run was rerun at the same moment. Run the command again.")


def _cache(env: Env, workdir: str) -> str:
    return str(resolve(workdir, env) / "cache")


def job_env(env: Env, workdir: str, secrets: Env) -> Env:
    return {**env, **secrets, scheduler.CACHE_VARIABLE: _cache(env, workdir)}


def provide(env: Env, workdir: str, wanted: list[dict[str, Any]], install: bool = True) -> list[dict[str, Any]]:
    """Find or install routers and clients here, where there is a network and no GPU is waiting."""
    found, cache = [], _cache(env, workdir)
    for item in wanted:
        try:
            own = {**env, **item["env"]}
            found.append(tools.find(item["tool"], item["program"], own, cache, install, item["any_version"]))
        except tools.ToolError as error:
            found.append({"problem": str(error)})
    return found


def submit(
    env: Env, folder: str, workdir: str, contents: dict[str, str], record: str, jobs: list[dict[str, Any]],
    secrets: Env, max_parallel: int | None,
) -> dict[str, Any]:  # fmt: skip
    """Stage and submit. Returns the ids so far, and the `problem` that stopped it, if any."""
    home, ids = resolve(folder, env), dict[str, str]()
    env, fresh = job_env(env, workdir, secrets), not home.exists()
    try:
        with files.locked(files.make_folder(home) / ".submit.lock"):
            stage(env, folder, contents, record)
            files.write_bytes(home / ".home", os.fsencode(home.resolve()))
            for job in _doubtful_first(home, jobs, env):
                earlier = list(ids.values())
                after = (
                    [f"--dependency=afterany:{earlier[-max_parallel]}"]
                    if max_parallel and len(earlier) >= max_parallel
                    else []
                )
                try:
                    ids[job["name"]] = scheduler.submit_once(home / "jobs" / job["name"], job, after, env)
                except Refusal as refusal:
                    if "dependency" not in str(refusal):  # Else it has ended, and been forgotten, since an earlier try.
                        raise
                    ids[job["name"]] = scheduler.submit_once(home / "jobs" / job["name"], job, [], env)
    except (Refusal, OSError) as error:
        unsure = getattr(error, "passing", False)
        problem = str(error) if isinstance(error, Refusal) else _cannot_write(home, error)
        queued = unsure or any((home / "jobs" / job["name"] / "submitted.json").exists() for job in jobs)
        with contextlib.suppress(OSError):
            if not queued and fresh:
                shutil.rmtree(home)
            elif not queued and (home / record).read_bytes() == base64.b64decode(contents[record]):
                (home / record).unlink()
                for job in jobs:
                    shutil.rmtree(home / "jobs" / job["name"], ignore_errors=True)
        return {"ids": ids, "problem": problem, "queued": queued}
    return {"ids": ids, "problem": None, "queued": True}


def _cannot_write(folder: Path, error: OSError) -> str:
    return f"Cannot write to the workdir ({folder}): {error.strerror}. Free some space, or set another workdir."


def _doubtful_first(home: Path, jobs: list[dict[str, Any]], env: Env) -> list[dict[str, Any]]:
    """If Slurm is going to refuse one size of job, let it do so before any other is in the queue."""
    shapes = {job["shape"]: job for job in reversed(jobs)}
    for job in shapes.values() if len(shapes) > 1 else ():
        if test(env, [(home / "jobs" / job["name"] / "job.sbatch").read_text(encoding="utf-8")])[0]["code"]:
            return [job, *(other for other in jobs if other is not job)]
    return jobs


def test(env: Env, scripts: list[str]) -> list[dict[str, Any]]:
    outputs = [scheduler.sbatch(["sbatch", "--test-only"], script, env, input=script) for script in scripts]
    return [{"code": done.code, "text": scheduler.complaint(done)} for done in outputs]


def status(env: Env, jobs: dict[str, str]) -> dict[str, dict[str, Any]]:
    """The state of each job, given the run folder that it is in. One query, however many jobs."""
    folders = {name: resolve(home, env) / "jobs" / name for name, home in jobs.items()}
    ids = {
        name: known["id"] for name, folder in folders.items() if (known := files.read_json(folder / "submitted.json"))
    }
    found = scheduler.queue(folders, list(ids.values()), env)
    if gone := {number: name for name, number in ids.items() if name not in found}:
        found |= scheduler.history(gone, env)
    for name, folder in folders.items():
        seen = found.setdefault(name, {"id": ids.get(name), "state": "GONE" if name in ids else "UNSUBMITTED"})
        seen |= glance(folder)
        if seen["state"] == "GONE" and _lost_its_node(folder, env):
            seen["state"] = "NODE_FAIL"
    return found


def _lost_its_node(folder: Path, env: Env) -> bool:
    """Without accounting, only the node can tell why a job that Slurm has forgotten fell silent."""
    events = list(files.read_lines(folder / "events.jsonl"))
    met = [event for event in events if "nodes" in event]
    if not met or any(event.get("event") in ("ended", "terminated") for event in events[events.index(met[-1]) :]):
        return False
    return scheduler.went_down(met[-1]["nodes"][0]["name"], met[-1]["time"], env)


def glance(folder: Path) -> dict[str, Any]:
    try:
        written = (folder / "events.jsonl").stat().st_size
    except OSError:
        written = 0
    return {"progress": files.read_json(folder / "progress.json") if written else None, "written": written}


def cancel(env: Env, jobs: dict[str, str]) -> None:
    folders = {name: resolve(home, env) / "jobs" / name for name, home in jobs.items()}
    for folder in folders.values():
        with contextlib.suppress(OSError):
            (folder / "cancel").touch(0o644)
    # The last first, or each cancelled job would let the one behind it start.
    if ids := sorted((job["id"] for job in scheduler.queue(folders, [], env).values()), key=int, reverse=True):
        scheduler.cancel(ids, env)


def listing(env: Env, folder: str) -> dict[str, Any]:
    def walk(directory: str, prefix: str) -> Iterator[tuple[str, int, int]]:
        with contextlib.suppress(FileNotFoundError), os.scandir(directory) as entries:
            for entry in entries:
                if prefix + entry.name == "cache":  # Images and weights, in a run of format 1.
                    continue
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    yield from walk(entry.path, f"{prefix}{entry.name}/")
                elif entry.is_file(follow_symlinks=False) and not entry.name.startswith("."):
                    with contextlib.suppress(FileNotFoundError):
                        yield prefix + entry.name, entry.stat().st_size, entry.stat().st_mtime_ns

    home = resolve(folder, env)
    return {"path": str(home), "files": list(walk(str(home), ""))}


def survey(env: Env, workdir: str, python: str, programs: list[str], paths: list[str]) -> dict[str, Any]:
    """What `init` and `doctor` want to know."""
    folder, problem, free = resolve(workdir, env), None, None
    try:
        with tempfile.TemporaryFile(dir=files.make_folder(folder)) as file:
            file.write(os.urandom(65536))
            file.flush()
            os.fsync(file.fileno())
        free = shutil.disk_usage(folder).free
    except OSError as error:
        problem = _cannot_write(folder, error)
    env = scheduler.clean(env)

    def ask(*argv: str) -> list[Any]:
        done = shell.run(argv, 10, env=env)
        return [done.code, done.out + done.err if argv[0] == "srun" else done.out, done.complaint]

    return {
        "host": platform.node(),
        "workdir": {"path": str(folder), "problem": problem, "free": free},
        "python": ask(os.path.expanduser(python), "-c", "import platform; print(platform.python_version())"),
        "programs": {program: shutil.which(program, path=env.get("PATH")) for program in programs},
        "paths": {path: resolve(path, env).exists() for path in paths},
        "slurm": ask("sbatch", "--version"),
        "sinfo": ask("sinfo", "--noheader", "--exact", "--format=%P|%D|%c|%m|%G|%l|%f"),
        "pyxis": "--container-image" in ask("srun", "--help")[1],
        "accounts": ask("sacctmgr", "-nP", "show", "associations", f"user={env.get('USER', '')}", "format=account"),
    }


OPERATIONS = {work.__name__: work for work in (stage, provide, submit, test, status, cancel, listing, survey)}
