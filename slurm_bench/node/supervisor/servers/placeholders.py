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
    """The value of each placeholder that is the same on every node."""

    def with_values(self, values: Mapping[str, object]) -> Placeholders:
        return replace(self, values={**self.values, **values})

    def gpu_ids(self, node: int, view: str, positions: list[int]) -> list[str]:
        """Return the ids of the job's GPUs at these positions on a node.

        `view` is the field of `NodeGpus` whose numbering is used. Raise a fault if the node has too few GPUs.
        """
        allocated: list[str] = getattr(self.nodes[node].gpus, view)
        if not allocated:
            return [str(position) for position in positions]
        if max(positions) >= len(allocated):
            name = self.nodes[node].name
            headline = f"The job needs {max(positions) + 1} GPUs on {name} and has {len(allocated)}."
            hint = "Check gpus_per_node, gpu_request and options in the cluster file."
            raise Fault("bad_argument", headline, node=name, hint=hint)
        return [allocated[position] for position in positions]

    def _value(self, match: re.Match[str], node: int) -> object:
        kind, name = match.groups()
        if match[0] in self.values:
            return self.values[match[0]]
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
        return match[0]  # The agent fills it in.

    def text(self, template: str, node: int = 0) -> str:
        """Return the template with its placeholders filled in for a node."""

        def substitute(match: re.Match[str]) -> str:
            value = self._value(match, node)
            return "" if value is None else str(value)

        return PATTERN.sub(substitute, template)

    def words(self, templates: list[str], node: int = 0) -> list[str]:
        """Return the words of a command line with their placeholders filled in for a node.

        If a word is a single placeholder, the flag before it is repeated for each item of a list, and dropped if the
        node has no value.
        """
        words: list[str] = []
        for template in templates:
            whole = PATTERN.fullmatch(template)
            value = self._value(whole, node) if whole else None
            if isinstance(value, list):
                flag = words.pop()
                words += [word for item in value for word in (flag, str(item))]
            elif whole and value in (None, ""):
                words.pop()
            else:
                words.append(self.text(template, node))
        return words

    def process(self, planned: Process) -> Process:
        """Return a copy of the process with the placeholders in its commands, variables and files filled in.

        A variable whose placeholders have no value on the node is left out.
        """
        node = planned.node
        filled = {name: self.text(value, node) for name, value in planned.env.items()}
        env = {name: value for name, value in filled.items() if value or not planned.env[name]}
        gpu_env = [f"--unset={name}" for name in GPU_VARIABLES if name in planned.unset]
        gpu_env += [f"{name}={env[name]}" for name in GPU_VARIABLES if name in env]

        def launcher(words: list[str]) -> list[str]:
            return self.words([part for word in words for part in (gpu_env if word == GPU_ENV else [word])], node)

        def filled_wrapper(wrapper: Wrapper) -> Wrapper:
            teardown = wrapper.teardown and Teardown(*(self.words(words, node) for words in astuple(wrapper.teardown)))
            return replace(wrapper, words=launcher(wrapper.words), teardown=teardown)

        wrappers = list(map(filled_wrapper, planned.wrappers))
        if attach := planned.attach:
            join, start, remove = map(launcher, (attach.join_running, attach.start_new, attach.remove_stale))
            attach = AttachCommands(join, start, attach.terminal_flag, remove)
        argv = self.words(planned.argv, node)
        files = {name: self.text(text, node) for name, text in planned.files.items()}
        return replace(planned, wrappers=wrappers, attach=attach, argv=argv, env=env, files=files)
