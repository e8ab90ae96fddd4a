"""A benchmark: a deployment, its load, and the variations of both."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from slurm_bench.errors import FieldError, suggest
from slurm_bench.spec.base import Spec, as_override, located, plain
from slurm_bench.spec.deployment import Deployment
from slurm_bench.spec.load import FILE_SETTINGS, Accuracy, Load
from slurm_bench.spec.parsing import expressions, extends, merge, overrides, yamlio
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.profile import ProfileField
from slurm_bench.spec.search import Search
from slurm_bench.spec.values import EMPTY, Count, Frozen, Line, Seconds, Whole, listed

POINT_FIELDS = ("deployment", "load", "accuracy", "timeouts", "search", "profile")


def _axis(given: Any) -> Any:
    return as_override(listed(given))


class Timeouts(Spec):
    """How long to wait, each in seconds or as 90s, 20m or 2h.

    Example:
        sb.Timeouts(startup="20m", stall=120, job="2h")
    """

    startup: Seconds = 3600
    """From starting the servers to their first answer."""
    stall: Seconds = 600
    """With requests in flight and no token."""
    job: Seconds | None = None
    """The time limit of each deployment's job. By default the cluster's `time`."""


def _with_setting(data: dict[str, Any], path: str, value: Any) -> dict[str, Any]:
    """A benchmark's data with one dotted path set, in its variants and its sweep too."""
    field, _, rest = path.partition(".")
    if field == "sweep" and rest:
        axes = {**data.get("sweep", {}), rest: value}
        return {**data, "sweep": {axis: values for axis, values in axes.items() if values is not None}}
    if field == "variants":
        return {**data, "variants": overrides.merge_variants(data.get("variants", {}), merge.nest(path, value)[field])}
    changed = merge.apply(data, {path: value})
    if field in POINT_FIELDS and data.get("variants"):
        changed["variants"] = overrides.variants_under(data["variants"], changed, {path: value})
    if field in POINT_FIELDS and data.get("sweep"):
        changed["sweep"] = overrides.sweep_under(data["sweep"], changed, {path: value})
    return changed


class Benchmark(Spec):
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
    description: Line | None = None
    deployment: Deployment
    load: Load
    accuracy: Accuracy | None = None
    timeouts: Timeouts = Timeouts()
    search: Search | None = None
    profile: ProfileField | None = None
    variants: Annotated[
        Mapping[Line, Annotated[Mapping[str, Any], BeforeValidator(lambda given: as_override(given or {}))]], Frozen
    ] = EMPTY
    """Named overrides. A mapping merges with the rest of the benchmark, and an object replaces its counterpart."""
    sweep: Annotated[Mapping[Line, Annotated[list[Any], Field(min_length=1), BeforeValidator(_axis)]], Frozen] = EMPTY
    """Dotted paths and their values. Every combination is measured."""
    max_parallel: Count | None = None
    """The most jobs that run at once."""
    retries: Whole = 0
    """How often `wait` resubmits a point after a fault that is not the recipe's."""
    fail_fast: bool = False
    """Cancel the rest of the sweep at the first point that does not succeed."""
    pack: bool = False
    """Run deployments of the same size one after another in one allocation."""

    _source: yamlio.Source = PrivateAttr(default_factory=yamlio.Source)

    @model_validator(mode="after")
    def _check_variations(self) -> Benchmark:
        for name, variant in self.variants.items():
            for key in variant:
                if key.split(".")[0] not in POINT_FIELDS:
                    raise FieldError(("variants", name, key), f"cannot vary. {suggest(key, POINT_FIELDS)}")
        for path in self.sweep:
            if path.split(".")[0] not in POINT_FIELDS:
                raise FieldError(("sweep", path), f"must be a dotted path that starts with {', '.join(POINT_FIELDS)}.")
        for field in (*POINT_FIELDS, "variants", "sweep"):
            expressions.evaluate(plain(getattr(self, field)), None, (field,))
        for field in ("max_parallel", "retries"):
            if expressions.is_expression(getattr(self, field)):
                raise FieldError(field, "holds for the whole sweep, so it cannot be an expression.")
        return self

    @property
    def source(self) -> yamlio.Source:
        """The file and lines that this was read from, if any."""
        return self._source

    def with_(self, settings: Mapping[str, Any] | None = None, /, **fields: Any) -> Benchmark:
        """A changed copy. Keywords replace fields, and `settings` sets dotted paths.

        Both win over the benchmark's variants and sweep, as `--set` does. Variants or a sweep that are given in the
        same call are laid over the keywords. The files that the recipe named are still looked for beside it.

        Example:
            bench.with_(name="wider").with_({"deployment.decode.count": 4})
        """
        data = self.to_dict()
        for name in (name for name in POINT_FIELDS if name in fields):
            value = plain(fields[name])
            data = _with_setting(data, name, {merge.REPLACE: True, **value} if isinstance(value, dict) else value)
        data |= {name: value for name, value in fields.items() if name not in POINT_FIELDS}
        changed = self.parse(data)
        if settings:
            data = changed.to_dict()
            for path, value in as_override(settings).items():
                data = _with_setting(data, path, value)
            changed = self.parse(data)
        added = changed._data_sets() - self._data_sets()
        changed._source = yamlio.Source(folder=self._source.folder, named_later=self._source.named_later | added)
        return changed

    def _data_sets(self) -> set[str]:
        given = [value for path, value in flatten(self.to_dict()).items() if path.endswith(FILE_SETTINGS)]
        return {str(name) for value in given if value for name in listed(value)}

    @classmethod
    def from_yaml(cls, path: str | Path) -> Benchmark:
        """Read a recipe: a file, or the name of a shipped one. It is laid over those that it `extends`.

        Example:
            sb.Benchmark.from_yaml("dsr1-fp4-mi355x-disagg")
        """
        data, source = extends.read(extends.find_recipe(path))
        try:
            bench = cls.parse(data)
        except FieldError as error:
            raise located(error, source) from None
        bench._source = source
        return bench

    def to_yaml(self, path: str | Path | None = None) -> str:
        """The recipe as text, which is also written to `path` if there is one.

        Example:
            bench.to_yaml("my-recipe.yaml")
        """
        text = yamlio.dump(self.to_dict())
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text
