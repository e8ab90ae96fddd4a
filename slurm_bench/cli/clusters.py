"""Choose the cluster of a command that takes `--cluster`, and say which one was chosen."""

import os
from argparse import Namespace
from collections.abc import Callable
from typing import TypeVar

import slurm_bench as sb
from slurm_bench.cli import output
from slurm_bench.spec.cluster import CLUSTER_VARIABLE, saved_clusters

T = TypeVar("T")


def _announce(cluster: sb.Cluster) -> None:
    reason = f"from {CLUSTER_VARIABLE}" if os.environ.get(CLUSTER_VARIABLE) else "your only cluster file"
    output.say(f"Using the cluster {cluster.name} ({reason}).", stderr=True)


def chosen(options: Namespace) -> sb.Cluster:
    """Return the cluster that `--cluster` names, or else the default one. Raises `InputError` if there is neither."""
    cluster = sb.Cluster.load(options.cluster)
    if options.cluster is None:
        _announce(cluster)
    return cluster


def with_any(options: Namespace, command: Callable[[sb.Cluster], T]) -> T:
    """Return the result of a command that also works without a cluster, such as `plan`.

    The command gets the default cluster if there is one. The user's only cluster file may have nothing to do with the
    recipe, so if the command fails only with that file, it runs without a cluster and says why. If it fails both ways,
    the error is the one that `submit` would give. A file that cannot be loaded is always an error.
    """
    if options.cluster or os.environ.get(CLUSTER_VARIABLE):
        return command(chosen(options))
    names = list(saved_clusters())
    if len(names) > 1:
        output.say(f"Using no cluster's settings. Choose with --cluster: {', '.join(names)}.", stderr=True)
    if len(names) != 1:
        return command(sb.Cluster())
    cluster = sb.Cluster.load()
    try:
        result = command(cluster)
    except sb.InputError as refusal:
        try:
            result = command(sb.Cluster())
        except sb.InputError:
            _announce(cluster)
            raise refusal from None
        output.error(f"Warning: this recipe cannot run on {names[0]}, so that cluster's file is not used: {refusal}")
    else:
        _announce(cluster)
    return result
