"""What produced a result, beyond its recipe: the cluster and its settings, the images, the weights and the programs.

Each is a mapping from dotted paths to values, so that it can be shown beside the recipe's own settings.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from slurm_bench.common import files
from slurm_bench.contract import wire
from slurm_bench.contract.identity import CLUSTER_ID, Identity
from slurm_bench.contract.paths import RESULT
from slurm_bench.contract.processes import Checkout
from slurm_bench.plan.labels import is_image
from slurm_bench.plan.site import Site
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.spec.base import canonical
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing.merge import flatten

SeenImages = Mapping[str, Mapping[str, str | None]]
"""The `id`, `digest` and `own_tag` of each of a site's images, where they are known."""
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


def _of_cluster(cluster: ClusterSpec, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Only the aliases that the recipe names count."""
    given, named = canonical(cluster), " ".join(map(str, recipe.values()))
    settings = {"name": cluster.name} | {name: given[name] for name in _TELLING if given.get(name)}
    for kind, aliases in (("models", cluster.models), ("images", cluster.images)):
        settings[kind] = {name: target for name, target in aliases.items() if name in named}
    return flatten({"cluster": settings})


def _image_names(recipe: Mapping[str, Any]) -> Iterator[str]:
    return (name for path, name in recipe.items() if is_image(path))


def _digest(pinned: str) -> str | None:
    return pinned.partition("@")[2] or None


def of_site(site: Site, images: SeenImages, run: RunDirectory, point: str) -> dict[str, Any]:
    """The cluster's settings and the images that the run's point gets on this site."""
    recipe = run.settings_of(point)
    found = _of_cluster(site.cluster, recipe)
    for name in _image_names(recipe):
        if image := site.image(name):
            seen = images.get(image, {})
            pinned = None if seen.get("own_tag") or image in site.own_on_nodes else _digest(image)
            found[f"images.{name}.digest"] = pinned or _digest(seen.get("digest") or "")
            found[f"images.{name}.id"] = seen.get("id")
    return found


def _provenance(run: RunDirectory, point: str, number: int) -> dict[str, Any]:
    stored = run.masked(files.read_json(run.paths.attempt(point, number) / RESULT))
    return (stored.get("provenance") or {}) if isinstance(stored, dict) else {}


def recorded(run: RunDirectory, point: str, number: int) -> Identity | None:
    """What the attempt's job found as its servers started. Earlier releases recorded nothing."""
    stored = _provenance(run, point, number).get("identity")
    return wire.decode(Identity, stored) if stored else None


def of_attempt(run: RunDirectory, point: str, number: int) -> dict[str, Any]:
    """A reused attempt keeps what its job recorded, and has the cluster settings of the run that took it over."""
    job = dict(run.attempts[point]).get(number)
    submission = job.submission if job else run.submissions[0]
    site = Site(submission.cluster, run.simulated, pins=submission.record.pins)
    ran = _provenance(run, point, number)
    checkouts = wire.decode(dict[str, Checkout], ran.get("checkouts", {}))
    found = of_site(site, ran.get("images", {}), run, point)
    found |= {f"checkouts.{path}": checkout.identity for path, checkout in checkouts.items()}
    return found | wire.decode(Identity, ran.get("identity") or {}).parts


def is_setting(path: str) -> bool:
    """True for a field of the cluster file. Unlike an identity, a setting that one side lacks is a difference."""
    return path.startswith("cluster.") and path != CLUSTER_ID


def _known(value: Any) -> Any:
    """A side that stands for several points has a list of values, with None for the points that recorded nothing."""
    if not isinstance(value, list):
        return value
    values = [one for one in value if one]
    return values[0] if len(values) == 1 else values


def comparable(sides: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The sides with their settings, and with one value for each identity that all of them know."""
    columns = {path: [_known(side.get(path)) for side in sides] for path in sides[0] if not is_setting(path)}
    known = {path: column for path, column in columns.items() if all(column)}
    for path in list(known):
        kind, _, name = path.partition(".")
        if kind == "images" and path.endswith(".digest"):  # An image's id differs from runtime to runtime.
            known.pop(f"{path.removesuffix('.digest')}.id", None)
        if kind == "checkouts":  # Where a mount differs, its commits say more than its fingerprints.
            commits, mount = known.pop(path), f"mounts.{name}"
            if mount not in known or (_differ(known[mount]) and _differ(commits)):
                known[mount] = commits
    settings = [{path: value for path, value in side.items() if is_setting(path)} for side in sides]
    return [own | {path: column[at] for path, column in known.items()} for at, own in enumerate(settings)]


def _differ(column: list[Any]) -> bool:
    return any(value != column[0] for value in column)
