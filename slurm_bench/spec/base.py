"""Define the base class of all specs, and the conversions of a spec to plain data.

A spec is a frozen pydantic model of something that the user describes. Plain data is what YAML or JSON can hold: dicts,
lists and scalars.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError, WrapValidator, model_validator

from slurm_bench import markup
from slurm_bench.errors import FieldError, FieldPath, InputError, UnknownField, dotted, suggest
from slurm_bench.spec import introspection, secrets
from slurm_bench.spec.parsing import merge, quantities, yamlio
from slurm_bench.spec.values import TimeLimit

S = TypeVar("S", bound="Spec")
F = TypeVar("F", bound="FileSpec")
_SECTIONS = ("deployment", "load", "accuracy", "timeouts", "search", "profile")
"""The sections of a recipe whose fields can be swept."""
DEFAULT_KIND = "default"
"""The kind of a model that stands for whichever kind the planner chooses. A mapping without a `kind` gets it."""


class Spec(BaseModel, metaclass=introspection.SpecType):
    """A frozen model that refuses unknown fields, and reports a mistake as a `FieldError` with the field's path."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, protected_namespaces=(), use_attribute_docstrings=True
    )
    _section: ClassVar[str] = ""
    """Where a recipe usually has this spec, such as `load`. A message uses it to spell out a field's whole path."""

    def __init_subclass__(cls, init: bool = True) -> None:
        """Accept `init=False`, which is meant for type checkers. `signatures` explains it."""

    def __dir__(self) -> list[str]:
        return introspection.own_names(super().__dir__())

    if not TYPE_CHECKING:  # Type checkers take the constructor from `signatures`.

        def __init__(self, /, **fields: Any) -> None:
            """Check the fields. A wrong one raises `InputError`, which names it."""
            try:
                super().__init__(**fields)
            except ValidationError as error:
                raise _first_field_error(error, type(self)) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, data: Any) -> Any:
        if isinstance(data, Spec):
            return data
        fields = _defaults(cls)
        if not isinstance(data, Mapping):
            raise ValueError(f"must be a mapping with the fields {', '.join(fields)}.")
        for key in data:
            if key not in fields:
                raise UnknownField((key,), f"is not a field. {suggest(key, fields)}")
        # `args:` with nothing after it is null in YAML, and means that nothing was given.
        return {key: value for key, value in data.items() if value is not None}

    @classmethod
    def parse(cls: type[S], data: Any, at: FieldPath = ()) -> S:
        """Build the spec from plain data, such as a section of a recipe.

        Args:
            data: A mapping of the spec's fields.
            at: The path of `data` in its recipe, which an error puts before the field's name.

        Returns:
            The spec.

        Raises:
            InputError: A key is no field, or a value is wrong.
        """
        if isinstance(data, cls):
            return data
        if not isinstance(data, Mapping):
            raise FieldError(at, f"must be a mapping with the fields {', '.join(cls.model_fields)}.")
        try:
            return cls(**{str(key): value for key, value in data.items()})
        except FieldError as error:
            raise _moved(error, at) from None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that were given explicitly.

        Returns:
            Plain data in the form that a recipe uses.
        """
        return self._dump_fields([name for name in _defaults(type(self)) if name in self.model_fields_set], to_plain)

    def _dump_fields(self, names: list[str], convert: Callable[[Any], Any]) -> dict[str, Any]:
        """Return the named fields, each passed through `convert`, and any others that parsing the result needs."""
        kept = {*names, "kind"}
        return {name: convert(getattr(self, name)) for name in _defaults(type(self)) if name in kept}

    def with_(self: S, settings: Mapping[str, Any] | None = None, /, **fields: Any) -> S:
        """Return a changed copy.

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
        return self.parse(merge.apply({**self.to_dict(), **to_plain(fields)}, as_override(settings or {})))

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        """Yield the fields that were given explicitly, with their secrets redacted."""
        for name, default in _defaults(type(self)).items():
            is_named_by_class = name == "kind" and getattr(self, name) == default
            if name in self.model_fields_set and not is_named_by_class:
                value = getattr(self, name)
                shown = value if isinstance(value, Spec) else secrets.redact_secrets(to_plain(value), name)
                yield name, value if shown is value or shown == to_plain(value) else shown

    def _repr_html_(self) -> str:
        shown = yamlio.dump(secrets.redact_secrets(self.to_dict()))
        return markup.html_card(type(self).__name__, markup.html_text(shown, "pre"))


