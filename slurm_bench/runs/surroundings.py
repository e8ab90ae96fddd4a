"""What a point's figures depend on beyond its recipe: the cluster's settings, and what its images and mounts held."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from slurm_bench.contract import wire
from slurm_bench.contract.paths import RESULT
from slurm_bench.contract.processes import Checkout
from slurm_bench.node.common import files
from slurm_bench.plan.labels import is_image
from slurm_bench.plan.site import Site
from slurm_bench.runs.directory import RunDirectory
from slurm_bench.spec.base import canonical
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.merge import flatten

SeenImages = Mapping[str, Mapping[str, str | None]]
"""The `id` and `digest` of each of a site's images, where they are known."""
_TELLING = (
    "env",
    "mounts",
    "setup",
    "programs",
    "runtime",
    "runtime_args",
    "container_root",
    "interface",
    "fabric",
    "price_per_gpu_hour",
)
_IDENTITIES = ("digest", "id")


def _of_cluster(cluster: ClusterSpec, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Only the aliases that the recipe names count."""
    given, named = canonical(cluster), " ".join(map(str, recipe.values()))
    settings = {name: given[name] for name in _TELLING if given.get(name)}
    for kind, aliases in (("models", cluster.models), ("images", cluster.images)):
        settings[kind] = {name: target for name, target in aliases.items() if name in named}
    return flatten({"cluster": settings})


def _image_names(recipe: Mapping[str, Any]) -> Iterator[str]:
    return (name for path, name in recipe.items() if is_image(path))


def _digest(pinned: str) -> str | None:
    return pinned.partition("@")[2] or None


def mounted_by(run: RunDirectory, point: str) -> list[str]:
    recipe = run.settings_of(point)
    parts = ("engine", "workers", "prefill", "decode")
    return [mount.partition(":")[0] for part in parts for mount in recipe.get(f"deployment.{part}.mounts", ())]


def of_checkouts(checkouts: Mapping[str, Checkout | None]) -> dict[str, Any]:
    return {f"mounts.{path}": checkout and checkout.identity for path, checkout in checkouts.items()}


def of_site(site: Site, images: SeenImages, run: RunDirectory, point: str) -> dict[str, Any]:
    """What the run's point gets on this site."""
    recipe = run.settings_of(point)
    found = _of_cluster(site.cluster, recipe)
    for name in _image_names(recipe):
        if image := site.image(name):
            seen = images.get(image, {})
            found[f"images.{name}.digest"] = _digest(image) or _digest(seen.get("digest") or "")
            found[f"images.{name}.id"] = seen.get("id")
    return found


def of_attempt(run: RunDirectory, point: str, number: int) -> dict[str, Any]:
    """What it got. A point is reused only where these agree, so the run that took it over speaks for it."""
    job = dict(run.attempts[point]).get(number)
    submission = job.submission if job else run.submissions[0]
    site = Site(submission.cluster, run.simulated, submission.data.get("pins", {}))
    stored = files.read_json(run.paths.attempt(point, number) / RESULT)
    ran = (stored.get("provenance") or {}) if isinstance(stored, dict) else {}
    checkouts = wire.decode(dict[str, Checkout], ran.get("checkouts", {}))
    return of_site(site, ran.get("images", {}), run, point) | of_checkouts(checkouts)


def images_in(found: Mapping[str, Any]) -> set[str]:
    return {path.removeprefix("images.").rpartition(".")[0] for path in found if path.startswith("images.")}


def comparable(sides: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With one identity for each image: the best that all sides know. An id differs from runtime to runtime."""
    kept = [{path: value for path, value in side.items() if not path.startswith("images.")} for side in sides]
    for image in sorted(images_in(sides[0])):
        paths = [f"images.{image}.{kind}" for kind in _IDENTITIES]
        known = [path for path in paths if all(side.get(path) for side in sides)]
        for own, side in zip(kept, sides, strict=True):
            own.update({path: side[path] for path in known[:1]})
    return kept
