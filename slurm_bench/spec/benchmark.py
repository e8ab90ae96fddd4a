"""Define a benchmark: a deployment, its load, and the variants and sweep that vary them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from slurm_bench.errors import FieldError, suggest
from slurm_bench.spec import signatures
from slurm_bench.spec.base import FileSpec, Spec, as_override, to_plain
from slurm_bench.spec.deployment import Deployment
from slurm_bench.spec.load import FILE_SETTINGS, Accuracy, Load
from slurm_bench.spec.parsing import expressions, extends, merge, overrides, quantities, short_paths, yamlio
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.profile import ProfileField
from slurm_bench.spec.search import Search
from slurm_bench.spec.values import EMPTY, Accepts, Count, Frozen, Line, NonNegative, Seconds, wrap_in_list

POINT_FIELDS = ("deployment", "load", "accuracy", "timeouts", "search", "profile")
"""The fields of a benchmark that can differ from point to point. Variants and the sweep may set only these."""
_Variant = Annotated[Mapping[str, Any], BeforeValidator(lambda given: as_override(given or {}))]
_SweepValues = Annotated[
    list[Any], Field(min_length=1), BeforeValidator(lambda given: as_override(wrap_in_list(given)))
]


def _require_brackets(sweep: Any) -> Any:
    """Refuse `64,128` as the values of a sweep's axis. Only `load.concurrency` reads that form as a list."""
    for path, values in sweep.items() if isinstance(sweep, Mapping) else ():
        try:
            quantities.refuse_list_without_brackets(None if path == "load.concurrency" else values)
        except ValueError as error:
            raise FieldError((path,), str(error)) from None
    return sweep


class Timeouts(signatures.Timeouts, Spec, init=False):
    """A benchmark's time limits. Each is a number of seconds, or a time such as 90s, 20m or 2h.

    Example:
        sb.Timeouts(startup="20m", stall=120, job="2h")
    """

    startup: Seconds = 3600
    """How long to wait for servers that are starting to give their first response. The default is 1 hour.

    A limit from 1h to 3h, such as the default, starts anew whenever the servers make progress, up to 3 hours in all. A
    shorter or longer limit, such as 30m or 4h, is fixed. `plan` warns if the job's own time limit could come first. See
    docs/topics/startup.md#time-limits.
    """
    startup_stall: Seconds = 300
    """How long the servers' processes may stay idle during a start before the start is ended as a hang. The default is
    5 minutes. Processes that are busy without progress get longer.
    """
    stall: Seconds = 600
    """How long requests may be in flight without any token arriving, before the point fails. The default is 10 minutes.
    """
    job: Seconds | None = None
    """The Slurm time limit of each deployment's job. The default is the cluster's `time`. Unlike there, a bare number
    is seconds.
    """

    @property
    def longest_startup(self) -> float:
        """The time that a start may take if it keeps making progress. Cold weights and a JIT build exceed an hour."""
        return max(self.startup, 3 * 3600) if self.startup >= 3600 else self.startup


def _with_setting(data: dict[str, Any], path: str, value: Any) -> dict[str, Any]:
    """Return a benchmark's plain data with one dotted path set, in a way that no variant or sweep overrides."""
    field, _, rest = path.partition(".")
    if field == "sweep" and rest:
        axes = {**data.get("sweep", {}), rest: value}
        return {**data, "sweep": {axis: values for axis, values in axes.items() if values is not None}}
    if field == "variants":
        return {**data, "variants": overrides.merge_variants(data.get("variants", {}), merge.nest(path, value)[field])}
    changed = merge.apply(data, {path: value})
    if field in POINT_FIELDS and data.get("variants"):
        changed["variants"] = overrides.override_variants(data["variants"], changed, {path: value})
    if field in POINT_FIELDS and data.get("sweep"):
        changed["sweep"] = overrides.override_sweep(data["sweep"], changed, {path: value})
    return changed