class FileSpec(Spec):
    """A spec that can be read from a file, and remembers the file so that errors can name a line."""

    _source: yamlio.Source = PrivateAttr(default_factory=yamlio.Source)

    @property
    def source(self) -> yamlio.Source:
        """The file that this spec was read from, if any, and the line of each field."""
        return self._source

    @classmethod
    def _from_file(cls: type[F], data: Any, source: yamlio.Source) -> F:
        try:
            spec = cls.parse(data)
        except FieldError as error:
            raise with_location(error, source) from None
        spec._source = source
        return spec


@cache
def _defaults(model: type[Spec]) -> dict[str, Any]:
    return {name: field.default for name, field in model.model_fields.items()}


def _as_data(value: Any, convert_spec: Callable[[Spec], dict[str, Any]]) -> Any:
    if isinstance(value, TimeLimit):
        return value.text
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Spec):
        return convert_spec(value)
    if isinstance(value, Mapping):
        return {key: _as_data(item, convert_spec) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_data(item, convert_spec) for item in value]
    return quantities.from_python(value)


def to_plain(value: Any) -> Any:
    """Convert a value to plain data. Each spec in it becomes a dict of the fields that were given explicitly."""
    return _as_data(value, lambda spec: spec.to_dict())


def as_override(value: Any) -> Any:
    """Convert a value to plain data for merging into a recipe. Each spec in it is marked to replace, not to merge."""
    return _as_data(value, lambda spec: {merge.REPLACE: True, **spec.to_dict()})


def canonical(spec: Spec) -> dict[str, Any]:
    """Return the fields that differ from their defaults, whether or not they were given explicitly.

    Equal specs have equal canonical forms however they were written, so point ids and manifests use this form.
    """
    names = [name for name, default in _defaults(type(spec)).items() if getattr(spec, name) != default]
    return spec._dump_fields(names, lambda value: _as_data(value, canonical))


def omitted_defaults(spec: Spec) -> dict[str, Any]:
    """Return the default values that `canonical` omits.

    They are stored with the canonical form, so that it keeps its meaning if a later release changes a default.
    """
    omitted: dict[str, Any] = {}
    for name, default in _defaults(type(spec)).items():
        value = getattr(spec, name)
        if isinstance(value, Spec):
            omitted[name] = omitted_defaults(value)
        elif isinstance(value, Mapping) and any(isinstance(item, Spec) for item in value.values()):
            omitted[name] = {key: omitted_defaults(item) for key, item in value.items()}
        elif value is not None and (name == "kind" or value == default):
            omitted[name] = to_plain(value)
    return omitted


def by_kind(*models: type[Spec]) -> dict[str, type[Spec]]:
    """Return the models keyed by the default of their `kind` field."""
    return {model.model_fields["kind"].default: model for model in models}


def one_of(*models: type[Spec]) -> WrapValidator:
    return one_of_kinds(by_kind(*models))


