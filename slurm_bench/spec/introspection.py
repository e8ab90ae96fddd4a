"""Show a spec to `help()`, to a notebook's completion and to type checkers as its users write it.

A field accepts more than it holds: `concurrency` takes `4`, `[4, 16]` or `"4,16"`, and holds a tuple. What it accepts
is derived here from its type, or from the type's `Accepts` mark.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterable, Mapping
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from slurm_bench.spec.values import Accepts, TimeLimit

_MAPPING = "Mapping[str, Any]"
_WIDTH = 112
"""The width of a docstring's lines, which `help()` indents further."""


def _literal(values: Iterable[str]) -> str:
    return f"Literal[{', '.join(map(repr, values))}]"


def _is_model(annotation: Any) -> bool:
    return get_origin(annotation) is None and inspect.isclass(annotation) and issubclass(annotation, BaseModel)


def _model_forms(models: list[type[BaseModel]]) -> list[str]:
    """Return the forms of a choice among models: an object, a `kind` where that is enough, or a mapping."""
    complete = [model for model in models if not any(field.is_required() for field in model.model_fields.values())]
    kind_fields = [model.model_fields["kind"] for model in complete if "kind" in model.model_fields]
    kinds = [kind for field in kind_fields for kind in get_args(field.annotation)]
    return [*(model.__name__ for model in models), *([_literal(kinds)] if kinds else []), _MAPPING]


def _accepted(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        marks = [mark.annotation for mark in arguments[1:] if isinstance(mark, Accepts)]
        return marks[-1] if marks else _accepted(arguments[0])
    if origin in (Union, UnionType):
        is_choice = _is_model(arguments[0])
        forms = _model_forms(list(filter(_is_model, arguments))) if is_choice else []
        return " | ".join([*forms, *(_accepted(each) for each in arguments if not _is_model(each))])
    if origin is Literal:
        return _literal(arguments)
    if origin is tuple:
        return f"{_accepted(arguments[0])} | Sequence[{_accepted(arguments[0])}]"
    if origin is Mapping:
        return f"Mapping[str, {_accepted(arguments[1])}]"
    if _is_model(annotation):
        return " | ".join(_model_forms([annotation]))
    return {type(None): "None", Any: "Any"}.get(annotation) or annotation.__name__


def accepted_type(field: FieldInfo) -> str:
    """Return the annotation of what a caller may pass for a field, as Python source."""
    return _accepted(field.rebuild_annotation())


class _Source(str):
    """Python source, which a signature shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _shown_default(field: FieldInfo) -> Any:
    if field.is_required():
        return inspect.Parameter.empty
    return field.default.text if isinstance(field.default, TimeLimit) else field.default


def _is_fixed(name: str, field: FieldInfo) -> bool:
    """Return whether a field is a `kind` that the class itself decides, so that no caller needs to give it."""
    return name == "kind" and len(get_args(field.annotation)) == 1


def _open_fields(model: type[BaseModel]) -> dict[str, FieldInfo]:
    return {name: field for name, field in model.model_fields.items() if not _is_fixed(name, field)}


def _docstring(model: type[BaseModel]) -> str:
    """Return a model's own docstring, with the first paragraph of each field's docstring before the example."""
    text, heading, example = inspect.cleandoc(vars(model).get("__doc__") or "").partition("\n\nExample:")
    lines = []
    for name, field in _open_fields(model).items():
        meaning = " ".join((field.description or "").partition("\n\n")[0].split())
        lines += textwrap.wrap(
            f"{name}: {meaning}", _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False
        )
    fields = "\n".join(["\n\nArgs:", *lines]) if lines else ""
    return f"{text}{fields}{heading}{example}"


def own_names(names: Iterable[str]) -> list[str]:
    """Return the names of attributes without those that are private or belong to pydantic."""
    return [name for name in names if not name.startswith("_") and name not in vars(BaseModel)]


if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


class SpecType(ModelMetaclass):
    # The metaclass of all specs. Its properties are computed at first use, so they cost nothing at import.

    def __dir__(cls) -> list[str]:
        return own_names(super().__dir__())

    @property
    def __doc__(cls) -> str:  # type: ignore[override]
        return _docstring(cls)  # type: ignore[arg-type]

    @property
    def __signature__(cls) -> inspect.Signature:
        keyword = inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature(
            [
                inspect.Parameter(
                    name, keyword, default=_shown_default(field), annotation=_Source(accepted_type(field))
                )
                for name, field in _open_fields(cls).items()  # type: ignore[arg-type]
            ]
        )

    @__signature__.setter
    def __signature__(cls, _: object) -> None:
        """Ignore the signature that pydantic derives, which has the types that the fields hold."""
