"""Tell what the cluster's cache lacks, and fetch it. This runs on the login node, or in a job without GPUs."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from slurm_bench.common.faults import Fault
from slurm_bench.contract import placeholders
from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.login import Lack
from slurm_bench.contract.prefetch import Needs, Weights
from slurm_bench.contract.processes import Image, Process, ToolSearch
from slurm_bench.contract.results import Finding
from slurm_bench.node.prefetch import hub, images, tools

_CACHED = "in the cache"
_BY_THE_JOB = "The GPU job will look for it itself."


def _left(name: str, reason: object) -> Finding:
    return Finding(name, None, f"not fetched: {reason}", _BY_THE_JOB)


class Cache:
    def __init__(self, folder: Path, env: Mapping[str, str]) -> None:
        self._folder = folder
        self._env = env

    def _path(self, text: str) -> str:
        return placeholders.with_folders(text, self._folder)

    def _repository(self, weights: Weights) -> hub.Repository:
        return hub.Repository(weights.in_cache(self._folder), self._env)

    def done_mark(self, trial: Process) -> Path:
        """It exists once such a container has run."""
        return self._folder / "trials" / digest_of(trial.launcher)[:16]

    def lack(self, needs: Needs, job_may_differ: bool) -> Lack:
        of_images = [self._about_image(image) for image in needs.images]
        of_weights = [self._about_weights(weights, job_may_differ) for weights in needs.weights]
        missing = replace(
            needs,
            images=[image for image, found in zip(needs.images, of_images) if not found],
            weights=[weights for weights, found in zip(needs.weights, of_weights) if not found],
            container_check=needs.container_check
            if needs.container_check and not self.done_mark(needs.container_check).exists()
            else None,
            installs=[process for process in needs.installs if not self.done_mark(process).exists()],
        )
        return Lack(missing, list(filter(None, (*of_images, *of_weights))))

    def _about_image(self, image: Image) -> Finding | None:
        """None if it is to be fetched."""
        name = f"image {image.name}"
        if image.file is None:
            return Finding(name, True, _CACHED, "") if images.Store(image, self._folder).kept() else None
        path = Path(self._path(image.file))
        if not path.exists():
            return None if image.fetch else Finding(name, True, "a file, which only the nodes may have", "")
        try:
            images.identify(image, path)
        except Fault as fault:
            return fault.to_finding(name)
        return Finding(name, True, str(path), "")

    def _about_weights(self, weights: Weights, job_may_differ: bool) -> Finding | None:
        name, repository = f"model {weights.repository}", self._repository(weights)
        if repository.offline:
            return (
                Finding(name, True, _CACHED, "")
                if repository.has_a_copy
                else self._lacking(weights, "HF_HUB_OFFLINE is set")
            )
        try:
            if not repository.missing(repository.look_up()):
                return Finding(name, True, _CACHED, "")
        except (hub.Unreachable, Fault) as error:
            return None if job_may_differ and not repository.has_a_copy else self._unlisted(weights, error)
        return None if repository.is_writable else _left(name, f"{repository.folder} cannot be written from here")

    def _unlisted(self, weights: Weights, error: hub.Unreachable | Fault) -> Finding:
        name = f"model {weights.repository}"
        if self._repository(weights).has_a_copy:
            return Finding(name, True, _CACHED, "")
        return error.to_finding(name) if isinstance(error, Fault) and weights.certain else self._lacking(weights, error)

    def _lacking(self, weights: Weights, reason: object) -> Finding:
        """Without its pin, the engine would fall back on the cache's other revision. With it, the engine would fail."""
        name = f"model {weights.repository}"
        other = weights.pinned_from and self._repository(weights).cached_as(weights.pinned_from)
        if not other:
            return _left(name, reason)
        detail = (
            f"This run is pinned to {weights.repository} at {weights.revision}, the cache holds {other}, and {reason}."
        )
        fix = (
            "Fetch the pinned commit, with `prefetch_on: login` if only the login node reaches Hugging Face, "
            f"or take the cached one with --set deployment.engine.args.revision={other}."
        )
        return Finding(name, False, detail, fix)

    def fetch(self, needs: Needs, begins: Callable[[str], None], has_store: bool) -> Iterator[Finding]:
        """Raises a fault for what the GPU job could not have either."""
        here = platform.machine()
        foreign = f"this node is {here}, and the GPU nodes are {needs.machine}"
        fits = needs.machine in (None, here)
        for image in needs.images:
            begins(name := f"image {image.name}")
            if image.file is None and not has_store:
                yield _left(name, "the login node is not asked to run containers")
            else:
                yield self._fetch_image(name, image) if fits else _left(name, foreign)
        for search in needs.tools:
            begins(search.tool.name)
            yield self._install(search) if fits else _left(search.tool.name, foreign)
        for weights in needs.weights:
            begins(name := f"model {weights.repository}")
            yield self._download(name, weights)

    def _fetch_image(self, name: str, image: Image) -> Finding:
        found = images.prepare(replace(image, file=image.file and self._path(image.file)), self._folder).found
        if image.file is None and found.id:
            try:
                images.Store(image, self._folder).keep(found)
            except (Fault, OSError) as error:
                return Finding(name, None, f"pulled, but the cache has no copy: {error}", "Each node will pull it.")
        return Finding(name, True, f"fetched as {found.digest or found.id}", "")

    def _install(self, search: ToolSearch) -> Finding:
        try:
            found = tools.find(replace(search, machine=None), str(self._folder), self._env)
        except tools.ToolError as error:
            raise Fault("image", error.problem, hint=error.fix) from None
        return Finding(search.tool.name, True, found.path, "")

    def _download(self, name: str, weights: Weights) -> Finding:
        if known := self._about_weights(weights, job_may_differ=False):
            if known.ok is False:
                raise Fault("model", known.detail, hint=known.fix)
            return known
        repository = self._repository(weights)
        try:
            repository.download(repository.look_up())
        except hub.Unreachable as error:
            return _left(name, error)
        return Finding(name, True, f"downloaded into {repository.folder}", "")