def one_of_kinds(kinds: Mapping[str, type[Spec]]) -> WrapValidator:
    """Return a validator that picks a field's model by its `kind`. `mori` is short for `{kind: mori}`.

    `kinds` is read at each validation, so a kind that is added later is accepted too.
    """

    def choose(value: Any, _: object) -> Any:
        if isinstance(value, tuple(kinds.values())):
            return value
        data = {"kind": value} if isinstance(value, str) else value
        if not isinstance(data, Mapping):
            raise ValueError(f"must be one of {', '.join(kinds)}, or a mapping with that as its kind.")
        if data.get("kind") is None and DEFAULT_KIND in kinds:
            data = {**data, "kind": DEFAULT_KIND}
        if "kind" not in data:
            raise ValueError(f"needs a kind. Choose from: {', '.join(kinds)}.")
        kind = str(data["kind"]).lower().replace("_", "-")
        if kind not in kinds:
            at = () if isinstance(value, str) else ("kind",)
            raise FieldError(at, f'cannot be "{data["kind"]}". {suggest(kind, kinds)}')
        return kinds[kind].parse({**data, "kind": kind})

    return WrapValidator(choose)


class NeedsSweep(FieldError):
    """A field that takes one value was given several. The message has the sweep to write in their place."""

    def __init__(self, path: FieldPath, values: list[Any], section: str) -> None:
        self.values, self.section = values, section
        is_whole = path[0] in _SECTIONS
        axis = dotted(path if is_whole else (section, *path))
        listed = f"[{', '.join(json.dumps(to_plain(value), default=str) for value in values)}]"
        sweep = (
            "To measure each, sweep it:\n"
            f"  in a command: --set 'sweep.{axis}={listed}'\n"
            f"  in a recipe:  sweep: {{{axis}: {listed}}}\n"
            f'  in Python:    sweep={{"{axis}": {listed}}}'
        )
        super().__init__(path, "takes one value, not several. " + (sweep if is_whole or section else "Choose one."))


def _moved(error: FieldError, outer: FieldPath, section: str = "") -> FieldError:
    """Return the error of a spec that lies at the path `outer`. `section` is that of the spec around it, if any."""
    if isinstance(error, NeedsSweep):
        return NeedsSweep((*outer, *error.path), error.values, section if outer else error.section)
    return FieldError((*outer, *error.path), error.problem)


def _first_field_error(error: ValidationError, model: type[Spec]) -> FieldError:
    """Translate the first of pydantic's errors into a `FieldError` with a message for the user."""
    details, section = error.errors()[0], model._section
    path = tuple(part for part in details["loc"] if part != "[key]")
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, FieldError):
        return _moved(cause, path, section)
    if isinstance(cause, quantities.SeveralValues) and cause.values and isinstance(path[-1], str):
        return NeedsSweep(path, cause.values, section)
    takes_one = details["type"] in ("string_type", "literal_error", "bool_type") and len(path) == 1
    if takes_one and isinstance(details["input"], list | tuple) and details["input"]:
        return NeedsSweep(path, list(details["input"]), section)
    if cause is not None:
        return FieldError(path, str(cause))
    if details["type"] == "missing":
        return FieldError(path, "is missing. Add it.")
    expected = _EXPECTED.get(details["type"]) or details["msg"].removeprefix("Input should be ").split(", unable")[0]
    return FieldError(path, f"must be {expected}, not {str(to_plain(details['input']))[:60]!r}.")


_EXPECTED = {
    **dict.fromkeys(("int_parsing", "int_type", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_parsing", "float_type"), "a number"),
    **dict.fromkeys(("bool_parsing", "bool_type"), "true or false"),
    **dict.fromkeys(("dict_type", "mapping_type", "model_type"), "a mapping of name: value"),
    **dict.fromkeys(("tuple_type", "list_type"), "a list"),
    "string_type": "text",
    "too_short": "a list with at least one value",
}
"""What a value should have been, in the words of our messages, keyed by the type of pydantic's error."""


def with_location(error: FieldError, source: yamlio.Source, variant: str | None = None) -> InputError:
    """Return the error with the file and line of its field in front, and the variant's name at the end."""
    within = f" (variant {variant})" if variant else ""
    return InputError(f"{source.locate(error.path, variant)}{error}{within}")
