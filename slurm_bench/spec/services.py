"""Side processes that the workers need, such as a KV store."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import AfterValidator

from slurm_bench.spec.base import Spec
from slurm_bench.spec.engines import Command, Mounts, Setup
from slurm_bench.spec.values import EMPTY, Env, Frozen, Line, Lines

ON_THE_NODE = "none"
"""As a service's image."""
_TAKEN = ("worker", "prefill", "decode", "router", "client", "accuracy")


def _name(name: str) -> str:
    if name in _TAKEN:
        raise ValueError("is the name of a role. Choose another.")
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name):
        raise ValueError("is not a name for a service: use up to 40 small letters, digits, - and _.")
    return name


def _page(page: str) -> str:
    if not re.fullmatch(r"(/|http://)[!-~]*", page):
        raise ValueError(f'must be a path such as /health, or http://{{host}}:{{http_port}}/health, not "{page}".')
    return page


def _pattern(pattern: str) -> str:
    try:
        re.compile(pattern.encode())
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}.") from None
    return pattern


Page = Annotated[Line, AfterValidator(_page)]


class Service(Spec):
    """A process that is started before the workers, and is watched, logged and ended with them.

    `{host}`, `{port}` and any `{NAME_port}` in it are filled in. Others name them as `{store.host}` and `{store.port}`.

    Example:
        sb.Service(command="mooncake_master --port {port} --metrics_port {metrics_port}")
    """

    command: Command
    image: Line | None = None
    """By default the engine's. With `none` it runs on the node itself."""
    env: Env = EMPTY
    mounts: Mounts = ()
    setup: Setup = ()
    needs: Lines = ()
    """Services that must be ready first, beside those that it names."""
    per_node: bool = False
    """One runs on every node, and a worker gets that of its own. Otherwise one runs, on the first node."""
    sees_gpus: bool = False
    """It is shown the GPUs of its node's workers."""
    health: Page | None = None
    """A page that answers 200 once it is ready. Without this or `ready_line`, it is ready once `{port}` listens."""
    ready_line: Annotated[Line, AfterValidator(_pattern)] | None = None
    """A pattern that its log matches once it is ready."""
    flush: Page | None = None
    """A page that empties its cache. It gets a POST before each point."""


Services = Annotated[Mapping[Annotated[str, AfterValidator(_name)], Service], Frozen]
