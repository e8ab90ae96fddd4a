"""Convert planned points and searches to the form in which a submission's record holds them, and back.

A record holds what the user set and, apart from it, the default of everything else. So tables and comparisons show only
what was set, and a default that changes in a later release changes no rerun.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from slurm_bench.contract.manifest import Defaults, StoredPoint, StoredSearch, StoredSpec, StoredWork, SubmissionRecord
from slurm_bench.plan.points import PlannedSearch, Point, WorkItem
from slurm_bench.spec.base import Spec, canonical, omitted_defaults
from slurm_bench.spec.benchmark import Timeouts
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.deployment import parse_deployment
from slurm_bench.spec.load import Accuracy, PointLoad
from slurm_bench.spec.parsing import merge
from slurm_bench.spec.profile import Profile
from slurm_bench.spec.search import Search

_PLAIN_FIELDS = (
    *("id", "digest", "variant", "deployment_digest", "gpus", "swept", "derived", "parent"),
    *("label", "full_label", "label_key"),
)
"""The fields of a work item that are stored as they are."""
_SPECS: dict[str, type[Spec]] = {"load": PointLoad, "accuracy": Accuracy, "timeouts": Timeouts, "profile": Profile}
"""The fields of a work item that hold a spec, each with the class that parses the stored form."""


def store_work(
    work: Sequence[WorkItem], cluster: ClusterSpec
) -> tuple[list[StoredPoint | StoredSearch], dict[str, StoredSpec], Defaults]:
    """Return the `work`, the `deployments` and the `defaults` of a record."""
    deployments = {item.deployment_digest: item.deployment for item in work}
    defaults = Defaults(
        omitted_defaults(cluster), {digest: omitted_defaults(spec) for digest, spec in deployments.items()}, []
    )
    stored: list[StoredPoint | StoredSearch] = []
    for item in work:
        specs: dict[str, Spec | None] = {name: getattr(item, name) for name in _SPECS}
        if isinstance(item, PlannedSearch):
            specs["search"] = item.search
        item_defaults = {name: omitted_defaults(spec) for name, spec in specs.items() if spec}
        if item_defaults not in defaults.work:
            defaults.work.append(item_defaults)
        fields = {name: getattr(item, name) for name in _PLAIN_FIELDS}
        fields |= {name: canonical(spec) if spec else None for name, spec in specs.items()}
        fields["defaults"] = defaults.work.index(item_defaults)
        if isinstance(item, PlannedSearch):
            stored.append(StoredSearch(**fields, sizes=item.sizes, series=item.series))
        else:
            stored.append(StoredPoint(**fields))
    return stored, {digest: canonical(spec) for digest, spec in deployments.items()}, defaults


def restore_work(stored: StoredWork, record: SubmissionRecord) -> WorkItem:
    """Return a point or a search as it was planned, with the defaults that it had then."""
    defaults, digest = record.defaults.work[stored.defaults], stored.deployment_digest
    fields = {name: getattr(stored, name) for name in _PLAIN_FIELDS}
    for name, model in _SPECS.items():
        given = getattr(stored, name)
        fields[name] = None if given is None else model.parse(over_defaults(defaults.get(name), given))
    deployment = over_defaults(record.defaults.deployments.get(digest), record.deployments[digest])
    fields["deployment"] = parse_deployment(deployment)
    if not isinstance(stored, StoredSearch):
        return Point(**fields)
    search = Search.parse(over_defaults(defaults.get("search"), stored.search))
    return PlannedSearch(**fields, search=search, sizes=stored.sizes, series=stored.series)


def over_defaults(defaults: StoredSpec | None, given: StoredSpec) -> Any:
    """Return a stored spec merged over the defaults that were recorded with it."""
    return merge.merge(defaults, given, free=True)
