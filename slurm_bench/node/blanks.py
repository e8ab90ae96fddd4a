"""Fill in a plan's blanks: addresses, ports, GPUs, fabric and paths."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .faults import Fault

_BLANK = re.compile(r"<<(host|port|gpus|fabric|node|path):([^<>]*)>>")
_GPU_VARIABLES = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


class Blanks:
    def __init__(self, nodes: list[dict[str, Any]], paths: dict[str, str], job: str) -> None:
        self.nodes, self.paths, self.job = nodes, paths, job
        self.ports: dict[str, int] = {}

    def gpu_ids(self, node: int, view: str, positions: list[int]) -> list[str]:
        allocated = self.nodes[node]["gpus"][view]
        if allocated and max(positions) >= len(allocated):
            name = self.nodes[node]["name"]
            hint = "Check gpus_per_node, gpu_request and options in the cluster file."
            raise Fault(
                "bad_argument",
                f"The job needs {max(positions) + 1} GPUs on {name} and has {len(allocated)}.",
                node=name,
                hint=hint,
            )
        return [allocated[position] if allocated else str(position) for position in positions]

    def text(self, template: str, node: int = 0, own: Mapping[str, object] | None = None) -> str:
        def value(blank: re.Match[str]) -> str:
            kind, name = blank.groups()
            found: object
            if own and name in own:
                found = own[name]
            elif kind == "host":
                found = self.nodes[int(name)]["address"]
            elif kind == "port":
                found = self.ports[name]
            elif kind == "gpus":
                view, _, positions = name.partition(":")
                found = ",".join(self.gpu_ids(node, view, [int(p) for p in positions.split(",")]))
            elif kind == "fabric":
                found = self.nodes[node]["fabric"].get(name)
            elif kind == "node":
                found = self.job if name == "job" else self.nodes[node][name]
            else:
                found = self.paths.get(name, blank[0])
            return "" if found is None else str(found)

        return _BLANK.sub(value, template)

    def words(self, templates: list[str], node: int = 0, own: Mapping[str, object] | None = None) -> list[str]:
        """A blank for which the node has nothing is left out, with the flag before it."""
        words: list[str] = []
        for template in templates:
            word = self.text(template, node, own)
            if word or not _BLANK.fullmatch(template):
                words.append(word)
            else:
                words.pop()
        return words

    def command(self, process: dict[str, Any], own: Mapping[str, object] | None = None) -> dict[str, Any]:
        node = process["node"]
        filled = {name: self.text(value, node, own) for name, value in process["env"].items()}
        env = {name: value for name, value in filled.items() if value or not process["env"][name]}
        unset = process.get("unset", [])
        launcher = list(process.get("launcher", []))
        if "<<node:gpu_env>>" in launcher:
            launcher[launcher.index("<<node:gpu_env>>") :] = [
                *(f"--unset={name}" for name in _GPU_VARIABLES if name in unset),
                *(f"{name}={env[name]}" for name in _GPU_VARIABLES if name in env),
            ]
        return {
            "launcher": self.words(launcher, node, own),
            "argv": self.words(process["argv"], node, own),
            "env": env,
            "unset": unset,
            "cleanup": self.words(process.get("cleanup", []), node, own),
        }
