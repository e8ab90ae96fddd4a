"""One row of results: an attempt at a point."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from slurm_bench import markup
from slurm_bench.common import files
from slurm_bench.contract import wire
from slurm_bench.contract.manifest import StoredSearch
from slurm_bench.contract.paths import RESULT
from slurm_bench.contract.results import PointResult, show
from slurm_bench.metrics.table import LATENCY_METRICS, METRICS
from slurm_bench.plan import labels
from slurm_bench.plan.points import PlannedSearch, series_of
from slurm_bench.run.rerunning.superseding import SeriesMembership, membership_of
from slurm_bench.run.store.attempts import Attempt, failure_in_words, summary_of_failure
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.spec.workload import SAMPLE_SIZE, Workload, level_of, workload_of

Key = TypeVar("Key")
LEADING_KEYS = ("id", "variant", "concurrency", "isl", "osl", "state", "simulated", "gpus")
"""The keys of a row that come before its metrics."""
_TRAILING_KEYS = (
    *("ci95", "accuracy", "fakes", "warnings", "warning_codes", "error", "client", "requests_by_rank", "model"),
    *("hardware", "engine", "swept", "run", "job", "attempt", "parent", "reused", "rate", "search", "probe"),
    *("profiled", "profile", "label", "started", "cluster", "image", "changed", "mended_by", "window", "overloaded"),
    *("disturbances", "gpus_held", "starts", "failed_rerun"),
)
_OTHER_KEYS = frozenset(LEADING_KEYS + _TRAILING_KEYS)


def _is_finite(value: float | None) -> bool:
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
        place: SeriesMembership | None = None,
        failed_rerun: Attempt | None = None,
        starts: Sequence[Result] = (),
    ) -> None:
        self.directory = directory
        self.stored_attempt = attempt
        self.rerun_that_failed = failed_rerun
        self._starts = starts
        self.membership = place = place or membership_of(directory, attempt.point)
        self.point = point = directory.work[attempt.point]
        """The point or the search as the run's record has it."""
        self.stored_search = point if isinstance(point, StoredSearch) else directory.search_of(point.id)
        """The search that this row stands for, or that chose this point."""
        load, deployment = point.load, directory.deployments[point.deployment_digest]
        result = attempt.result or PointResult(attempt.point, attempt.number, attempt.state, directory.simulated)
        self.caveats = result.caveats
        self.metrics: dict[str, Any] = dict.fromkeys(METRICS)
        self.metrics |= {name: value for name, value in result.metrics.items() if _is_finite(value)}
        # The attributes below are also the row's keys. docs/results.md describes each one.
        self.id = attempt.point
        self.variant = point.variant
        self.concurrency = point.concurrency
        self.isl: int | None = load.get("isl")
        self.osl: int | None = load.get("osl")
        self.state = attempt.state
        self.simulated = directory.simulated
        self.gpus = sum(point.gpus.values())
        self.ci95 = {name: value for name, value in result.ci95.items() if _is_finite(value)}
        self.accuracy: dict[str, Any] | None = wire.encode(result.accuracy)
        self.fakes = result.fakes
        self.warnings = result.warnings
        self.warning_codes = result.warning_codes
        self.error: dict[str, Any] | None = wire.encode(attempt.error)
        self.client = result.client
        self.requests_by_rank = result.requests_by_rank
        self.model: str = deployment["model"]
        self.hardware: str = deployment["hardware"]
        self.engine: str = deployment["engine"]["kind"]
        self.swept = point.swept
        self.run = directory.name
        self.job = attempt.job.name if attempt.job else None
        self.attempt = attempt.number
        self.parent = point.parent
        self.reused = attempt.job is None
        self.rate: float | None = load.get("rate")
        self.search = self.stored_search.id if self.stored_search else None
        self.probe = attempt.point in directory.probes
        self.profiled = bool(point.profile)
        self.profile: dict[str, Any] | None = wire.encode(result.profile)
        self.label = place.label
        self.started = timestamp(result.started_at) if result.started_at else None
        self.cluster = (attempt.job.submission if attempt.job else directory.submissions[0]).cluster.name
        self.image = _image_of(deployment)
        self.changed = dict(place.changed)
        self.mended_by = place.superseded_by
        self.window: str = load.get("window", "whole")
        self.overloaded = result.overloaded
        self.disturbances = result.disturbances
        self.gpus_held = result.gpus_held
        self.starts = len(starts) or 1
        self.failed_rerun = summary_of_failure(failed_rerun)

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key] if key in _OTHER_KEYS else self.metrics[key]

    def __iter__(self) -> Iterator[str]:
        return chain(LEADING_KEYS, self.metrics, _TRAILING_KEYS)

    def __len__(self) -> int:
        return len(_OTHER_KEYS) + len(self.metrics)

    def __getattr__(self, name: str) -> float | None:
        try:
            value: float | None = vars(self)["metrics"][name]
        except KeyError:
            raise AttributeError(f"a result has no {name}") from None
        return value

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.metrics]

    def __repr__(self) -> str:
        return f"Result({self.id}, {self.state}{', simulated' if self.simulated else ''})"

    def _repr_html_(self) -> str:
        widths = {name: f"± {show(width)}" for name, width in self["ci95"].items()}
        figures = [
            (about.label, show(self[name]), widths.get(name, ""), name)
            for name, about in METRICS.items()
            if self[name] is not None
        ]
        return markup.html_card(
            f"{self.label} at {self.load_label} ({self.lengths_label}, {self.gpus_label}): {self.state}",
            *map(markup.html_text, [self.id, *self.notes]),
            markup.html_table(("metric", "", "95% interval", "name"), figures) if figures else "",
            simulated=self.simulated,
        )

    def to_dict(self) -> dict[str, Any]:
        """One row of `slurm-bench results --json`."""
        fields = vars(self)
        return {key: fields[key] for key in LEADING_KEYS} | self.metrics | {key: fields[key] for key in _TRAILING_KEYS}

    @property
    def is_trusted(self) -> bool:
        """Whether its figures stand: it succeeded, and no profiler slowed it."""
        return self.state == "succeeded" and not self.profiled

    def judged(self, name: str) -> Any:
        """A key's value for a limit or a ranking. An overloaded point's latencies only say how long it ran."""
        return None if self.overloaded and name in LATENCY_METRICS else self[name]

    def workload(self, metrics: Collection[str] = (), fakes: Collection[str] | None = None) -> Workload:
        """What a point must share with this one to be ranked against it by these metrics."""
        return workload_of(self.point.load, self.model, fakes or self.fakes, self.simulated, metrics)

    @property
    def each_start(self) -> Sequence[Result]:
        """The rows whose mean it is, one for each server start. A point of one start gives only itself."""
        return self._starts or [self]

    @property
    def folder(self) -> Path:
        """The attempt's folder, with result.json, requests.jsonl and the client's own files."""
        return self.directory.paths.attempt(self.id, self.attempt)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What the recipe set, by dotted path."""
        settings = self.directory.settings_of(self.id) | {"load.concurrency": self.concurrency}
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
        return series_of(self.variant or self.directory.manifest.benchmark, self.swept)

    @property
    def load_label(self) -> str:
        """Its concurrency, its rate or the speed of its trace, in words."""
        if "trace" in self.point.load:
            return f"trace speed {self.point.load.get('speed', 1):g}"
        return f"{self.rate:g} requests/s" if self.rate else f"concurrency {self.concurrency}"

    @property
    def is_search(self) -> bool:
        """Whether the row stands for a search that has not succeeded, and not for a point."""
        return isinstance(self.point, StoredSearch)

    @cached_property
    def _trial_id(self) -> str:
        """The row's own id, or the id of the search's trial that this point only measures with a larger sample."""
        parent = self.directory.work.get(self.parent or "")
        if not parent or not self.directory.search_of(parent.id) or self.profiled:
            return self.id
        is_resampled = all(path.removeprefix("load.") in SAMPLE_SIZE for path in self.changed)
        return parent.id if is_resampled and level_of(parent.load) == level_of(self.point.load) else self.id

    @property
    def answered_slos(self) -> list[str]:
        """The SLOs for which a search found this point to be the best."""
        search = self.directory.search_of(self._trial_id)
        states = self.directory.search_records[search.id].states if search else []
        return [state.where for state in states if state.answer == self._trial_id]

    @property
    def slos(self) -> list[str]:
        """The limits that it answers. The row of a search that has not succeeded stands for all of its limits."""
        return list(self.point.search["where"]) if isinstance(self.point, StoredSearch) else self.answered_slos

    @property
    def search_precision(self) -> float:
        """The share by which a search's answer may fall short of the best load; 0 for any other point."""
        search = self.directory.search_of(self._trial_id) if self.answered_slos else None
        planned = self.directory.planned(search.id) if search else None
        return planned.search.precision if isinstance(planned, PlannedSearch) else 0

    @property
    def is_an_extra(self) -> bool:
        """Whether `rerun --set` added it to what the recipe planned, and it stands for no planned point."""
        return bool(self.parent) and not self.membership.supersedes_error and not self.answered_slos

    @property
    def change(self) -> str:
        """What `rerun --set` changed in it, if anything."""
        return " ".join(labels.words(self.changed))

    @property
    def notes(self) -> list[str]:
        """What must be said wherever its figures are shown."""
        said = [self.error["message"].partition("\n")[0]] if self.error else []
        if self.failed_rerun:
            said.append(failure_in_words(self.failed_rerun))
        return said + self.remarks

    @property
    def remarks(self) -> list[str]:
        """Its notes, without those of errors."""
        said = [f"The metrics are the mean of {self.starts} server starts."] if self.starts > 1 else []
        if self.mended_by:
            said.append(f"It is superseded by {self.mended_by}.")
        if self.changed:
            said.append(f"Run with {self.change}.")
        if self.profiled:
            said.append("Profiled, which slows the servers. `fetch --large` brings its traces.")
        if self["total_tokens_per_dollar"] and (self.gpus_held or 0) > self.gpus:
            said.append(f"Its cost counts the {self.gpus_held} GPUs that the job held, of which it used {self.gpus}.")
        said += [f"{fake} fakes the output." for fake in self.fakes]
        if (accuracy := self.accuracy) and accuracy["score"] is not None:
            override = f", with the override {json.dumps(accuracy['override'])}" if accuracy["override"] else ""
            said.append(f"{accuracy['task']} scored {accuracy['score']:.3f}{override}.")
        return [*said, *(["Reused from an earlier run."] if self.reused else []), *self.warnings]

    @property
    def gpus_label(self) -> str:
        """The GPU count that must stand beside any figure."""
        return markup.count(self.gpus, "GPU")

    @property
    def lengths_label(self) -> str:
        """The lengths that must stand beside any figure."""
        return f"ISL {self.isl or 'varies'}, OSL {self.osl or 'varies'}"


def grouped(rows: Iterable[Result], key: Callable[[Result], Key]) -> dict[Key, list[Result]]:
    """In the order of each group's first row."""
    groups: dict[Key, list[Result]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def by_load(rows: Iterable[Result]) -> list[Result]:
    return sorted(rows, key=lambda row: level_of(row.point.load))


def in_order(rows: Iterable[Result]) -> list[Result]:
    """By series as the recipe has them, then by lengths, then by load."""
    series = grouped(rows, lambda row: row.label).values()
    return [
        row for own in series for line in grouped(own, lambda row: row.lengths_label).values() for row in by_load(line)
    ]
