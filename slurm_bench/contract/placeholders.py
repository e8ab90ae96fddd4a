"""What only the node can know stands in the plan as `<<kind:name>>`, and is filled in there."""

import re
from collections.abc import Iterable

PATTERN = re.compile(r"<<(host|port|gpus|fabric|node|path|secret):([^<>]*)>>")

PYTHON = "<<path:python>>"
CODE = "<<path:code>>"
"""The run's own copy of `node/`."""
CACHE = "<<path:cache>>"
HOME = "<<path:home>>"
CONTAINER_HOME = "<<path:container_home>>"
TOKENIZER = "<<path:tokenizer>>"
"""The one that a rehearsal makes."""
OUT = "<<path:out>>"
"""The folder for a client's own files."""
PARTIAL = "<<path:partial>>"
"""Where an image is fetched to, before it is renamed."""

SEED = "<<node:seed>>"
"""The load's seed, plus the number of the repeat."""
JOB_ID = "<<node:job>>"
NODE_NAME = "<<node:name>>"
USER = "<<node:user>>"
UID = "<<node:uid>>"
GID = "<<node:gid>>"
KFD_GROUP = "<<node:kfd_group>>"
INFINIBAND = "<<node:infiniband>>"
GPU_ENV = "<<node:gpu_env>>"
"""The last word of a launcher. It becomes the arguments of `env` that set the process's GPU variables."""

INTERFACE = "<<fabric:interface>>"
DEVICES = "<<fabric:devices>>"
TRAFFIC_CLASS = "<<fabric:traffic_class>>"
SERVICE_LEVEL = "<<fabric:service_level>>"
OF_FABRIC = {INTERFACE, DEVICES, TRAFFIC_CLASS, SERVICE_LEVEL}

API_KEY = "<<secret:api-key>>"
"""The agent fills it in as it starts the process, so no record holds the key."""


def host(node: int) -> str:
    return f"<<host:{node}>>"


def port_name(process: str, purpose: str) -> str:
    return f"{process}.{purpose}"


def port(process: str, purpose: str) -> str:
    """The first of the free ports that `process` holds for `purpose`."""
    return f"<<port:{port_name(process, purpose)}>>"


def gpu_ids(positions: Iterable[int], view: str) -> str:
    """The job's own GPUs by position. `physical` numbers them as a daemon outside the job's cgroup does."""
    return f"<<gpus:{view}:{','.join(map(str, positions))}>>"


def is_path(text: str) -> bool:
    """Whether it is an absolute path, or will be one."""
    return text.startswith(("/", "<<path:"))
