"""This module defines the placeholders for values that are known only on the node, such as addresses and ports.

The planner writes `<<kind:name>>` into the plan, and the job fills in the value.
"""

import re
from collections.abc import Iterable
from pathlib import Path

PATTERN = re.compile(r"<<(host|port|gpus|fabric|node|path|secret):([^<>]*)>>")

PYTHON = "<<path:python>>"
CODE = "<<path:code>>"
"""The run's archive of the code that runs on the nodes."""
CACHE = "<<path:cache>>"
IMAGE_FILES = "<<path:image_files>>"
"""The cache's folder of image files for the nodes' CPU architecture."""
HOME = "<<path:home>>"
CONTAINER_HOME = "<<path:container_home>>"
"""The container's home folder, which holds its JIT cache. Each image has its own, used by one process at a time."""
CONTAINER_SCRATCH = "<<path:container_scratch>>"
"""A folder inside `CONTAINER_HOME`, to mount over a path at which the image is not writable."""
TOKENIZER = "<<path:tokenizer>>"
"""The tokenizer that a rehearsal generates."""
OUT = "<<path:out>>"
"""The folder for the process's files."""
FILES = f"{OUT}/files"
"""The folder for the files that the recipe supplies."""
SCRATCH = "<<path:scratch>>"
"""A private folder on each node's local disk, which is removed when the job ends."""
TOOL = "<<path:tool>>"
"""The path of the process's tool, once the tool has been found."""
PARTIAL = "<<path:partial>>"
"""The temporary path to which an image is fetched before it is renamed."""
MACHINE = "<<node:machine>>"
"""In the command that fetches an image: the CPU architecture to fetch it for, as `uname -m` names it."""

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
"""The user's supplementary groups. The flag before this placeholder is repeated for each group."""
RENDER_NODES = "<<node:render_nodes>>"
"""The devices of the job's AMD GPUs. The flag before this placeholder is repeated for each device."""
NVIDIA_DEVICES = "<<node:nvidia_devices>>"
"""The job's NVIDIA GPUs on the node, as Docker's `--gpus device=` takes them."""
CPUS = "<<node:cpus>>"
GPU_ENV = "<<node:gpu_env>>"
"""In a launcher, this placeholder expands to the arguments of `env` that set the process's GPU variables."""

INTERFACE = "<<fabric:interface>>"
DEVICES = "<<fabric:devices>>"
TRAFFIC_CLASS = "<<fabric:traffic_class>>"
SERVICE_LEVEL = "<<fabric:service_level>>"
FABRIC_PLACEHOLDERS = {INTERFACE, DEVICES, TRAFFIC_CLASS, SERVICE_LEVEL}

API_KEY = "<<secret:api-key>>"
"""The run's API key. Like any secret, it is filled in only as the process starts, so that no record holds it."""
ENV_FILE = "<<secret:env-file>>"
"""The path of a file in the agent's memory that holds the process's variables and secrets."""

LOOPBACK = "127.0.0.1"


def host(node: int) -> str:
    """Return the placeholder for the address at which other nodes reach the node with this index."""
    return f"<<host:{node}>>"


def node_name(node: int) -> str:
    return f"<<node:name:{node}>>"


def port_name(process: str, purpose: str) -> str:
    return f"{process}.{purpose}"


def port(process: str, purpose: str) -> str:
    """Return the placeholder for the first of the ports that are reserved for `process` and `purpose`."""
    return f"<<port:{port_name(process, purpose)}>>"


def gpu_ids(positions: Iterable[int], view: str) -> str:
    """Return the placeholder for the ids of the job's GPUs at these positions. `view` names a field of `NodeGpus`."""
    return f"<<gpus:{view}:{','.join(map(str, positions))}>>"


def needs_the_node(text: str) -> bool:
    """Return whether the text holds a placeholder that only a running job can fill in."""
    return any(match[1] != "secret" for match in PATTERN.finditer(text))


def is_path(text: str) -> bool:
    """Return whether the text is an absolute path, or will be one once its placeholders are filled in."""
    return text.startswith(("/", "<<path:"))


def image_folder(cache: Path, machine: str) -> Path:
    """Return the value of `IMAGE_FILES`. One name or digest stands for another image on each CPU architecture."""
    return cache / "images" if machine == "x86_64" else cache / "images" / machine


def with_machine(text: str, machine: str) -> str:
    """Fill in `MACHINE`, and turn `IMAGE_FILES` into a folder below `CACHE`."""
    return text.replace(MACHINE, machine).replace(IMAGE_FILES, str(image_folder(Path(CACHE), machine)))


def with_folders(text: str, cache: Path) -> str:
    """Fill in `CACHE` and `HOME`, the two folders that are also known outside a job."""
    return text.replace(CACHE, str(cache)).replace(HOME, str(Path.home()))
