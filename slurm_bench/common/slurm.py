"""Questions to Slurm's controller, which may be down. A missing answer is never taken for a no."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from slurm_bench.common import shell

CONTROLLER_PATIENCE_S = 3600
"""How long a job waits for a controller that is down. Nobody else can be given its nodes in that time."""
_DEFAULT_NODE_TIMEOUT_S = 300
_ASKING_S = 20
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


def controller_answers() -> bool:
    return " UP" in shell.run(["scontrol", "ping"], _ASKING_S).out


def is_unreachable(complaint: str) -> bool:
    """Whether a Slurm command failed because the controller or a node did not answer it."""
    return bool(_UNREACHABLE.search(complaint))


def step_never_started(output: Iterable[str]) -> bool:
    """Whether srun gave up before its task ran, because the controller or a node did not answer."""
    refusals = filter(_NO_LAUNCH.search, output)
    return any(is_unreachable(line) or _NODE_NOT_REGISTERED.search(line) for line in refusals)


def node_timeout_s() -> float:
    """SlurmdTimeout: how long Slurm lets a node be silent. Slurm's default stands in where it is unknown or off."""
    found = re.search(r"SlurmdTimeout *= *(\d+)", shell.run(["scontrol", "show", "config"], _ASKING_S).out)
    return (found and int(found[1])) or _DEFAULT_NODE_TIMEOUT_S


def node_state(name: str) -> set[str]:
    """The node's state and flags, such as DOWN and NOT_RESPONDING. Empty if the controller does not answer."""
    found = re.search(r"\bState=(\S+)", shell.run(["scontrol", "--oneliner", "show", "node", name], _ASKING_S).out)
    return set(found[1].replace("*", "+NOT_RESPONDING").split("+")) if found else set()


def job_has_ended(job: str) -> bool:
    """True only if the controller says that the job does not run. A job that was requeued does not."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    done = shell.run(["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T"], _ASKING_S, env=env)
    if done.code:
        return "Invalid job id" in done.err
    ended = {"PENDING", "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY"}
    return done.out.strip() in ended
