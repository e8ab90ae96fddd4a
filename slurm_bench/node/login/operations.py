"""Map each request of `contract/login/` to its handler on the login node, and define the simple handlers."""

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
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from slurm_bench.common import files, shell
from slurm_bench.common.workdir import cannot_write, resolve, why_unusable
from slurm_bench.contract import login
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.login.cache import ListCache
from slurm_bench.contract.memory.facts import ReadMemoryFacts
from slurm_bench.contract.paths import MANIFEST, is_fetched
from slurm_bench.contract.processes import Checkout
from slurm_bench.node.identity import checkouts
from slurm_bench.node.login import cache, identifying, jobs, memory, prefetch, storing
from slurm_bench.node.schedulers import allocation, slurm_commands


def login_environment() -> Variables:
    """Return the variables of the user's login shell, because Slurm is often on PATH only there.

    If sbatch is not on that shell's PATH, bash's login environment is read instead.
    """
    env = dict(os.environ)
    encoded_env = 'base64.b64encode(b"\\0".join(map(b"=".join, os.environb.items()))).decode()'
    dump = f"{sys.executable} -I -c 'import os, base64; print(); print(\"ENV\", {encoded_env})'\n"
    for program in dict.fromkeys((env.get("SHELL") or pwd.getpwuid(os.getuid()).pw_shell, "/bin/bash")):
        # A dash before argv[0] is the only way to request a login shell that all shells support.
        out = shell.run(["-" + os.path.basename(program)], 20, executable=program, input=dump).out
        if match := re.search(r"^ENV (\S+)$", out, re.MULTILINE):
            env = dict(os.fsdecode(pair).partition("=")[::2] for pair in base64.b64decode(match[1]).split(b"\0"))
            if shutil.which("sbatch", path=env.get("PATH")):
                break
    return env


def step_command(request: login.StepCommand, env: Variables) -> list[str]:
    """Return the `srun` prefix that runs a command on a node of a running job, from any shell on the login node."""
    srun, *options = shell.step("slurm-bench-shell")
    options += [f"--jobid={request.job_id}", f"--nodelist={request.node}", "--quiet"]
    if request.terminal:
        options.append("--pty")
    dropped = [word for name in env.keys() - slurm_commands.clean_env(env).keys() for word in ("-u", name)]
    needed = [f"{name}={env[name]}" for name in slurm_commands.CONTROLLER_VARIABLES if name in env]
    return ["env", *dropped, *needed, shutil.which(srun, path=env.get("PATH")) or srun, *options]


def read_checkouts(request: login.ReadCheckouts, env: Variables) -> dict[str, Checkout | None]:
    return {path: checkouts.read(os.path.expanduser(path), env) for path in request.paths}


def _walk(directory: str, prefix: str, is_run: bool = False) -> Iterator[login.ListedFile]:
    """Yield the regular files below `directory` that are not hidden, with `prefix` before each name.

    With `is_run`, `directory` is the top of a run's folder, and entries that a fetch does not bring are skipped.
    """
    with contextlib.suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in entries:
            name = prefix + entry.name
            if entry.name.startswith(".") or (is_run and not is_fetched(name)):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path, f"{name}/")
            elif entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    yield login.ListedFile(name, entry.stat().st_size, entry.stat().st_mtime_ns)


def list_files(request: login.ListFiles, env: Variables) -> login.Listing:
    folder = str(resolve(request.folder, env))
    return login.Listing(folder, list(_walk(folder, "", os.path.exists(os.path.join(folder, MANIFEST)))))


def read_part(request: login.ReadPart, env: Variables) -> str:
    with resolve(request.path, env).open("rb") as file:
        file.seek(request.start)
        return base64.b64encode(zlib.compress(file.read(request.size), 1)).decode()


def checksums(request: login.Checksums, env: Variables) -> dict[str, str]:
    folder = resolve(request.folder, env)
    return {name: files.sha256(folder / name) for name in request.names if (folder / name).is_file()}


