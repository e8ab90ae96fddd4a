"""Define `Result`, one row of results: an attempt at a point, with its metrics and settings."""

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
from slurm_bench.plan.points import PlannedSearch, make_series_key
from slurm_bench.run.rerunning.superseding import SeriesMembership, series_membership
from slurm_bench.run.store.attempts import Attempt, describe_failed_rerun, summarise_failed_rerun
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.spec.workload import SAMPLE_FIELDS, Workload, level_of, workload_of

Item = TypeVar("Item")
Key = TypeVar("Key")
LEADING_KEYS = ("id", "variant", "concurrency", "isl", "osl", "state", "simulated", "gpus")
"""The keys of a row that come before its metrics."""
_TRAILING_KEYS = (
    *("ci95", "accuracy", "fakes", "warnings", "warning_codes", "error", "client", "requests_by_rank", "model"),
    *("hardware", "engine", "swept", "run", "job", "attempt", "parent", "reused", "rate", "search", "probe"),
    *("profiled", "profile", "label", "started", "cluster", "image", "changed", "mended_by", "window", "overloaded"),
    *("disturbances", "gpus_held", "starts", "failed_rerun", "bottleneck"),
)
_OTHER_KEYS = frozenset(LEADING_KEYS + _TRAILING_KEYS)


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="seconds")


def _image_label(deployment: Mapping[str, Any]) -> str | None:
    """Return the deployment's image. If prefill and decode have different images, return both, with prefill's first."""
    roles = ("prefill", "decode") if "prefill" in deployment else ("workers",)
    images = (deployment.get(role, {}).get("image") or deployment["engine"].get("image") for role in roles)
    return ", ".join(dict.fromkeys(filter(None, images))) or None


