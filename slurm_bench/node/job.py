"""What every part of the supervisor shares: the plan, the job's folder, its agents and its records."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import time
from pathlib import Path
from typing import Any

from . import files, shell
from .blanks import Blanks
from .client.words import write_tokenizer
from .crew import Crew
from .faults import Fault
from .scheduler import CACHE_VARIABLE


class Job:
    def __init__(self, folder: Path, plan: dict[str, Any]) -> None:
        self.folder, self.plan, self.run = folder, plan, folder.parent.parent
        self.on_slurm: bool = plan["scheduler"] == "slurm"
        self.id = os.environ["SLURM_JOB_ID"] if self.on_slurm else files.read_json(folder / "submitted.json")["id"]
        self.cache = Path(os.environ.get(CACHE_VARIABLE) or self.run / "cache")  # Unset after an sbatch by hand.
        self.crew = Crew(plan["scheduler"], plan["nodes"], plan["time_s"])
        self.blanks = Blanks([], {}, self.id)
        self.images: dict[str, Any] = {}
        self.tools: dict[str, dict[str, Any]] = {}
        self._shown = 0.0
        self._slurm = self.crew.background(shell.run, ["srun", "--version"]) if self.on_slurm else None

    def event(self, name: str, **fields: Any) -> None:
        files.append_line(self.folder / "events.jsonl", {"time": time.time(), "event": name, **fields})

    def progress(self, phase: str, every_s: float = 0, **fields: Any) -> None:
        if time.monotonic() - self._shown >= every_s:
            self._shown = time.monotonic()
            files.write_json(self.folder / "progress.json", {"phase": phase, **fields})

    def log(self, process: str) -> str:
        return f"jobs/{self.folder.name}/logs/{process}.log"

    def attempt(self, point: dict[str, Any]) -> Path:
        return self.run / "points" / str(point["id"]) / f"attempt-{point['attempt']}"

    def meet_nodes(self) -> None:
        plan = self.plan
        stages = plan["stages"]
        networked = (
            plan["nodes"] > 1 or "preflight" in plan or any("<<fabric:" in str(stage["servers"]) for stage in stages)
        )
        hellos = self.crew.ask_all(
            "hello", vendor=stages[0]["vendor"], interface=plan["interface"], secrets=plan["secrets"],
            fabric=plan["fabric"] if networked else None,
            job_env={name: value for name, value in os.environ.items() if self.on_slurm and name.startswith("SLURM_")},
        )  # fmt: skip
        self.blanks.paths = {
            "python": sys.executable, "code": os.path.abspath(sys.argv[0]), "cache": str(self.cache),
            "home": os.path.expanduser("~"), "tokenizer": str(self.folder / "tokenizer"),
        }  # fmt: skip
        files.make_folder(self.folder / "logs")
        if plan["images"]:
            files.make_folder(self.cache)
        if plan["simulated"] and ("idle_s" in plan or "<<path:tokenizer>>" in str(stages)):
            write_tokenizer(files.make_folder(self.folder / "tokenizer"))
        nodes = self.crew.results(hellos.values(), timeout=300)
        if nodes is None:
            name = next(self.crew.names[node] for node, hello in hellos.items() if not hello.done())
            raise Fault("node_failure", f"No step would start on {name} within 300 s.", node=name)
        self.blanks.nodes, self.crew.names = nodes, [node["name"] for node in nodes]
        self.event("nodes", nodes=nodes)
        for node in nodes:
            if not node["address"]:
                raise Fault(
                    "fabric",
                    f"{node['name']} has no IPv4 address on the interface {plan['interface']}.",
                    node=node["name"],
                )

    def fetch_images(self) -> None:
        """All at once. A shared file is imported by one node, while the others wait on its lock."""
        asked = []
        for image in self.plan["images"]:
            self.progress(f"fetching {image['name']}")
            filled = {
                key: self.blanks.words(value) if key in ("present", "fetch", "digest") else value
                for key, value in image.items()
            }
            if "file" in filled:
                filled["file"] = self.blanks.text(image["file"])
            asked += [(image["name"], self.crew.ask(node, "image", image=filled)) for node in image["nodes"]]
        for (name, _), found in zip(asked, self.crew.results(future for _, future in asked) or ()):
            if self.images.setdefault(name, found)["digest"] != found["digest"]:
                hint = "The tag has moved. Pull it again on every node, or name the image by its digest."
                raise Fault("image", f"The nodes hold different images under the name {name}.", hint=hint)
        if self.images:
            self.event("images", images=self.images)

    def find_tool(self, process: dict[str, Any]) -> dict[str, Any]:
        tool, rehearsal = process["tool"], self.plan["simulated"]
        if tool["requirement"] not in self.tools:
            install = not rehearsal or process["role"] == "router"
            asked = self.crew.ask(
                0,
                "tool",
                tool=tool,
                program=process["argv"][0],
                env=process["env"],
                cache=str(self.cache),
                install=install,
                any_version=rehearsal,
            )
            self.tools[tool["requirement"]] = self.crew.result(asked)
        return self.tools[tool["requirement"]]

    def _container_home(self, image: str) -> Path:
        """Engines compile kernels into their home. All runs share the cache, so each image has a home of its own."""
        identity = self.images.get(image, {}).get("id") or image
        return files.make_folder(self.cache / "homes" / hashlib.sha256(identity.encode()).hexdigest()[:16])

    def start(self, process: dict[str, Any], log: Path | None = None, **own: object) -> tuple[int, dict[str, Any], Any]:
        """Start a process. Returns its number, its command as filled in, and the future of the start itself."""
        if "image" in process:
            own["container_home"] = self._container_home(process["image"])
        command = self.blanks.command(process, own)
        if "tool" in process:
            command["argv"][0] = self.find_tool(process)["path"]
        number = self.crew.new_id()
        order = {
            **command, "id": number, "name": process["name"], "argv": command["launcher"] + command["argv"],
            "log": str(log or self.run / self.log(process["name"])), "env_prefix": process.get("env_prefix", ""),
            "patient": process["role"] not in ("router", "client"), "cwd": own.get("out"),
            "speaks": process.get("speaks", False),
        }  # fmt: skip
        node = process["node"]
        record = {
            "name": process["name"],
            "role": process["role"],
            "node": self.crew.names[node],
            "gpus": process["gpus"],
            "image": process.get("image"),
            **{key: command[key] for key in ("launcher", "argv", "env")},
        }
        return number, record, self.crew.ask(node, "start", order=order)

    def provenance(self) -> dict[str, Any]:
        slurm = None
        with contextlib.suppress(IndexError):
            slurm = self._slurm.result().out.split()[-1] if self._slurm else None
        return {
            "slurm_bench": self.plan["version"],
            "job": self.folder.name,
            "job_id": self.id,
            "slurm": slurm,
            "nodes": self.crew.names,
            "drivers": sorted({node["driver"] for node in self.blanks.nodes if node["driver"]}),
            "images": self.images,
            "tools": {requirement.partition("==")[0]: tool["version"] for requirement, tool in self.tools.items()},
        }
