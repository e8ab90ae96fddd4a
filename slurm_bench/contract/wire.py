"""This module converts dataclasses to JSON values, and converts them back by their type annotations."""

import dataclasses
from collections.abc import Callable, Iterable
from enum import EnumMeta
from functools import cache
from typing import Any, Generic, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")
Decoder = Callable[[Any], Any]
_SCALARS = (str, int, float, bool, type(None))


class Message:
    """A dataclass that is sent to another program, which identifies it by the name of its class."""

    def to_wire(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, "fields": encode(self)}


class Request(Message, Generic[T]):
    """A message whose response is a `T`."""

    def read_response(self, data: Any) -> T:
        """Decode the JSON value of the response to this request."""
        (base,) = type(self).__orig_bases__  # type: ignore[attr-defined]
        return cast(T, _decoder(get_args(base)[0])(data))


def read_message(data: dict[str, Any], kinds: Iterable[type]) -> Any:
    """Decode what `Message.to_wire` returned, for a message of one of these classes."""
    by_name = {kind.__name__: kind for kind in kinds}
    return decode(by_name[data["kind"]], data["fields"])


class StoredAs(str):
    """A field's JSON key, given in `Annotated` where released run directories use another key than the field's name."""


def encode(value: Any) -> Any:
    """Turn dataclasses, at any depth, into the values that `json.dumps` takes."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    return {key: encode(getattr(value, name)) for key, name in _names_by_key(value.__class__).items()}


@cache
def _names_by_key(kind: Any) -> dict[str, str]:
    """Return the field names of a dataclass, keyed by their JSON keys."""
    hints = get_type_hints(kind, include_extras=True)
    names = (field.name for field in dataclasses.fields(kind))
    return {str(getattr(hints[name], "__metadata__", [name])[0]): name for name in names}


def decode(kind: type[T], data: Any) -> T:
    """Build a `kind` from JSON values, and ignore unknown keys. Raise `ValueError` if the data has another shape."""
    try:
        return cast(T, _decoder(kind)(data))  # type: ignore[arg-type]
    except (TypeError, AttributeError, KeyError) as error:
        raise ValueError(f"not a {kind.__name__}: {error}") from None


def _unchanged(data: Any) -> Any:
    return data


@cache
def _decoder(kind: Any) -> Decoder:
    """Return the function that converts JSON values to the type `kind`."""
    if dataclasses.is_dataclass(kind):
        return _dataclass_decoder(kind)
    if isinstance(kind, EnumMeta):
        return kind
    origin = get_origin(kind)
    parts = [_decoder(part) for part in get_args(kind)] if origin in (Union, list, dict) else []
    if all(part is _unchanged for part in parts):
        return _unchanged
    if origin is list:
        return lambda data: [parts[0](item) for item in data]
    if origin is dict:
        return lambda data: {key: parts[1](item) for key, item in data.items()}
    if type(None) in get_args(kind):
        return lambda data: None if data is None else parts[0](data)
    # In a union of dataclasses, the default of the field `kind` tells the classes apart.
    by_kind = {member.kind: part for member, part in zip(get_args(kind), parts)}
    return lambda data: by_kind[data["kind"]](data)


def _dataclass_decoder(kind: Any) -> Decoder:
    hints = get_type_hints(kind)
    names = _names_by_key(kind)
    nested = {name: _decoder(hints[name]) for name in names.values() if _decoder(hints[name]) is not _unchanged}

    def decode_fields(data: Any) -> Any:
        fields = {names[key]: value for key, value in data.items() if key in names}
        for name in nested.keys() & fields.keys():
            fields[name] = nested[name](fields[name])
        return kind(**fields)

    return decode_fields
