"""Compute the environment fingerprint of a result: what produced the result, apart from its recipe.

A fingerprint holds the cluster's *settings*, and the *identities* (digests, commits and hashes) of the cluster, images,
weights and programs. It maps dotted paths to values, so that it can be shown beside the recipe's settings.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slurm_bench.common import files
from slurm_bench.contract import wire
from slurm_bench.contract.identity import CLUSTER_ID, Identity
from slurm_bench.contract.processes import Checkout
from slurm_bench.plan.labels import is_image
from slurm_bench.plan.site import Site
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.spec.base import canonical
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing.merge import flatten

ImageIdentities = Mapping[str, Mapping[str, str | None]]
"""The `id`, `digest` and `own_tag` of each of a site's images, where they are known."""
_SETTINGS_THAT_AFFECT_RESULTS = (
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
"""The fields of a cluster file that belong to the fingerprint."""


def _cluster_settings(cluster: ClusterSpec, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Return the cluster's part of a fingerprint. Of its model and image aliases, only those in the recipe count."""
    given, recipe_text = canonical(cluster), " ".join(map(str, recipe.values()))
    settings = {"name": cluster.name} | {name: given[name] for name in _SETTINGS_THAT_AFFECT_RESULTS if given.get(name)}
    for kind, aliases in (("models", cluster.models), ("images", cluster.images)):
        settings[kind] = {name: target for name, target in aliases.items() if name in recipe_text}
    return flatten({"cluster": settings})


def _digest(pinned: str) -> str | None:
    """Return the digest of an image reference such as `repo@sha256:...`, or None if the reference has none."""
    return pinned.partition("@")[2] or None


def site_fingerprint(site: Site, images: ImageIdentities, run: RunDirectory, point: str) -> dict[str, Any]:
    """Return the cluster settings and the image identities that a point of the run gets on this site."""
    recipe = run.settings_of(point)
    fingerprint = _cluster_settings(site.cluster, recipe)
    for path, name in recipe.items():
        if is_image(path) and (image := site.image(name)):
            identity = images.get(image, {})
            pinned = None if identity.get("own_tag") or image in site.own_on_nodes else _digest(image)
            fingerprint[f"images.{name}.digest"] = pinned or _digest(identity.get("digest") or "")
            fingerprint[f"images.{name}.id"] = identity.get("id")
    return fingerprint


def _provenance(run: RunDirectory, point: str, number: int) -> dict[str, Any]:
    stored = run.masked(files.read_json(run.paths.result(point, number)))
    return (stored.get("provenance") or {}) if isinstance(stored, dict) else {}


def recorded_identity(run: RunDirectory, point: str, number: int) -> Identity | None:
    """Return the identities that an attempt's job recorded as its servers started. Earlier releases recorded none."""
    stored = _provenance(run, point, number).get("identity")
    return wire.decode(Identity, stored) if stored else None


def attempt_fingerprint(run: RunDirectory, point: str, number: int) -> dict[str, Any]:
    """Return the environment fingerprint of one attempt at a point.

    A reused attempt keeps the identities that its job recorded, and has the cluster settings of the run that reused it.
    """
    job = dict(run.attempts[point]).get(number)
    submission = job.submission if job else run.submissions[0]
    site = Site(submission.cluster, run.simulated, image_pins=submission.record.pins)
    provenance = _provenance(run, point, number)
    checkouts = wire.decode(dict[str, Checkout], provenance.get("checkouts", {}))
    fingerprint = site_fingerprint(site, provenance.get("images", {}), run, point)
    fingerprint |= {f"checkouts.{path}": checkout.identity for path, checkout in checkouts.items()}
    return fingerprint | wire.decode(Identity, provenance.get("identity") or {}).parts


def is_setting(path: str) -> bool:
    """Return whether a path is a field of the cluster file, and not an identity.

    A setting that only one side has is a difference. An identity that only one side recorded is not.
    """
    return path.startswith("cluster.") and path != CLUSTER_ID


def _known_value(value: Any) -> Any:
    """Return a side's value without the unknown entries.

    A side that summarises several points has a list of values, with None for the points that recorded nothing.
    """
    if not isinstance(value, list):
        return value
    values = [entry for entry in value if entry]
    return values[0] if len(values) == 1 else values


def comparable(sides: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Reduce fingerprints to what can be compared: each side's settings, and the identities that every side knows."""
    columns = {path: [_known_value(side.get(path)) for side in sides] for path in sides[0] if not is_setting(path)}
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
    return [side | {path: column[index] for path, column in known.items()} for index, side in enumerate(settings)]


def _differ(column: list[Any]) -> bool:
    return any(value != column[0] for value in column)
