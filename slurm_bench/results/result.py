"""One row of results: an attempt at a point."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from slurm_bench import markup
from slurm_bench.common import files
from slurm_bench.contract import wire
from slurm_bench.contract.paths import RESULT
from slurm_bench.contract.results import PointResult, show
from slurm_bench.plan import labels
from slurm_bench.plan.points import series_of
from slurm_bench.run.rerunning.superseding import Place, place_of
from slurm_bench.run.store.attempts import Attempt, failure_in_words, summary_of_failure
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.spec.metrics import LATENCY_METRICS, METRICS
from slurm_bench.spec.workload import SAMPLE_SIZE, Workload, level_of, workload_of

Key = TypeVar("Key")


def _is_figure(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")


def _image_of(deployment: Mapping[str, Any]) -> str | None:
    """Prefill's and then decode's, where they differ."""
    roles = ("prefill", "decode") if "prefill" in deployment else ("workers",)
    images = (deployment.get(role, {}).get("image") or deployment["engine"].get("image") for role in roles)
    return ", ".join(dict.fromkeys(filter(None, images))) or None


class Result(Mapping[str, Any]):
    """A point's figures, by key or as attributes. A figure that was not measured is None.

    Example:
        best = max(run.results().succeeded(), key=lambda result: result.output_tokens_per_s)
        best["ttft_p90_ms"], best.settings, best.provenance
    """

    def __init__(
        self,
        directory: RunDirectory,
        attempt: Attempt,
        place: Place | None = None,
        failed_rerun: Attempt | None = None,
        starts: Sequence[Result] = (),
    ) -> None:
        self.directory = directory
        self.attempt_made = attempt
        self.rerun_that_failed = failed_rerun
        self._starts = starts
        self.place = place = place or place_of(directory, attempt.point)
        self.point = point = directory.points[attempt.point]
        load, deployment = point["load"], directory.deployments[point["servers"]]
        result = attempt.result or PointResult(attempt.point, attempt.number, attempt.state, directory.simulated)
        self._row: dict[str, Any] = {
            "id": attempt.point,
            "variant": point["variant"],
            "concurrency": load.get("concurrency", [1])[0],
            "isl": load.get("isl"),
            "osl": load.get("osl"),
            "state": attempt.state,
            "simulated": directory.simulated,
            "gpus": sum(point["gpus"].values()),
            **dict.fromkeys(METRICS),
            **{name: value for name, value in result.metrics.items() if _is_figure(value)},
            "ci95": {name: value for name, value in result.ci95.items() if _is_figure(value)},
            "accuracy": wire.encode(result.accuracy),
            "fakes": result.fakes,
            "warnings": result.warnings,
            "error": wire.encode(attempt.error),
            "client": result.client,
            "requests_by_rank": result.requests_by_rank,
            "model": deployment["model"],
            "hardware": deployment["hardware"],
            "engine": deployment["engine"]["kind"],
            "swept": point["swept"],
            "run": directory.name,
            "job": attempt.job.name if attempt.job else None,
            "attempt": attempt.number,
            "parent": point["parent"],
            "reused": attempt.job is None,
            "rate": load.get("rate"),
            "search": attempt.point if point.get("search") else directory.found_by.get(attempt.point),
            "probe": attempt.point in directory.probes,
            "profiled": bool(point.get("profile")),
            "profile": wire.encode(result.profile),
            "label": place.label,
            "started": timestamp(result.started_at) if result.started_at else None,
            "cluster": (attempt.job.submission if attempt.job else directory.submissions[0]).cluster.name,
            "image": _image_of(deployment),
            "changed": dict(place.changed),
            "mended_by": place.mended_by,
            "window": load.get("window", "whole"),
            "overloaded": result.overloaded,
            "disturbances": result.disturbances,
            "gpus_held": result.gpus_held,
            "starts": len(starts) or 1,
            "failed_rerun": summary_of_failure(failed_rerun),
        }

    def __getitem__(self, key: str) -> Any:
        return self._row[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["_row"][name]
        except KeyError:
            raise AttributeError(f"a result has no {name}") from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._row]

    def __repr__(self) -> str:
        return f"Result({self['id']}, {self['state']}{', simulated' if self['simulated'] else ''})"

    def _repr_html_(self) -> str:
        widths = {name: f"± {show(width)}" for name, width in self["ci95"].items()}
        figures = [
            (about.label, show(self[name]), widths.get(name, ""), name)
            for name, about in METRICS.items()
            if self[name] is not None
        ]
        return markup.html_card(
            f"{self['label']} at {self.load} ({self.shape}, {self.size}): {self['state']}",
            *map(markup.html_text, [self["id"], *self.notes]),
            markup.html_table(("figure", "", "95% interval", "name"), figures) if figures else "",
            simulated=self["simulated"],
        )

    def to_dict(self) -> dict[str, Any]:
        """One row of `slurm-bench results --json`."""
        return self._row.copy()

    @property
    def is_trusted(self) -> bool:
        """Whether its figures stand: it succeeded, and no profiler slowed it."""
        return self["state"] == "succeeded" and not self["profiled"]

    def judged(self, name: str) -> Any:
        """A key's value for a limit or a ranking. An overloaded point's latencies only say how long it ran."""
        return None if self["overloaded"] and name in LATENCY_METRICS else self[name]

    def workload(self, metrics: Collection[str] = (), fakes: Collection[str] | None = None) -> Workload:
        """What a point must share with this one to be ranked against it by these metrics."""
        return workload_of(self.point["load"], self["model"], fakes or self["fakes"], self["simulated"], metrics)

    @property
    def each_start(self) -> Sequence[Result]:
        """The rows whose mean it is, one for each server start. A point of one start gives only itself."""
        return self._starts or [self]

    @property
    def folder(self) -> Path:
        """The attempt's folder, with result.json, requests.jsonl and the client's own files."""
        return self.directory.paths.attempt(self["id"], self["attempt"])

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What the recipe set, by dotted path."""
        settings = self.directory.settings_of(self["id"]) | {"load.concurrency": self["concurrency"]}
        settings.pop("load.salt", None)
        settings.pop("load.start", None)
        return settings

    @property
    def provenance(self) -> dict[str, Any]:
        """Commands, environment, images, versions, nodes and seed."""
        stored = self.directory.masked(files.read_json(self.folder / RESULT))
        return dict(stored.get("provenance") or {}) if isinstance(stored, dict) else {}

    @property
    def series(self) -> str:
        """Its variant, and all that the sweep set. `label` is the short form."""
        return series_of(self["variant"] or self.directory.manifest["benchmark"], self["swept"])

    @property
    def load(self) -> str:
        """Its concurrency, its rate or the speed of its trace, in words."""
        if "trace" in self.point["load"]:
            return f"trace speed {self.point['load'].get('speed', 1):g}"
        return f"{self['rate']:g} requests/s" if self["rate"] else f"concurrency {self['concurrency']}"

    @cached_property
    def _answer(self) -> str:
        """The point that a search made, if this one only measures that point again with a larger sample."""
        parent = self.directory.points.get(self["parent"])
        if not parent or parent["id"] not in self.directory.found_by or self["profiled"]:
            return str(self["id"])
        is_resampled = all(path.removeprefix("load.") in SAMPLE_SIZE for path in self["changed"])
        return str(
            parent["id"] if is_resampled and level_of(parent["load"]) == level_of(self.point["load"]) else self["id"]
        )

    @property
    def limits(self) -> list[str]:
        """The limits of a search that it is the answer to."""
        record = self.directory.searches.get(self.directory.found_by.get(self._answer, ""))
        return [standing.where for standing in record.standings if standing.answer == self._answer] if record else []

    @property
    def questions(self) -> list[str]:
        """The limits that it answers. The row of a search that has not succeeded stands for all of its limits."""
        return list(self.point["search"]["where"]) if self["search"] == self["id"] else self.limits

    @property
    def search_precision(self) -> float:
        """The share by which a search's answer may fall short of the best load; 0 for any other point."""
        search = self.limits and self.directory.point(self.directory.found_by[self._answer]).search
        return search.precision if search else 0

    @property
    def is_an_extra(self) -> bool:
        """Whether `rerun --set` added it to what the recipe planned, and it stands for no planned point."""
        return bool(self["parent"]) and not self.place.mends and not self.limits

    @property
    def change(self) -> str:
        """What `rerun --set` changed in it, if anything."""
        return " ".join(labels.words(self["changed"]))

    @property
    def notes(self) -> list[str]:
        """What must be said wherever its figures are shown."""
        said = [self["error"]["message"].partition("\n")[0]] if self["error"] else []
        if self["failed_rerun"]:
            said.append(failure_in_words(self["failed_rerun"]))
        return said + self.remarks

    @property
    def remarks(self) -> list[str]:
        """Its notes, without those of errors."""
        said = [f"The figures are the mean of {self['starts']} server starts."] if self["starts"] > 1 else []
        if self["mended_by"]:
            said.append(f"It is mended by {self['mended_by']}.")
        if self["changed"]:
            said.append(f"Run with {self.change}.")
        if self["profiled"]:
            said.append("Profiled, which slows the servers. `fetch --large` brings its traces.")
        if self["total_tokens_per_dollar"] and (self["gpus_held"] or 0) > self["gpus"]:
            said.append(
                f"Its cost counts the {self['gpus_held']} GPUs that the job held, of which it used {self['gpus']}."
            )
        said += [f"{fake} fakes the output." for fake in self["fakes"]]
        if (accuracy := self["accuracy"]) and accuracy["score"] is not None:
            override = f", with the override {json.dumps(accuracy['override'])}" if accuracy["override"] else ""
            said.append(f"{accuracy['task']} scored {accuracy['score']:.3f}{override}.")
        return [*said, *(["Reused from an earlier run."] if self["reused"] else []), *self["warnings"]]

    @property
    def size(self) -> str:
        """The GPU count that must stand beside any figure."""
        return markup.count(self["gpus"], "GPU")

    @property
    def shape(self) -> str:
        """The lengths that must stand beside any figure."""
        return f"ISL {self['isl'] or 'varies'}, OSL {self['osl'] or 'varies'}"


def grouped(rows: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    """In the order of each group's first row."""
    groups: dict[Key, list[Result]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def by_load(rows: Iterable[Result]) -> list[Result]:
    return sorted(rows, key=lambda row: level_of(row.point["load"]))


def in_order(rows: Iterable[Result]) -> list[Result]:
    """By series as the recipe has them, then by lengths, then by load."""
    series = grouped(rows, lambda row: row["label"]).values()
    return [row for own in series for line in grouped(own, lambda row: row.shape).values() for row in by_load(line)]