class Result(Mapping[str, Any]):
    """One point's metrics, by key or as attributes. A metric that was not measured is None.

    Its other keys are listed in docs/topics/results.md.

    Example:
        best = max(run.results().succeeded(), key=lambda result: result["output_tokens_per_s"])
        best.ttft_p90_ms, best.settings, best.provenance
    """

    def __init__(
        self,
        directory: RunDirectory,
        attempt: Attempt,
        membership: SeriesMembership | None = None,
        failed_rerun: Attempt | None = None,
        starts: Sequence[Result] = (),
    ) -> None:
        self.directory = directory
        self.stored_attempt = attempt
        self.rerun_that_failed = failed_rerun
        self._starts = starts
        self.membership = membership or series_membership(directory, attempt.point)
        self.point = point = directory.work[attempt.point]
        """The point or the search, as the run's manifest stores it."""
        self.stored_search = point if isinstance(point, StoredSearch) else directory.search_of(point.id)
        """The search that this row represents, or that chose this point."""
        load, deployment = point.load, directory.deployments[point.deployment_digest]
        result = attempt.result or PointResult(attempt.point, attempt.number, attempt.state, directory.simulated)
        self.caveats = result.caveats
        self.metrics: dict[str, Any] = dict.fromkeys(METRICS)
        self.metrics |= {name: value for name, value in result.metrics.items() if _is_finite(value)}
        # The attributes below are also the row's keys.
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
        self.label = self.membership.label
        self.started = timestamp(result.started_at) if result.started_at else None
        self.cluster = (attempt.job.submission if attempt.job else directory.submissions[0]).cluster.name
        self.image = _image_label(deployment)
        self.changed = dict(self.membership.changed)
        self.mended_by = self.membership.superseded_by
        self.window: str = load.get("window", "whole")
        self.overloaded = result.overloaded
        self.disturbances = result.disturbances
        self.gpus_held = result.gpus_held
        self.starts = len(starts) or 1
        self.failed_rerun = summarise_failed_rerun(failed_rerun)
        self.bottleneck = result.bottleneck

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
        lines = [
            (metric.label, show(self[name]), widths.get(name, ""), name)
            for name, metric in METRICS.items()
            if self[name] is not None
        ]
        return markup.html_card(
            f"{self.label} at {self.load_label} ({self.lengths_label}, {self.gpus_label}): {self.state}",
            *map(markup.html_text, [self.id, *self.notes]),
            markup.html_table(("metric", "", "95% interval", "name"), lines) if lines else "",
            simulated=self.simulated,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the row as `slurm-bench results --json` prints it.

        Returns:
            Every key of the row with its value, as plain data.
        """
        fields = vars(self)
        return {key: fields[key] for key in LEADING_KEYS} | self.metrics | {key: fields[key] for key in _TRAILING_KEYS}

    @property
    def is_trusted(self) -> bool:
        """Whether the row's metrics can be trusted: the point succeeded, and no profiler slowed it."""
        return self.state == "succeeded" and not self.profiled

    def judged(self, name: str) -> Any:
        """Return the value that SLOs and rankings use.

        For the latencies of an overloaded point this is None, because they only reflect how long the point ran.
        """
        return None if self.overloaded and name in LATENCY_METRICS else self[name]

    def workload(self, metrics: Collection[str] = (), fakes: Collection[str] | None = None) -> Workload:
        """Return what another point must share with this one to be ranked against it by these metrics.

        `fakes`, if given, is used in place of the fakes that the row has recorded.
        """
        return workload_of(self.point.load, self.model, fakes or self.fakes, self.simulated, metrics)

    @property
    def each_start(self) -> Sequence[Result]:
        """The rows that this row is the mean of, one for each server start. With one start, that is the row itself."""
        return self._starts or [self]

    @property
    def folder(self) -> Path:
        """The attempt's folder, with result.json, requests.jsonl and the client's own files."""
        return self.directory.paths.attempt(self.id, self.attempt)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings that the recipe gave this point, by dotted path."""
        settings = self.directory.settings_of(self.id) | {"load.concurrency": self.concurrency}
        settings.pop("load.salt", None)
        settings.pop("load.start", None)
        return settings

    @property
    def provenance(self) -> dict[str, Any]:
        """How the point was run: its commands, environment, images, versions, nodes and seed."""
        stored = self.directory.masked(files.read_json(self.folder / RESULT))
        return dict(stored.get("provenance") or {}) if isinstance(stored, dict) else {}

    @property
    def series(self) -> str:
        """The long name of the row's series: its variant and all its swept values. `label` is the short name."""
        return make_series_key(self.variant or self.directory.manifest.benchmark, self.swept)

    @property
    def load_label(self) -> str:
        """The point's concurrency, rate or trace speed, in words."""
        if "trace" in self.point.load:
            return f"trace speed {self.point.load.get('speed', 1):g}"
        return f"{self.rate:g} requests/s" if self.rate else f"concurrency {self.concurrency}"

    @property
    def is_search(self) -> bool:
        """Whether the row represents a search that has not succeeded, rather than a point."""
        return isinstance(self.point, StoredSearch)

    @cached_property
    def _trial_id(self) -> str:
        """The row's id or, if the point only repeats a search's trial with another sample size, that trial's id."""
        parent = self.directory.work.get(self.parent or "")
        if not parent or not self.directory.search_of(parent.id) or self.profiled:
            return self.id
        is_resampled = all(path.removeprefix("load.") in SAMPLE_FIELDS for path in self.changed)
        return parent.id if is_resampled and level_of(parent.load) == level_of(self.point.load) else self.id

    @property
    def answered_slos(self) -> list[str]:
        """The SLOs for which a search found this point to be the best."""
        search = self.directory.search_of(self._trial_id)
        states = self.directory.search_records[search.id].states if search else []
        return [state.where for state in states if state.answer == self._trial_id]

    @property
    def slos(self) -> list[str]:
        """The SLOs for which this point is the answer. The row of a search that has not succeeded has all its SLOs."""
        return list(self.point.search["where"]) if isinstance(self.point, StoredSearch) else self.answered_slos

    @property
    def search_precision(self) -> float:
        """The fraction by which a search's answer may fall short of the best load. It is 0 for any other point."""
        search = self.directory.search_of(self._trial_id) if self.answered_slos else None
        planned = self.directory.planned(search.id) if search else None
        return planned.search.precision if isinstance(planned, PlannedSearch) else 0

    @property
    def change(self) -> str:
        """The settings that `rerun --set` changed in this point, in words, or an empty string."""
        return " ".join(labels.words(self.changed))

    @property
    def notes(self) -> list[str]:
        """The sentences that must be shown wherever the row's metrics are: its errors, and then its remarks."""
        errors = [self.error["message"].partition("\n")[0]] if self.error else []
        if self.failed_rerun:
            errors.append(describe_failed_rerun(self.failed_rerun))
        return errors + self.remarks

    @property
    def remarks(self) -> list[str]:
        """The row's notes without its errors."""
        remarks = [f"The metrics are the mean of {self.starts} server starts."] if self.starts > 1 else []
        if self.mended_by:
            remarks.append(f"It is superseded by {self.mended_by}.")
        if self.changed:
            remarks.append(f"Run with {self.change}.")
        if self.profiled:
            remarks.append("Profiled, which slows the servers. `fetch --large` brings its traces.")
        if self["total_tokens_per_dollar"] and (self.gpus_held or 0) > self.gpus:
            remarks.append(
                f"Its cost counts the {self.gpus_held} GPUs that the job held, of which it used {self.gpus}."
            )
        remarks += [f"{fake} fakes the output." for fake in self.fakes]
        if (accuracy := self.accuracy) and accuracy["score"] is not None:
            override = f", with the override {json.dumps(accuracy['override'])}" if accuracy["override"] else ""
            remarks.append(f"{accuracy['task']} scored {accuracy['score']:.3f}{override}.")
        return [*remarks, *(["Reused from an earlier run."] if self.reused else []), *self.warnings]

    @property
    def gpus_label(self) -> str:
        """The GPU count in words, which must be shown beside any metric."""
        return markup.count(self.gpus, "GPU")

    @property
    def lengths_label(self) -> str:
        """The input and output lengths in words, which must be shown beside any metric."""
        return f"ISL {self.isl or 'varies'}, OSL {self.osl or 'varies'}"


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group items by a key. The groups are in the order of their first items."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def series_key(row: Result) -> tuple[Path, str]:
    """Return a key that is equal for the rows of one series of one run."""
    return row.directory.path, row.label


def sorted_by_load(rows: Iterable[Result]) -> list[Result]:
    return sorted(rows, key=lambda row: level_of(row.point.load))


def sorted_for_display(rows: Iterable[Result]) -> list[Result]:
    """Sort rows by series in the recipe's order, then by lengths, then by load."""
    all_series = grouped(rows, lambda row: row.label).values()
    curves = [curve for series in all_series for curve in grouped(series, lambda row: row.lengths_label).values()]
    return [row for curve in curves for row in sorted_by_load(curve)]
