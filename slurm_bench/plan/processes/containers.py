"""This module puts a process in its container, with its mounts, its variables and, for a worker, a JIT cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from slurm_bench.contract.placeholders import CACHE, OUT, SCRATCH, is_path
from slurm_bench.contract.processes import SETUP_SCRIPT, Process, Wrapper
from slurm_bench.errors import InputError
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.stack import jit_cache
from slurm_bench.stack.base import read_template
from slurm_bench.stack.runtimes.base import HF_HOME, Container, RuntimeStack, kills_by_name


def on_host(path: str, mounts: Sequence[str]) -> str | None:
    """Return the host path of a path in the container, or None if none of the mounts contains it."""
    for mount in mounts:
        outside, inside = (side.rstrip("/") for side in mount.split(":")[:2])
        if f"{path}/".startswith(f"{inside}/"):
            return outside + path[len(inside) :]
    return None


def _mounts(
    process: Process, cluster: ClusterSpec, vendor: str, paths: Sequence[str], recipe_mounts: Sequence[str]
) -> list[str]:
    needed = [*paths, SCRATCH, process.env.get("HF_HOME", ""), process.env.get("HF_HUB_CACHE", "")]
    if process.is_worker:
        needed.append(OUT)
    replaced = {mount.split(":")[1] for mount in recipe_mounts}
    mounts = [mount for mount in cluster.mounts if mount.split(":")[1] not in replaced]
    mounts += [*recipe_mounts, f"{CACHE}:{CACHE}"]
    for path in dict.fromkeys(filter(is_path, needed)):
        if on_host(path, mounts) is None:
            mounts.append(f"{path}:{path}")
    if process.is_worker and vendor == "amd":
        mounts.append(jit_cache.AMD_MOUNT)
    return mounts


def in_container(
    process: Process,
    runtime: RuntimeStack,
    cluster: ClusterSpec,
    vendor: str,
    paths: Sequence[str],
    mounts: Sequence[str],
) -> Process:
    """Return the process wrapped in its container.

    Each of `paths` is mounted at the same path inside the container. `mounts` are the recipe's `host:container` pairs.
    """
    assert process.image
    env = {**runtime.default_env(), **process.env}
    env.setdefault("HF_HOME", HF_HOME)
    if process.is_worker and "HOME" in env:
        env[jit_cache.USER_HOME_VARIABLE] = "1"
    for name, value in env.items():
        if cluster.sudo and "\n" in value:
            raise InputError(f"The variable {name} holds a line break, which cannot pass through sudo. Remove it.")
    container = Container(
        name=process.name,
        image=process.image,
        vendor=vendor,
        gpus=tuple(process.gpus),
        variables=(*env, *cluster.secrets),
        mounts=tuple(_mounts(process, cluster, vendor, paths, mounts)),
        extra=cluster.runtime_args,
        # Clients write the results, which stay the user's.
        root=cluster.container_root and (process.is_worker or SETUP_SCRIPT in process.files),
        nodes=tuple(process.nodes) if process.spans else (),
        shares_pids=bool(process.is_worker or process.gpus) and not kills_by_name(process.files.get(SETUP_SCRIPT, "")),
    )
    (*outer, inner), attach = runtime.wrap(container)
    if "TMPDIR" not in env:
        # Set inside the container only: rootless podman would keep its own state under a TMPDIR that it was given.
        temporary = [f"{name}={SCRATCH}" for name in ("TMPDIR", "TMP", "TEMP") if name not in env]
        inner = replace(inner, words=[*inner.words, "env", *temporary])
    contained = replace(process, env=env, wrappers=[*process.wrappers, *outer, inner])
    if process.is_worker:
        contained.attach = attach
        contained.wrappers.append(Wrapper("jit_cache", list(jit_cache.LAUNCHER)))
        contained.files = {**process.files, jit_cache.SCRIPT: read_template(jit_cache.SCRIPT)}
    return contained
