"""A `Site` is a cluster together with the choices of one submission, such as its pinned images and models."""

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
    cluster: ClusterSpec
    rehearse: bool
    """Whether the jobs are rehearsed. They are planned without containers, and then `rehearsal.py` transforms them."""
    script_body: str = ""
    """The template of the batch script."""
    image_pins: Mapping[str, str] = field(default_factory=dict)
    """The name with a digest to which this run has pinned each image."""
    image_ids: Mapping[str, str] = field(default_factory=dict)
    """The id that each image had on this cluster when earlier points were measured."""
    revisions: Mapping[str, str] = field(default_factory=dict)
    """The commit to which this run has pinned `main` of each Hugging Face repository."""
    tags: Mapping[str, str] = field(default_factory=dict)
    """The original tag of each pinned image. An image that the user built under that tag runs in its place."""
    own_on_nodes: frozenset[str] = frozenset()
    """The pinned images that an image of the user's own is known to replace on some node."""
    is_unchanged_rerun: bool = False
    """True if stored points are rerun unchanged.

    An earlier release accepted them, so predicted rejections only warn.
    """
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The values that were taken out of the recipe, the cluster file and `--set`, by name."""
    serving: bool = False
    """True if the points are measured on servers that `serve` started without knowing their clients."""

    @property
    def runtime(self) -> str:
        return "none" if self.rehearse else self.cluster.runtime

    @property
    def runtime_stack(self) -> RuntimeStack:
        """The container runtime."""
        return RUNTIMES[self.runtime](self.cluster.sudo)

    def model_path(self, model: str) -> str:
        """Return the cluster's local copy of a model if the cluster file lists one, or else the model's name."""
        return expand_home(self.cluster.models.get(model, model))

    def image(self, name: str | None) -> str | None:
        """Return the image that runs for a name, after aliases and pinning. Return None if no containers are used."""
        if name is None or self.runtime == "none":
            return None
        name = expand_home(self.cluster.images.get(name, name))
        return self.image_pins.get(name, name)

    def finish(
        self,
        process: Process,
        user_env: Mapping[str, str | None],
        vendor: str = "none",
        paths: Sequence[str] = (),
        mounts: Sequence[str] = (),
        by_hip: bool = False,
    ) -> Process:
        """Apply the cluster's and the user's variables over the planner's, and put the process in its container.

        This is the last step for every process. A value of None in `user_env` unsets the variable. `paths` and `mounts`
        are passed to `in_container`. With `by_hip`, HIP_VISIBLE_DEVICES alone selects the process's AMD GPUs.
        """
        has_own_gpus = process.gpus and not process.spans  # The tasks of an MPI step see all the GPUs of their node.
        gpu_env = self.runtime_stack.gpu_env(vendor, tuple(process.gpus), bool(process.image)) if has_own_gpus else {}
        if by_hip and (ids := gpu_env.get("ROCR_VISIBLE_DEVICES")):
            gpu_env |= {"ROCR_VISIBLE_DEVICES": None, "HIP_VISIBLE_DEVICES": ids}
        env = {**process.env, **carriers_for(process.argv), **self.cluster.env, **user_env, **gpu_env}
        process.env = {name: value for name, value in env.items() if value is not None}
        process.unset = [name for name, value in env.items() if value is None]
        if not process.image:
            return process
        mounts = [":".join(map(expand_home, mount.split(":"))) for mount in mounts]
        return in_container(process, self.runtime_stack, self.cluster, vendor, paths, mounts)

    def image_on(self, name: str, nodes: list[int]) -> Image:
        """Return how these nodes get the image. An image that the recipe names by digest is never replaced."""
        image = self.runtime_stack.prepare(name)
        tag = self.tags.get(name, "") if image.digest else name
        store_tag = reference(tag) if image.store else ""
        return replace(image, nodes=nodes, expected_id=self.image_ids.get(name), tag=store_tag)

    def tool(self, tool: Tool | None, image: str | None) -> Tool | None:
        """Return the tool with its path from the cluster file. Return None in a container, whose image must have it."""
        if tool is None or image:
            return None
        return replace(tool, path=self.cluster.programs.get(tool.name))


def expand_home(path: str) -> str:
    """Replace a leading ~ by a placeholder that the node fills in, because no shell will see this path."""
    return HOME + path[1:] if path.startswith("~/") else path
