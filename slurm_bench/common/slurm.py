"""This module queries Slurm's controller, which may be down. A missing response is never treated as a no."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from slurm_bench.common import shell

CONTROLLER_TIMEOUT_S = 3600
"""How long a job waits for a controller that is down. Nobody else can be given the job's nodes in that time."""
_DEFAULT_NODE_TIMEOUT_S = 300
_TIMEOUT_S = 20
"""The timeout of one scontrol or squeue command."""
_UNREACHABLE = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted|in standby mode"
    r"|Communication (connection|send|receive|shutdown) failure|Transport endpoint is not connected"
    r"|Connection (refused|timed out|reset by peer)|No route to host|Network is unreachable|temporarily unavailable"
)
_NODE_NOT_REGISTERED = re.compile(
    r"(Memory required by task is|Requested node configuration is|Required node) not available"
)
"""How a controller that has just restarted refuses a step, until the step's node has registered with it again."""
_NO_LAUNCH = re.compile(r"srun: error: (Unable to (confirm allocation|create step)|Task launch for \S+ failed)")


def controller_is_up() -> bool:
    return " UP" in shell.run(["scontrol", "ping"], _TIMEOUT_S).out


def is_unreachable(complaint: str) -> bool:
    """Return whether a Slurm command's error message says that the controller or a node did not respond."""
    return bool(_UNREACHABLE.search(complaint))


def step_never_started(output: Iterable[str]) -> bool:
    """Return whether srun gave up before its task ran, because the controller or a node did not respond."""
    launch_errors = filter(_NO_LAUNCH.search, output)
    return any(is_unreachable(line) or _NODE_NOT_REGISTERED.search(line) for line in launch_errors)


def node_timeout_s() -> float:
    """Return SlurmdTimeout, the time that Slurm lets a node be silent, or Slurm's default if it is unknown or off."""
    match = re.search(r"SlurmdTimeout *= *(\d+)", shell.run(["scontrol", "show", "config"], _TIMEOUT_S).out)
    return (match and int(match[1])) or _DEFAULT_NODE_TIMEOUT_S


def node_state(name: str) -> set[str]:
    """Return a node's state and flags, such as DOWN and NOT_RESPONDING, or nothing if the controller is down."""
    match = re.search(r"\bState=(\S+)", shell.run(["scontrol", "--oneliner", "show", "node", name], _TIMEOUT_S).out)
    return set(match[1].replace("*", "+NOT_RESPONDING").split("+")) if match else set()


def job_has_ended(job: str) -> bool:
    """Return True only if the controller confirms that the job is not running. A requeued job counts as ended."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    squeue = shell.run(["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T"], _TIMEOUT_S, env=env)
    if squeue.code:
        return "Invalid job id" in squeue.err
    ended = {"PENDING", "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY"}
    return squeue.out.strip() in ended


def list_steps(job: str, env: Mapping[str, str] | None = None) -> dict[str, str] | None:
    """Return the name of each of a job's steps by its id, or None if Slurm's controller does not respond.

    `squeue --steps` cannot be used, because it omits the steps of a job that has a step manager.
    """
    done = shell.run(["scontrol", "--all", "--oneliner", "show", "step", job], 60, env=env)
    has_none = done.code == 127 or re.search(r"Invalid job id|Job step \S+ not found", done.out + done.err)
    if done.code and not has_none:
        return None
    return dict(re.findall(r"^StepId=(\S+) .*? Name=(\S+)", done.out, re.MULTILINE))


def cluster_name(env: Mapping[str, str]) -> str | None:
    """Return the name that Slurm has for the cluster."""
    config = shell.run(["scontrol", "show", "config"], env=env).out
    match = re.search(r"^ClusterName\s*= *(\S+)", config, re.MULTILINE)
    return match[1] if match else None
