"""What only the node can know stands in the plan as `<<kind:name>>`, and is filled in there."""

import re
from collections.abc import Iterable
from pathlib import Path

PATTERN = re.compile(r"<<(host|port|gpus|fabric|node|path|secret):([^<>]*)>>")

PYTHON = "<<path:python>>"
CODE = "<<path:code>>"
"""The run's own copy of `node/`."""
CACHE = "<<path:cache>>"
HOME = "<<path:home>>"
CONTAINER_HOME = "<<path:container_home>>"
"""A folder of the cache that is kept for the image, and that no other process has at the same time."""
CONTAINER_SCRATCH = "<<path:container_scratch>>"
"""A folder in it, to mount where the image is not writable."""
TOKENIZER = "<<path:tokenizer>>"
"""The one that a rehearsal makes."""
OUT = "<<path:out>>"
"""The folder for the process's own files."""
FILES = f"{OUT}/files"
"""The folder of the recipe's own files."""
SCRATCH = "<<path:scratch>>"
"""A folder on the first node's own disk, which is removed as the job ends."""
TOOL = "<<path:tool>>"
"""The process's tool, once it is found."""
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
IMEX = "<<node:imex>>"
GROUPS = "<<node:groups>>"
"""A list: the flag before it is repeated for each item."""
RENDER_NODES = "<<node:render_nodes>>"
"""A list: the devices of the job's AMD GPUs."""
CPUS = "<<node:cpus>>"
GPU_ENV = "<<node:gpu_env>>"
"""In a launcher, it becomes the arguments of `env` that set the process's GPU variables."""

INTERFACE = "<<fabric:interface>>"
DEVICES = "<<fabric:devices>>"
TRAFFIC_CLASS = "<<fabric:traffic_class>>"
SERVICE_LEVEL = "<<fabric:service_level>>"
OF_FABRIC = {INTERFACE, DEVICES, TRAFFIC_CLASS, SERVICE_LEVEL}

API_KEY = "<<secret:api-key>>"
"""It is filled in as the process starts, like any reference to a secret, so no record holds the key."""
ENV_FILE = "<<secret:env-file>>"
"""The process's variables and secrets, as a file in the agent's memory."""

LOOPBACK = "127.0.0.1"


def host(node: int) -> str:
    """The address at which other nodes reach that node."""
    return f"<<host:{node}>>"


def node_name(node: int) -> str:
    return f"<<node:name:{node}>>"


def port_name(process: str, purpose: str) -> str:
    return f"{process}.{purpose}"


def port(process: str, purpose: str) -> str:
    """The first of the free ports that `process` holds for `purpose`."""
    return f"<<port:{port_name(process, purpose)}>>"


def gpu_ids(positions: Iterable[int], view: str) -> str:
    """The job's own GPUs by position. `view` is the field of `NodeGpus` that numbers them."""
    return f"<<gpus:{view}:{','.join(map(str, positions))}>>"


def needs_the_node(text: str) -> bool:
    """True if the text holds a placeholder that only a running job can fill in."""
    return any(found[1] != "secret" for found in PATTERN.finditer(text))


def is_path(text: str) -> bool:
    """Whether it is an absolute path, or will be one."""
    return text.startswith(("/", "<<path:"))


def with_folders(text: str, cache: Path) -> str:
    """Fill in the two folders that are known outside a job too."""
    return text.replace(CACHE, str(cache)).replace(HOME, str(Path.home()))
