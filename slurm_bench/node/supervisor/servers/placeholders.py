"""Fill in a plan's placeholders: addresses, ports, GPUs, fabric and paths."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace

from slurm_bench.common.faults import Fault
from slurm_bench.contract.agents import Node
from slurm_bench.contract.environment import GPU_VARIABLES
from slurm_bench.contract.placeholders import GPU_ENV, PATTERN
from slurm_bench.contract.processes import AttachCommands, Process, Teardown, Wrapper


@dataclass
class Placeholders:
    nodes: list[Node] = field(default_factory=list)
    ports: dict[str, int] = field(default_factory=dict)
    values: dict[str, object] = field(default_factory=dict)
    """By placeholder, for those that are the same on every node."""

    def with_values(self, values: Mapping[str, object]) -> Placeholders:
        return replace(self, values={**self.values, **values})

    def gpu_ids(self, node: int, view: str, positions: list[int]) -> list[str]:
        allocated: list[str] = getattr(self.nodes[node].gpus, view)
        if not allocated:
            return [str(position) for position in positions]
        if max(positions) >= len(allocated):
            name = self.nodes[node].name
            headline = f"The job needs {max(positions) + 1} GPUs on {name} and has {len(allocated)}."
            hint = "Check gpus_per_node, gpu_request and options in the cluster file."
            raise Fault("bad_argument", headline, node=name, hint=hint)
        return [allocated[position] for position in positions]

    def _value(self, found: re.Match[str], node: int) -> object:
        kind, name = found.groups()
        if found[0] in self.values:
            return self.values[found[0]]
        if kind == "host":
            return self.nodes[int(name)].address
        if kind == "port":
            return self.ports[name]
        if kind == "gpus":
            view, _, positions = name.partition(":")
            return ",".join(self.gpu_ids(node, view, [int(position) for position in positions.split(",")]))
        if kind == "fabric":
            return getattr(self.nodes[node].fabric, name)
        if kind == "node":
            name, _, other = name.partition(":")
            return getattr(self.nodes[int(other or node)], name)
        return found[0]  # The agent fills it in.

    def text(self, template: str, node: int = 0) -> str:
        def spelled(found: re.Match[str]) -> str:
            value = self._value(found, node)
            return "" if value is None else str(value)

        return PATTERN.sub(spelled, template)

    def words(self, templates: list[str], node: int = 0) -> list[str]:
        """The flag before a placeholder stands once for each of its values, and not at all if the node has none."""
        words: list[str] = []
        for template in templates:
            whole = PATTERN.fullmatch(template)
            value = self._value(whole, node) if whole else None
            if whole and (isinstance(value, list) or value in (None, "")):
                flag = words.pop()
                words += [word for item in (value if isinstance(value, list) else ()) for word in (flag, str(item))]
            else:
                words.append(self.text(template, node))
        return words

    def process(self, planned: Process) -> Process:
        node = planned.node
        filled = {name: self.text(value, node) for name, value in planned.env.items()}
        env = {name: value for name, value in filled.items() if value or not planned.env[name]}
        gpu_env = [f"--unset={name}" for name in GPU_VARIABLES if name in planned.unset]
        gpu_env += [f"{name}={env[name]}" for name in GPU_VARIABLES if name in env]

        def launcher(words: list[str]) -> list[str]:
            return self.words([part for word in words for part in (gpu_env if word == GPU_ENV else [word])], node)

        def wrapper(one: Wrapper) -> Wrapper:
            teardown = one.teardown and Teardown(*(self.words(words, node) for words in astuple(one.teardown)))
            return replace(one, words=launcher(one.words), teardown=teardown)

        way_in = planned.attach
        return replace(
            planned,
            wrappers=list(map(wrapper, planned.wrappers)),
            attach=way_in
            and AttachCommands(
                launcher(way_in.join_running),
                launcher(way_in.start_new),
                way_in.terminal_flag,
                launcher(way_in.remove_stale),
            ),
            argv=self.words(planned.argv, node),
            env=env,
            files={name: self.text(text, node) for name, text in planned.files.items()},
        )