def _check_workdir(folder: Path) -> login.Workdir:
    """Write a test file to the workdir, and return its free space or the reason why it cannot be used."""
    if problem := why_unusable(folder):
        return login.Workdir(str(folder), problem)
    try:
        with tempfile.TemporaryFile(dir=files.make_folder(folder)) as file:
            file.write(os.urandom(65536))
            file.flush()
            os.fsync(file.fileno())
        return login.Workdir(str(folder), free_bytes=shutil.disk_usage(folder).free)
    except OSError as error:
        return login.Workdir(str(folder), cannot_write(folder, error))


def survey(request: login.SurveyLoginNode, env: Variables) -> login.LoginNode:
    """Return what `init` and `doctor` need to know about the login node, Slurm and the workdir."""
    workdir = _check_workdir(resolve(request.workdir, env))
    env = slurm_commands.clean_env(env)

    def run(*argv: str) -> login.CommandOutput:
        done = shell.run(argv, 10, env=env)
        return (
            login.CommandOutput(False, done.error_summary) if done.code else login.CommandOutput(True, done.out.strip())
        )

    srun = shell.run(["srun", "--help"], 10, env=env)
    return login.LoginNode(
        host=platform.node(),
        workdir=workdir,
        python=run(os.path.expanduser(request.python), "-c", "import platform; print(platform.python_version())"),
        slurm=run("sbatch", "--version"),
        sinfo=run("sinfo", "--noheader", "--exact", "--format=%P|%D|%c|%m|%G|%l|%f"),
        accounts=run("sacctmgr", "-nP", "show", "associations", f"user={env.get('USER', '')}", "format=account"),
        pyxis="--container-image" in srun.out + srun.err,
        programs={program: shutil.which(program, path=env.get("PATH")) for program in request.programs},
        paths={path: resolve(path, env).exists() for path in request.paths},
        sudo=run("sudo", "-n", request.with_sudo, "--version") if request.with_sudo else None,
        node_kinds=_node_kinds(shell.run(["scontrol", "--oneliner", "show", "nodes"], 10, env=env).out),
    )


def _node_kinds(descriptions: str) -> list[login.NodeKind]:
    """Return the distinct kinds of node in the output of `scontrol --oneliner show nodes`."""
    kinds: dict[login.NodeKind, None] = {}
    for line in descriptions.splitlines():
        fields = dict(re.findall(r"\b(Partitions|Arch|CPUTot|CPUEfctv|RealMemory|MemSpecLimit)=(\S+)", line))
        with contextlib.suppress(KeyError, ValueError):
            cpus, memory_mb = int(fields["CPUTot"]), int(fields["RealMemory"])
            usable = int(fields.get("CPUEfctv", cpus)), memory_mb - int(fields.get("MemSpecLimit", 0))
            for partition in fields["Partitions"].split(","):
                kinds[login.NodeKind(partition, fields.get("Arch"), cpus, memory_mb, *usable)] = None
    return list(kinds)


OPERATIONS: dict[type, Callable[[Any, Variables], Any]] = {
    login.StoreFiles: storing.store,
    login.Upload: storing.upload,
    login.ProvideTools: prefetch.provide_tools,
    login.FindMissingNeeds: prefetch.find_missing,
    login.FetchHere: prefetch.fetch_here,
    ListCache: cache.list_cache,
    login.Submit: jobs.submit,
    login.TryScripts: jobs.try_scripts,
    login.Query: jobs.query,
    login.Cancel: jobs.cancel,
    login.ListRecords: storing.list_records,
    login.FindRun: storing.find_run,
    login.Remove: storing.remove,
    login.ReadCheckouts: read_checkouts,
    login.ResolveRevisions: identifying.resolve_revisions,
    login.ReadIdentities: identifying.read_identities,
    login.FindOwnImages: prefetch.find_own_images,
    ReadMemoryFacts: memory.read_facts,
    login.ReadPart: read_part,
    login.StepCommand: step_command,
    login.DescribeAllocation: allocation.describe,
    login.ListFiles: list_files,
    login.Checksums: checksums,
    login.SurveyLoginNode: survey,
}
"""The handler of each request type. It is called with the request and the login shell's variables."""
