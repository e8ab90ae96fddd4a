"""A submission's record holds what the user set and, apart from it, the default of everything else.

So tables and comparisons show only what was set, and a default that changes in a later release changes no rerun.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from slurm_bench.plan.points import Point
from slurm_bench.spec.base import canonical, left_out
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing import merge


def record_points(points: Sequence[Point], cluster: ClusterSpec) -> dict[str, Any]:
    """The `deployments`, `points` and `defaults` of a record. Each point names its entry of `defaults.points`."""
    deployments = {point.servers: point.deployment for point in points}
    distinct: list[dict[str, Any]] = []
    stored = []
    for point in points:
        specs = {
            "load": point.point_load,
            "accuracy": point.accuracy,
            "timeouts": point.timeouts,
            "search": point.search,
            "profile": point.profile,
        }
        defaults = {name: left_out(spec) for name, spec in specs.items() if spec}
        if defaults not in distinct:
            distinct.append(defaults)
        stored.append({**point.to_dict(), "defaults": distinct.index(defaults)})
    return {
        "deployments": {servers: canonical(deployment) for servers, deployment in deployments.items()},
        "points": stored,
        "defaults": {
            "cluster": left_out(cluster),
            "deployments": {servers: left_out(deployment) for servers, deployment in deployments.items()},
            "points": distinct,
        },
    }


def over_defaults(defaults: Mapping[str, Any] | None, given: Mapping[str, Any]) -> Any:
    return merge.merge(defaults, given, free=True)


def stored_point(point: Mapping[str, Any], record: Mapping[str, Any]) -> Point:
    """A record of format 1 holds no defaults. A test fails if one of those that it had is ever changed."""
    deployment = record["deployments"][point["servers"]]
    if defaults := record.get("defaults"):
        point = over_defaults(defaults["points"][point["defaults"]], point)
        deployment = over_defaults(defaults["deployments"][point["servers"]], deployment)
    return Point.from_dict(point, deployment)
