"""A cluster as one submission uses it, and the last steps that every process goes through."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from slurm_bench.contract.placeholders import HOME
from slurm_bench.contract.processes import Image, Process, Tool
from slurm_bench.contract.secret_references import carriers_for
from slurm_bench.plan.processes.containers import in_container
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.stack.runtimes import RUNTIMES
from slurm_bench.stack.runtimes.base import RuntimeStack, reference


@dataclass(frozen=True)
class Site:
    """A cluster as one submission uses it."""

    cluster: ClusterSpec
    rehearse: bool
    """Whether the jobs are rehearsed. They are planned without containers, and then `rehearsal.py` transforms them."""
    script_body: str = ""
    """The template of the batch script."""
    pins: Mapping[str, str] = field(default_factory=dict)
    """Images, and the digests that they stand for in this run."""
    identities: Mapping[str, str] = field(default_factory=dict)
    """Images, and the ids that they had on this cluster when earlier points were measured."""
    revisions: Mapping[str, str] = field(default_factory=dict)
    """Hugging Face repositories, and the commit that `main` stands for in this run."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """The pinned images that give way to an image of the user's own, each with the tag that it would have."""
    own_on_nodes: frozenset[str] = frozenset()
    """The pinned images that are known to give way on some node."""
    repeating: bool = False
    """Stored points are planned again as they are. An earlier release took them, so they are not refused now."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The values that were taken out of the recipe, the cluster file and `--set`, by name."""
    serving: bool = False
    """The points are measured on servers that `serve` has started, without knowing their clients."""

    @property
    def runtime(self) -> str:
        return "none" if self.rehearse else self.cluster.runtime

    @property
    def stack(self) -> RuntimeStack:
        return RUNTIMES[self.runtime](self.cluster.sudo)

    def model_path(self, model: str) -> str:
        return at_home(self.cluster.models.get(model, model))

    def image(self, name: str | None) -> str | None:
        if name is None or self.runtime == "none":
            return None
        name = at_home(self.cluster.images.get(name, name))
        return self.pins.get(name, name)

    def finish(
        self,
        process: Process,
        user_env: Mapping[str, str | None],
        vendor: str = "none",
        paths: Sequence[str] = (),
        mounts: Sequence[str] = (),
    ) -> Process:
        """Lay the cluster's and the user's variables over ours, and put the process in its container."""
        narrows = process.gpus and not process.spans  # A step's tasks have all of each node's.
        visible = self.stack.gpu_env(vendor, tuple(process.gpus), bool(process.image)) if narrows else {}
        env = {**process.env, **carriers_for(process.argv), **self.cluster.env, **user_env, **visible}
        process.env = {name: value for name, value in env.items() if value is not None}
        process.unset = [name for name, value in env.items() if value is None]
        if not process.image:
            return process
        mounts = [":".join(map(at_home, mount.split(":"))) for mount in mounts]
        return in_container(process, self.stack, self.cluster, vendor, paths, mounts)

    def image_on(self, name: str, nodes: list[int]) -> Image:
        """Return how these nodes get the image. An image that the recipe names by digest is never replaced."""
        image = self.stack.prepare(name)
        tag = self.tags.get(name, "") if image.digest else name
        return replace(
            image, nodes=nodes, expected_id=self.identities.get(name), tag=reference(tag) if image.store else ""
        )

    def tool(self, tool: Tool | None, image: str | None) -> Tool | None:
        if tool is None or image:
            return None
        return replace(tool, path=self.cluster.programs.get(tool.name))


def at_home(path: str) -> str:
    """No shell sees these paths, so ~ is left for the node to fill in."""
    return HOME + path[1:] if path.startswith("~/") else path