class Benchmark(signatures.Benchmark, FileSpec, init=False):
    """Everything that one submission measures. A recipe is this object in YAML.

    Example:
        bench = sb.Benchmark(
            name="qwen",
            deployment=sb.Aggregated(model="Qwen/Qwen3-8B", hardware="h100", engine=sb.VLLM()),
            load=sb.Load(isl=1024, osl=128, concurrency=[1, 8, 64]),
            sweep={"deployment.workers.tp": [1, 2]},
        )
    """

    name: Line
    """The name of the benchmark. The name of each run starts with it."""
    description: Line | None = None
    """One line that says what the benchmark measures."""
    deployment: Deployment
    """The model, the engine and the workers to start. A deployment with `workers` is aggregated, and one with `prefill`
    and `decode` is disaggregated.
    """
    load: Load
    """The requests to send to the deployment."""
    accuracy: Accuracy | None = None
    """An lm-eval task to run against the same servers before they are timed. By default accuracy is not checked."""
    timeouts: Timeouts = Timeouts()
    """Time limits for the servers' startup, for stalled requests and for the whole job."""
    search: Search | None = None
    """Search for the highest load that meets an SLO, instead of measuring the fixed points of `load.concurrency`."""
    profile: ProfileField | None = None
    """Record the workers' kernels at every point. Give the profiler's name (`torch`, `nsys` or `rocprof`), or a mapping
    with its `kind` and its settings.
    """
    variants: Annotated[Mapping[Line, _Variant], Frozen] = EMPTY
    """Named overrides of the benchmark, each of which is measured, such as `{tp4: {deployment.workers.tp: 4}}`.

    A variant may set `deployment`, `load`, `accuracy`, `timeouts`, `search` and `profile`, by nested or dotted keys. A
    mapping merges with the benchmark's value, and an object such as `sb.Workers(tp=4)` replaces that value.
    """
    sweep: Annotated[
        Mapping[Line, _SweepValues], BeforeValidator(_require_brackets), Frozen, Accepts("Mapping[str, Any]")
    ] = EMPTY
    """Lists of values keyed by a dotted path, such as `{load.isl: [1k, 8k]}`. Every combination of the values is
    measured, in every variant. The sweep takes precedence over a variant.
    """
    max_parallel: Count | None = None
    """The maximum number of jobs that run at once. By default there is no limit."""
    retries: NonNegative = 0
    """How many times `wait` resubmits a point after a node failure, a preemption or a broken container runtime."""
    fail_fast: bool = False
    """Cancel the rest of the run at the first point that does not succeed."""
    pack: bool = False
    """Run deployments of the same size one after another in one Slurm job, so that they queue only once. That job's
    time limit is the sum of their `timeouts.job`.
    """

    @model_validator(mode="after")
    def _check_variations(self) -> Benchmark:
        for name, variant in self.variants.items():
            for key in variant:
                if key.split(".")[0] not in POINT_FIELDS:
                    hint = self._whole_path_hint(key) or suggest(key, POINT_FIELDS)
                    raise FieldError(("variants", name, key), f"cannot vary. {hint}")
        for path, values in self.sweep.items():
            if path.split(".")[0] not in POINT_FIELDS:
                problem = f"must be a dotted path that starts with {', '.join(POINT_FIELDS)}."
                raise FieldError(("sweep", path), f"{problem} {self._whole_path_hint(path)}")
            try:
                quantities.refuse_split_thousands(values if path.startswith("load.") else [])
            except ValueError as error:
                raise FieldError(("sweep", path), str(error)) from None
        for field in (*POINT_FIELDS, "variants", "sweep"):
            expressions.evaluate(to_plain(getattr(self, field)), names=None, path=(field,))  # Checks only the syntax.
        for field in ("max_parallel", "retries"):
            if expressions.is_expression(getattr(self, field)):
                raise FieldError(field, "holds for the whole sweep, so it cannot be an expression.")
        return self

    def _whole_path_hint(self, path: str) -> str:
        return short_paths.suggestion(path, self.deployment, type(self).model_fields)

    def with_(self, settings: Mapping[str, Any] | None = None, /, **fields: Any) -> Benchmark:
        """Return a changed copy.

        The changes take precedence over the benchmark's variants and sweep, as `--set` does. Variants or a sweep that
        are given in the same call take precedence over the keyword arguments. Files that the recipe named are still
        looked up relative to the recipe.

        Args:
            settings: Values keyed by dotted path. A mapping is merged into the current value, an object such as
                `sb.Workers(tp=4)` replaces it, and None resets it.
            **fields: New values for whole fields.

        Returns:
            The copy. The original is unchanged.

        Raises:
            InputError: A path is no field, or a value is wrong.

        Example:
            bench.with_(name="wider").with_({"deployment.decode.count": 4})
        """
        data = self.to_dict()
        for name in (name for name in POINT_FIELDS if name in fields):
            value = to_plain(fields[name])
            data = _with_setting(data, name, {merge.REPLACE: True, **value} if isinstance(value, dict) else value)
        data |= {name: value for name, value in fields.items() if name not in POINT_FIELDS}
        changed = self.parse(data)
        if settings:
            data = changed.to_dict()
            for path, value in as_override(settings).items():
                if hint := changed._whole_path_hint(path):
                    raise FieldError(path, f"is not a field. {hint}")
                data = _with_setting(data, path, value)
            changed = self.parse(data)
        added = changed._data_set_files() - self._data_set_files()
        changed._source = yamlio.Source(folder=self._source.folder, named_later=self._source.named_later | added)
        return changed

    def _data_set_files(self) -> set[str]:
        """Return the names of all prompt and trace files, including those in the variants and the sweep."""
        given = [value for path, value in flatten(self.to_dict()).items() if path.endswith(FILE_SETTINGS)]
        return {str(name) for value in given if value for name in wrap_in_list(value)}

    @classmethod
    def from_yaml(cls, path: str | Path) -> Benchmark:
        """Read a recipe, and merge it over the recipes that it `extends`.

        Args:
            path: The path of a recipe file, or the name of a shipped recipe.

        Returns:
            The benchmark.

        Raises:
            InputError: The recipe is missing or not valid. The message has the file and the line.

        Example:
            sb.Benchmark.from_yaml("dsr1-fp4-mi355x-disagg")
        """
        data, source = extends.read(extends.find_recipe(path))
        return cls._from_file(data, source)

    def to_yaml(self, path: str | Path | None = None) -> str:
        """Return the benchmark as a recipe.

        Args:
            path: A file to write the recipe to. By default nothing is written.

        Returns:
            The recipe's YAML text.

        Raises:
            OSError: The file cannot be written.

        Example:
            bench.to_yaml("my-recipe.yaml")
        """
        text = yamlio.dump(self.to_dict())
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text
