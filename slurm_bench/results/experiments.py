"""Tell the experiments, which `rerun --set` made of good points, from the points that the recipe planned."""

from slurm_bench.results.result import Result


def planned_label(row: Result) -> str:
    """Return the label of the recipe's point or search from which the row descends."""
    run, item = row.directory, row.point
    while origin := run.work.get(item.parent or "") or run.search_of(item.id):
        item = origin
    return item.label


def is_experiment(row: Result) -> bool:
    """Return whether `rerun --set` put the row in a new series. A failed point's replacement is not an experiment."""
    return bool(row.changed) and row.label != planned_label(row)
