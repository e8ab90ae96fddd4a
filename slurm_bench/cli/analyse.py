"""Handle the commands that analyse results: `results`, `best`, `report`, `compare`, `history`, `diff` and `check`."""

import re
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import slurm_bench as sb
from slurm_bench.cli import comparison_views, output, search_views, views
from slurm_bench.results import choosing, columns, pricing
from slurm_bench.results.comparison import differences


def _priced(rows: sb.Results, price: float | None) -> sb.Results:
    return rows if price is None else rows.with_price(price)


def results(options: Namespace) -> None:
    rows = _priced(sb.Run.open(options.run).results(options.attempts, options.probes), options.price)
    columns.chosen(rows, options.columns)  # A filter may leave no row to check the names against.
    if options.frontier:
        unranked = choosing.not_ranked(choosing.not_ruled_out(rows, options.where))
        views.not_ranked([row for row in unranked if not columns.shows_metrics(row, options.include_invalid)], True)
    rows = rows if options.where is None else rows.where(options.where)
    rows = rows.frontier(include_invalid=options.include_invalid) if options.frontier else rows
    if not (options.json or options.csv):
        costs = pricing.COSTS if options.price and options.columns is None else ()
        views.results(rows, options.attempts, options.columns, options.include_invalid, extra=costs)
        return
    output.banner(rows.simulated and options.columns is not None, stderr=True)
    if rows.why_empty:
        output.say(rows.why_empty, stderr=True)
    if options.json:
        output.as_json(rows.to_list(options.columns, options.include_invalid))
    else:
        output.verbatim(rows.to_csv(options.columns, options.include_invalid))


def _best_as_json(where: str, rankings: list[choosing.Ranking]) -> dict[str, Any]:
    winners = [row.to_dict() for ranking in rankings for row in ranking.by_series[:1]]
    return {
        "where": where or None,
        "best": winners[0] if winners and len(rankings) == 1 else None,
        "by_workload": winners,
        "by_series": [row.to_dict() for ranking in rankings for row in ranking.by_series],
    }


def _ranked(by_slo: Iterable[list[choosing.Ranking]]) -> list[sb.Result]:
    return [row for rankings in by_slo for ranking in rankings for row in ranking.by_series]


def best(options: Namespace) -> int:
    run = sb.Run.open(options.run)
    rows = _priced(run.results(), options.price)
    slos = choosing.searched_slos(rows) if options.where is None else [choosing.parse_condition(options.where).text]
    maximize = choosing.objective(rows, options.maximize)
    by_slo = {where: choosing.rankings(rows, where, maximize) for where in slos or [""]}
    searches = run.status(refresh=False).searches
    unranked = choosing.not_ranked(choosing.not_ruled_out(rows, options.where))
    if options.json:
        views.not_ranked(unranked, stderr=True)
        per_slo = [_best_as_json(where, rankings) for where, rankings in by_slo.items()]
        output.as_json({**per_slo[0], "maximize": maximize, "limits": per_slo, "searches": list(map(asdict, searches))})
    else:
        output.banner(rows.simulated)
        for where, rankings in by_slo.items():
            search_views.best(rows, rankings, where, maximize)
            search_views.statuses([search for search in searches if search.where == where])
        views.label_key(row.membership.label_key for row in _ranked(by_slo.values()))
        views.not_ranked(unranked)
    return 0 if all(any(ranking.by_series for ranking in rankings) for rankings in by_slo.values()) else 1


def _linked_charts(report: Path) -> list[str]:
    """Return the names of the pictures that a Markdown report links to. Other formats have no such links."""
    links = (
        re.findall(rb"^!\[.*\]\((\S+-chart-\d+\.png)\)$", report.read_bytes(), re.MULTILINE) if report.is_file() else []
    )
    return list(map(unquote, links))


def report(options: Namespace) -> None:
    out = None if options.out == "-" else options.out
    path = sb.report(
        *options.runs,
        out=out,
        format=options.format,
        columns=options.columns,
        history=options.history,
        where=options.where,
        at=options.at,
        price=options.price,
    )
    wrote = f"Wrote {path}"
    if charts := _linked_charts(path):
        wrote += f"\nIt links to charts in the same folder: {', '.join(charts)}"
    if options.json:
        output.as_json({"report": str(path)})
    elif options.out == "-" or (options.format == "md" and not options.out):
        output.verbatim(path.read_text(encoding="utf-8"))
        if options.format == "md":
            output.say(wrote, stderr=True)
    else:
        output.say(wrote)


def compare(options: Namespace) -> int:
    comparison = sb.compare(
        options.run,
        options.other,
        variants=options.variants,
        metric=options.metric,
        include_invalid=options.include_invalid,
        by=options.by,
        at=options.at,
        fail_on=options.fail_on,
    )
    if comparison.why_empty:
        raise sb.InputError(comparison.why_empty)
    if options.json:
        output.as_json(comparison.to_dict())
    else:
        comparison_views.comparison(comparison)
    return 1 if comparison.regressions else 0


def history(options: Namespace) -> None:
    timeline = sb.history(options.name, options.metric)
    if options.json:
        output.as_json(timeline.to_dict())
    else:
        comparison_views.history(timeline)


def diff(options: Namespace) -> None:
    differing = sb.diff(options.a, options.b)
    if options.json:
        return output.as_json([{"path": path, "a": a, "b": b} for path, (a, b) in differing.items()])
    output.say("\n".join(differences.in_words(differing)) or "No setting differs.")


def check(options: Namespace) -> int:
    verdicts = sb.Run.open(options.run).check(options.claims)
    if options.json:
        output.as_json([asdict(verdict) for verdict in verdicts])
    else:
        output.banner(any(verdict.simulated for verdict in verdicts))
        for verdict in verdicts:
            output.say(f"{'ok  ' if verdict.ok else 'MISS'} {verdict.claim}", "green" if verdict.ok else "red")
            output.say(f"     {verdict.message}")
    return 0 if all(verdict.ok for verdict in verdicts) else 1
