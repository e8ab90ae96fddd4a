"""Find what the cluster's cache lacks, and fetch it. This runs on the login node, or in a job without GPUs."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from slurm_bench.common import cache_usage
from slurm_bench.common.faults import Fault
from slurm_bench.contract import placeholders
from slurm_bench.contract.ids import digest_of
from slurm_bench.contract.login import MissingNeeds
from slurm_bench.contract.prefetch import Needs, Weights
from slurm_bench.contract.processes import Image, Process, ToolSearch
from slurm_bench.contract.results import CheckResult
from slurm_bench.node.prefetch import hub, images, tools

_CACHED = "in the cache"


def _left_to_gpu_job(name: str, reason: object) -> CheckResult:
    """Return the warning that an item was not fetched, and is left to the GPU job."""
    return CheckResult(name, None, f"not fetched: {reason}", "The GPU job will look for it itself.")


class Cache:
    def __init__(self, folder: Path, env: Mapping[str, str]) -> None:
        self._folder = folder
        self._env = env

    def _repository(self, weights: Weights) -> hub.Repository:
        return hub.Repository(weights.in_cache(self._folder), self._env)

    def completion_mark(self, process: Process) -> Path:
        """Return the file that exists once a container check or a package install has run in such a container."""
        return self._folder / "trials" / digest_of(process.launcher)[:16]

    def find_missing(self, needs: Needs, job_may_differ: bool) -> MissingNeeds:
        """Return the part of `needs` that must be fetched, and a finding for each other image and model.

        `job_may_differ` is true if a job may have a proxy or a token that this process does not have. Weights that
        cannot be looked up from here are then still left for a job to fetch.
        """
        image_findings = [self._check_image(image, needs.machine) for image in needs.images]
        weight_findings = [self._check_weights(weights, job_may_differ) for weights in needs.weights]
        check = needs.container_check
        missing = replace(
            needs,
            images=[image for image, finding in zip(needs.images, image_findings) if not finding],
            weights=[weights for weights, finding in zip(needs.weights, weight_findings) if not finding],
            container_check=check if check and not self.completion_mark(check).exists() else None,
            installs=[process for process in needs.installs if not self.completion_mark(process).exists()],
        )
        return MissingNeeds(missing, list(filter(None, (*image_findings, *weight_findings))))

    def _check_image(self, image: Image, machine: str | None) -> CheckResult | None:
        """Return None if the image must be fetched, and otherwise a finding that says why not."""
        name = f"image {image.name}"
        image = images.locate(image, self._folder, machine)
        if image.file is None:
            is_cached = images.Store(image, self._folder, machine).cached_image()
            return CheckResult(name, True, _CACHED, "") if is_cached else None
        path = Path(image.file)
        if not path.exists():
            return None if image.fetch else CheckResult(name, True, "a file, which only the nodes may have", "")
        cache_usage.record_use(path, self._folder)
        try:
            images.identify(image, path)
        except Fault as fault:
            return fault.to_finding(name)
        return CheckResult(name, True, str(path), "")

    def _check_weights(self, weights: Weights, job_may_differ: bool) -> CheckResult | None:
        """Return None if the weights must be fetched, and otherwise a finding that says why not."""
        name, repository = f"model {weights.repository}", self._repository(weights)
        cached = CheckResult(name, True, _CACHED, "")
        cache_usage.record_use(repository.folder, self._folder)
        if repository.offline:
            return cached if repository.is_cached else self._unavailable(name, weights, "HF_HUB_OFFLINE is set")
        try:
            if not repository.missing_files(repository.look_up()):
                return cached
        except (hub.Unreachable, Fault) as error:
            if repository.is_cached:
                return cached
            if job_may_differ or (isinstance(error, hub.Busy) and repository.is_writable):
                return None
            if isinstance(error, Fault) and weights.certain:
                return error.to_finding(name)
            return self._unavailable(name, weights, error)
        if not repository.is_writable:
            return _left_to_gpu_job(name, f"{repository.folder} cannot be written from here")
        return None

    def _unavailable(self, name: str, weights: Weights, reason: object) -> CheckResult:
        """Return the finding for weights that are not cached and cannot be downloaded.

        It is a warning, unless the run pins a commit and the cache holds another. Without the pin the engine would fall
        back on the cached commit, but with the pin it would fail.
        """
        other = weights.pinned_from and self._repository(weights).cached_commit(weights.pinned_from)
        if not other:
            return _left_to_gpu_job(name, reason)
        detail = (
            f"This run is pinned to {weights.repository} at {weights.revision}, the cache holds {other}, and {reason}."
        )
        fix = (
            "Fetch the pinned commit, with `prefetch_on: login` if only the login node reaches Hugging Face, "
            f"or take the cached one with --set deployment.engine.args.revision={other}."
        )
        return CheckResult(name, False, detail, fix)

    def fetch(self, needs: Needs, on_start: Callable[[str], None], has_store: bool) -> Iterator[CheckResult]:
        """Fetch the images, tools and weights, and yield a finding for each.

        `on_start` is called with each item's name. `has_store` is true if this machine may pull into a Docker or podman
        store. Raise a `Fault` for an item that the GPU job could not get either.
        """
        machine = platform.machine()
        mismatch = f"this node is {machine}, and the GPU nodes are {needs.machine}"
        fits = needs.machine in (None, machine)
        for image in needs.images:
            on_start(name := f"image {image.name}")
            if image.file is None and not has_store:
                yield _left_to_gpu_job(name, "the login node is not asked to run containers")
            elif fits or placeholders.MACHINE in image.fetch:
                yield self._fetch_image(name, images.locate(image, self._folder, needs.machine))
            else:
                yield _left_to_gpu_job(name, mismatch)
        for search in needs.tools:
            on_start(search.tool.name)
            yield self._install(search) if fits else _left_to_gpu_job(search.tool.name, mismatch)
        for weights in needs.weights:
            on_start(name := f"model {weights.repository}")
            yield self._download(name, weights)

    def _fetch_image(self, name: str, image: Image) -> CheckResult:
        found = images.prepare(image, self._folder).found
        if image.file is None and found.id:
            try:
                images.Store(image, self._folder).save_to_cache(found)
            except (Fault, OSError) as error:
                return CheckResult(name, None, f"pulled, but the cache has no copy: {error}", "Each node will pull it.")
        return CheckResult(name, True, f"fetched as {found.digest or found.id}", "")

    def _install(self, search: ToolSearch) -> CheckResult:
        try:
            found = tools.find(replace(search, machine=None), str(self._folder), self._env)
        except tools.ToolError as error:
            raise Fault("image", error.problem, hint=error.fix) from None
        return CheckResult(search.tool.name, True, found.path, "")

    def _download(self, name: str, weights: Weights) -> CheckResult:
        if finding := self._check_weights(weights, job_may_differ=False):
            if finding.ok is False:
                raise Fault("model", finding.detail, hint=finding.fix)
            return finding
        repository = self._repository(weights)
        try:
            repository.download(repository.look_up_patiently())
        except hub.Unreachable as error:
            return _left_to_gpu_job(name, error)
        return CheckResult(name, True, f"downloaded into {repository.folder}", "")
