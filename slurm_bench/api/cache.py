"""Ask a cluster what its cache holds, and prune it."""

import re

from slurm_bench.cluster.connection import connect
from slurm_bench.contract.login.cache import CacheListing, ListCache
from slurm_bench.errors import FieldError, InputError
from slurm_bench.spec.base import Spec
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.values import Seconds


class _Age(Spec):
    """Parses the age in the same way as a duration in a recipe."""

    prune: Seconds


def _parse_age(age: str) -> float:
    """Return an age in seconds. A bare number is refused: 30 would mean 30 seconds, and would empty the cache."""
    text = str(age).strip().lower()
    if re.fullmatch(r"0+[a-z]*", text):
        return 0
    hint = f'--prune takes an age with its unit, such as 30d or 12h, or 0 for everything, not "{age}".'
    if not re.search(r"[a-ln-z]$", text):  # "3m" may be meant as months, and would be read as minutes.
        raise InputError(hint)
    try:
        return _Age.parse({"prune": text}).prune
    except FieldError:
        raise InputError(hint) from None


def list_cache(cluster: ClusterSpec, prune: str | None) -> CacheListing:
    targets = [*cluster.models.values(), *cluster.images.values(), *cluster.programs.values()]
    named_paths = [*targets, *(mount.partition(":")[0] for mount in cluster.mounts)]
    return connect(cluster).call(ListCache(cluster.workdir, None if prune is None else _parse_age(prune), named_paths))
