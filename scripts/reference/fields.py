"""Describe the fields of recipes and cluster files, from the specs' types, defaults and docstrings."""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BeforeValidator, PlainValidator
from pydantic.fields import FieldInfo

import slurm_bench as sb
from scripts.reference.markdown import Docstring, blocks, code_list, link, prose, table
from slurm_bench.spec import values
from slurm_bench.spec.base import Spec
from slurm_bench.spec.engines import Command
from slurm_bench.stack.hardware import HARDWARE

Choices = tuple[type[Spec], ...]
"""The classes that one field accepts, such as all the engines."""
_WORDS: dict[Any, str] = {bool: "boolean", int: "integer", float: "number", str: "text"}
_FORMS: dict[str, list[Any]] = {
    "length": [values.Tokens],
    "time": [values.Seconds, values.SlurmTime],
    "share": [values.Share, values.Fraction],
    "text or list": [Command],
}
_PARSED_FORMS = {
    validator.func: word
    for word, aliases in _FORMS.items()
    for alias in aliases
    for validator in get_args(alias)
    if isinstance(validator, BeforeValidator | PlainValidator)
}
"""The words for each type that is written in a form of its own, keyed by the function that parses it."""


def _choices(annotation: Any) -> Choices:
    if get_origin(annotation) is None:
        return (annotation,) if inspect.isclass(annotation) and issubclass(annotation, Spec) else ()
    return tuple(spec for inner in get_args(annotation) for spec in _choices(inner))


def _walk(choices: Choices, path: str) -> Iterator[tuple[Choices, str]]:
    yield choices, path
    for spec in choices:
        for name, field in spec.model_fields.items():
            if inner := _choices(field.annotation):
                key = ".NAME" if get_origin(field.annotation) is Mapping else ""
                yield from _walk(inner, f"{path}.{name}{key}".lstrip("."))


def sections_below(root: type[Spec]) -> dict[Choices, list[str]]:
    """Return each section that a file may have, with the dotted paths at which it may stand."""
    paths: dict[Choices, list[str]] = {}
    for choices, path in dict.fromkeys(_walk((root,), "")):
        paths.setdefault(choices, []).append(path)
    return paths


def _heading(choices: Choices, field_name: str) -> str:
    if len(choices) == 1:
        return choices[0].__name__
    return "MoE" if field_name == "moe" else field_name.capitalize()


def _type_in_words(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        forms = (_PARSED_FORMS.get(getattr(each, "func", None)) for each in arguments[1:])  # type: ignore[arg-type]
        return next(filter(None, forms), None) or _type_in_words(arguments[0])
    if origin is Literal:
        return code_list(arguments)
    if origin is Mapping:
        return "mapping"
    if origin in (tuple, list, Sequence):
        return "list"
    if origin is not None:
        return " or ".join(dict.fromkeys(_type_in_words(each) for each in arguments if each is not type(None)))
    return _WORDS[annotation]


def _default(field: FieldInfo) -> str:
    default = field.default
    if field.is_required():
        return "required"
    if isinstance(default, Spec):
        default = getattr(default, "kind", None)
    elif isinstance(default, values.TimeLimit):
        default = default.text
    elif isinstance(default, tuple) and len(default) == 1:
        (default,) = default
    if default in (None, (), {}):
        return ""
    return f"`{default if isinstance(default, str) else json.dumps(default).removesuffix('.0')}`"


def _kind(spec: type[Spec]) -> str | None:
    """Return the `kind` that selects this class among others, if it has one."""
    field = spec.model_fields.get("kind")
    return field.default if field and len(get_args(field.annotation)) == 1 else None


def _rows(spec: type[Spec]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for name, field in spec.model_fields.items():
        if name == "kind" and _kind(spec):
            continue
        if not field.description:
            raise ValueError(f"{spec.__name__}.{name} needs a docstring, from which the reference is written.")
        if choices := _choices(field.annotation):
            heading = _heading(choices, name)
            value = (
                f"mapping of {link(heading, heading)}"
                if get_origin(field.annotation) is Mapping
                else link(heading, heading)
            )
        else:
            value = _type_in_words(field.rebuild_annotation())
        rows.append((f"`{name}`", value, _default(field), prose(field.description)))
    return rows


def _table(rows: Sequence[Sequence[str]]) -> str:
    return table(("Field", "Type", "Default", "Meaning"), rows)


def _section(choices: Choices, paths: list[str]) -> str:
    """Describe one section of a file. The fields that all of its classes share are listed once."""
    heading = f"## {_heading(choices, paths[0].rpartition('.')[2])}"
    place = f"Written under {code_list(paths)}." if paths[0] else "Written at the top level of the file."
    shared = [row for row in _rows(choices[0]) if all(row in _rows(spec) for spec in choices)]
    if len(choices) == 1:
        return blocks(heading, Docstring.parse(choices[0].__doc__).text, place, _table(shared))
    names = [link(f"`{_kind(spec)}`" if _kind(spec) else spec.__name__, spec.__name__) for spec in choices]
    parts = [heading, f"{place} It is one of {', '.join(names)}.{' All have these fields:' if shared else ''}"]
    parts.append(_table(shared))
    for spec in choices:
        kind = f"`kind: {_kind(spec)}`. " if _kind(spec) else ""
        own = [row for row in _rows(spec) if row not in shared]
        parts += [f"### {spec.__name__}", kind + Docstring.parse(spec.__doc__).text, _table(own)]
    return blocks(*parts)


def describe_file(root: type[Spec]) -> dict[str, str]:
    sections = sections_below(root)
    headings = [_heading(choices, paths[0].rpartition(".")[2]) for choices, paths in sections.items()]
    return {
        "contents": " · ".join(link(heading, heading) for heading in headings),
        "sections": blocks(*(_section(choices, paths) for choices, paths in sections.items())),
    }


def recipes() -> dict[str, str]:
    return describe_file(sb.Benchmark)


def cluster_files() -> dict[str, str]:
    rows = [
        (f"`{name}`", gpu.vendor, gpu.architecture or "", f"{gpu.memory_gb:g}", str(gpu.gpus_per_node), gpu.cpu)
        for name, gpu in HARDWARE.items()
        if gpu.memory_gb
    ]
    header = ("Type", "Vendor", "Architecture", "Memory (GB)", "GPUs per node", "CPU")
    return {**describe_file(sb.Cluster), "gpu_types": table(header, rows)}
