"""Define services: side processes that the workers need, such as a KV store."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator

from slurm_bench.spec import signatures
from slurm_bench.spec.base import Spec
from slurm_bench.spec.engines import Command, Mounts, Setup
from slurm_bench.spec.values import EMPTY, Env, Frozen, Line, Location, Names

NO_CONTAINER = "none"
"""The `image` of a service that runs directly on the node, outside any container."""
_ROLE_NAMES = ("worker", "prefill", "decode", "router", "client", "accuracy")


def _check_name(name: str) -> str:
    if name in _ROLE_NAMES:
        raise ValueError("is the name of a role. Choose another.")
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name):
        raise ValueError("is not a name for a service: use up to 40 small letters, digits, - and _.")
    return name


def _check_url(url: str) -> str:
    if not re.fullmatch(r"(/|http://)[!-~]*", url):
        raise ValueError(f'must be a path such as /health, or http://{{host}}:{{http_port}}/health, not "{url}".')
    return url


def _check_regex(pattern: str) -> str:
    try:
        re.compile(pattern.encode())
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}.") from None
    return pattern


_Url = Annotated[Line, AfterValidator(_check_url)]


class Service(signatures.Service, Spec, init=False):
    """A side process that starts before the workers, and is monitored, logged and stopped with them.

    In its settings, `{host}`, `{port}` and any `{NAME_port}` are filled in. Other processes refer to a service named
    `store` as `{store.host}` and `{store.port}`.

    Example:
        sb.Service(command="mooncake_master --port {port} --metrics_port {metrics_port}")
    """

    command: Command
    """The command that starts the service, as one string or as a list of arguments. No shell runs it."""
    image: Location | None = None
    """The container image. The default is the engine's image. With `none`, the service runs directly on the node, and
    its program comes from PATH or from the cluster's `programs`.
    """
    env: Env = EMPTY
    """Environment variables for the service."""
    mounts: Mounts = ()
    """Folders or files to mount, each as /path/on/the/nodes:/path/in/the/container."""
    setup: Setup = ()
    """Shell lines that run before the service's command."""
    needs: Names = ()
    """The names of services that must be ready before this one starts. A service whose host or port this one refers to
    is waited for without being listed. Services that need each other in a circle are refused.
    """
    per_node: bool = False
    """Run one copy on every node that has workers, and give each worker the copy on its own node. Otherwise one copy
    runs, on the job's first node.
    """
    sees_gpus: bool = False
    """Make the GPUs of the workers on the same node visible to the service."""
    health: _Url | None = None
    """A URL, or a path at `{port}`, that returns 200 once the service is ready.

    Without `health` or `ready_line`, the service is ready once `{port}` accepts connections.
    """
    ready_line: Annotated[Line, AfterValidator(_check_regex)] | None = None
    """A regular expression that matches the service's log once the service is ready."""
    flush: _Url | None = None
    """A URL, or a path at `{port}`, that empties the service's cache. It gets a POST before each point. By default the
    service is not flushed.
    """


Services = Annotated[Mapping[Annotated[str, AfterValidator(_check_name)], Service], Frozen]
