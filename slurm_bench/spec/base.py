"""What all specs share: they are frozen, refuse unknown fields by name, and turn back into plain data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, WrapValidator, model_validator

from slurm_bench import markup
from slurm_bench.errors import FieldError, FieldPath, InputError, UnknownField, suggest
from slurm_bench.spec import secrets
from slurm_bench.spec.parsing import merge, yamlio
from slurm_bench.spec.values import TimeLimit

S = TypeVar("S", bound="Spec")


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, use_attribute_docstrings=True)

    if not TYPE_CHECKING:  # Editors keep the signature that they derive from the fields.

        def __init__(self, /, **fields: Any) -> None:
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise next(_problems(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        fields = _defaults(cls)
        for key in data:
            if key not in fields:
                raise UnknownField((key,), f"is not a field. {suggest(key, fields)}")
        # `args:` with nothing after it is null in YAML, and means that nothing was given.
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def parse(cls: type[S], data: Any, at: FieldPath = ()) -> S:
        """Build the spec from plain data. A mistake is a `FieldError` whose path starts with `at`."""
        if isinstance(data, cls):
            return data
        if not isinstance(data, Mapping):
            raise FieldError(at, f"must be a mapping with the fields {', '.join(cls.model_fields)}.")
        try:
            return cls(**{str(key): value for key, value in data.items()})
        except FieldError as error:
            raise FieldError((*at, *error.path), error.problem) from None

    def to_dict(self) -> dict[str, Any]:
        """The fields that were given, as plain data in the form that a recipe holds."""
        return self._written([name for name in _defaults(type(self)) if name in self.model_fields_set], plain)

    def _written(self, names: list[str], convert: Callable[[Any], Any]) -> dict[str, Any]:
        """These fields as plain data, with any others that are needed to read the data back."""
        return {name: convert(getattr(self, name)) for name in _defaults(type(self)) if name in names or name == "kind"}

    def with_(self: S, settings: Mapping[str, Any] | None = None, /, **fields: Any) -> S:
        """A changed copy. Keywords replace fields, and `settings` sets dotted paths.

        In `settings` a mapping merges with what is there, and an object takes its place.

        Example:
            bench.with_(name="wider").with_({"deployment.decode.count": 4})
        """
        return self.parse(merge.apply({**self.to_dict(), **plain(fields)}, as_override(settings or {})))

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        for name, default in _defaults(type(self)).items():
            is_named_by_class = name == "kind" and getattr(self, name) == default
            if name in self.model_fields_set and not is_named_by_class:
                value = getattr(self, name)
                shown = value if isinstance(value, Spec) else secrets.hidden(plain(value), name)
                yield name, value if shown is value or shown == plain(value) else shown

    def _repr_html_(self) -> str:
        shown = yamlio.dump(secrets.hidden(self.to_dict()))
        return markup.html_card(type(self).__name__, markup.html_text(shown, "pre"))


@cache
def _defaults(model: type[Spec]) -> dict[str, Any]:
    return {name: field.default for name, field in model.model_fields.items()}


def _as_data(value: Any, of_spec: Callable[[Spec], dict[str, Any]]) -> Any:
    if isinstance(value, TimeLimit):
        return value.text
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Spec):
        return of_spec(value)
    if isinstance(value, Mapping):
        return {key: _as_data(item, of_spec) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_data(item, of_spec) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def plain(value: Any) -> Any:
    """Plain data, in which each spec is the fields that were given."""
    return _as_data(value, lambda spec: spec.to_dict())


def as_override(value: Any) -> Any:
    """Plain data to lay over a recipe. Each spec in it is marked to replace what is below it."""
    return _as_data(value, lambda spec: {merge.REPLACE: True, **spec.to_dict()})


def canonical(spec: Spec) -> dict[str, Any]:
    """The fields that differ from their defaults, whether or not they were given.

    Equal specs have equal canonical forms however they were written, so point ids and manifests are made from this.
    """
    names = [name for name, default in _defaults(type(spec)).items() if getattr(spec, name) != default]
    return spec._written(names, lambda value: _as_data(value, canonical))


def left_out(spec: Spec) -> dict[str, Any]:
    """The defaults that `canonical` leaves out. Laid under it, they keep its meaning should a default ever change."""
    found: dict[str, Any] = {}
    for name, default in _defaults(type(spec)).items():
        value = getattr(spec, name)
        if isinstance(value, Spec):
            found[name] = left_out(value)
        elif isinstance(value, Mapping) and any(isinstance(item, Spec) for item in value.values()):
            found[name] = {key: left_out(item) for key, item in value.items()}
        elif value is not None and (name == "kind" or value == default):
            found[name] = plain(value)
    return found


def by_kind(*models: type[Spec]) -> dict[str, type[Spec]]:
    return {model.model_fields["kind"].default: model for model in models}


def one_of(*models: type[Spec]) -> WrapValidator:
    return one_in(by_kind(*models))


def one_in(kinds: Mapping[str, type[Spec]]) -> WrapValidator:
    """A field that holds one of several kinds: `mori` is short for `{kind: mori}`."""

    def choose(value: Any, _: object) -> Any:
        if isinstance(value, tuple(kinds.values())):
            return value
        data = {"kind": value} if isinstance(value, str) else value
        if not isinstance(data, Mapping):
            raise ValueError(f"must be one of {', '.join(kinds)}, or a mapping with that as its kind.")
        if "kind" not in data:
            raise ValueError(f"needs a kind. Choose from: {', '.join(kinds)}.")
        kind = str(data["kind"]).lower().replace("_", "-")
        if kind not in kinds:
            at = () if isinstance(value, str) else ("kind",)
            raise FieldError(at, f'cannot be "{data["kind"]}". {suggest(kind, kinds)}')
        return kinds[kind].parse({**data, "kind": kind})

    return WrapValidator(choose)


def _problems(error: ValidationError) -> Iterator[FieldError]:
    for item in error.errors():
        path = tuple(part for part in item["loc"] if part != "[key]")
        cause = item.get("ctx", {}).get("error")
        if isinstance(cause, FieldError):
            yield FieldError((*path, *cause.path), cause.problem)
        elif cause is not None:
            yield FieldError(path, str(cause))
        elif item["type"] == "missing":
            yield FieldError(path, "is missing. Add it.")
        else:
            wanted = _WANTED.get(item["type"]) or item["msg"].removeprefix("Input should be ").split(", unable")[0]
            yield FieldError(path, f"must be {wanted}, not {str(plain(item['input']))[:60]!r}.")


_WANTED = {
    **dict.fromkeys(("int_parsing", "int_type", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_parsing", "float_type"), "a number"),
    **dict.fromkeys(("bool_parsing", "bool_type"), "true or false"),
    **dict.fromkeys(("dict_type", "mapping_type", "model_type"), "a mapping of name: value"),
    **dict.fromkeys(("tuple_type", "list_type"), "a list"),
    "string_type": "text",
    "too_short": "a list with at least one value",
}


def located(error: FieldError, source: yamlio.Source, variant: str | None = None) -> InputError:
    within = f" (variant {variant})" if variant else ""
    return InputError(f"{source.locate(error.path, variant)}{error}{within}")
