"""Describe the public classes and functions from their source, so that signatures appear as they are written."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeVar

import slurm_bench as sb
from scripts.reference.fields import sections_below
from scripts.reference.markdown import Docstring, blocks, code_block, link, prose, table
from slurm_bench.spec.base import FileSpec, Spec

_FIRST = ("Benchmark", "Cluster", "Plan", "Run", "Status", "Results", "Result")
"""The classes in the order in which a user meets them. All others follow."""
_INTERNAL = {
    "Spec": "parse",
    "Plan": "site api_key cost_line",
    "Fit": "merging",
    "Explanation": "queues",
    "Status": "usage_line",
    "Run": "directory refreshed",
    "Result": "point workload stored_search judged is_trusted series load_label answered_slos slos "
    "search_precision change notes remarks gpus_label lengths_label",
    "Comparison": "iso_tables gate left_out",
    "History": "only_metric table title",
}
"""The members that only slurm-bench itself uses. What the reference shows must keep working in the next release."""
_LINE_LENGTH = 100


class _Source:
    """The source of one class or function."""

    def __init__(self, thing: Any) -> None:
        self._text = textwrap.dedent(inspect.getsource(thing))
        self._globals = vars(inspect.getmodule(thing))
        self.tree: Any = ast.parse(self._text).body[0]

    def show(self, node: ast.expr) -> str:
        """Return an expression as it is written, but without the names that mean something only inside its module."""
        written = " ".join((ast.get_source_segment(self._text, node) or "").split())
        value = self._globals.get(written)
        if isinstance(value, TypeVar):
            return "Self"
        if isinstance(value, str | int | float):
            return json.dumps(value)
        return re.sub(r"\b(\w+)\.", lambda match: "" if self._is_our_module(match[1]) else match[0], written)

    def _is_our_module(self, name: str) -> bool:
        return getattr(self._globals.get(name), "__name__", "").startswith("slurm_bench.")


def _parameters(arguments: ast.arguments, source: _Source) -> Iterator[str]:
    def written(argument: ast.arg, default: ast.expr | None = None) -> str:
        annotation = f": {source.show(argument.annotation)}" if argument.annotation else ""
        return argument.arg + annotation + (f" = {source.show(default)}" if default else "")

    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    for argument, default in zip(positional, defaults, strict=True):
        if argument.arg not in ("self", "cls"):
            yield written(argument, default)
            if [argument] == arguments.posonlyargs[-1:]:
                yield "/"
    if arguments.vararg or arguments.kwonlyargs:
        yield f"*{written(arguments.vararg) if arguments.vararg else ''}"
    yield from map(written, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        yield f"**{written(arguments.kwarg)}"


def _signature(name: str, function: ast.FunctionDef, source: _Source) -> str:
    parameters = list(_parameters(function.args, source))
    result = f" -> {source.show(function.returns)}" if function.returns else ""
    line = f"{name}({', '.join(parameters)}){result}"
    if len(line) <= _LINE_LENGTH:
        return line
    return "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){result}"])


def _function(heading: str, name: str, function: ast.FunctionDef, source: _Source) -> str:
    doc = Docstring.parse(ast.get_docstring(function))
    results = [f"**{word}:** {prose(doc.sections[word])}" for word in ("Returns", "Yields") if word in doc.sections]
    return blocks(
        f"### {heading}",
        code_block("python", _signature(name, function, source)),
        doc.text,
        table(("Argument", "Meaning"), ((f"`{argument}`", text) for argument, text in doc.entries("Args"))),
        *results,
        *(f"**Raises `{error}`:** {text}" for error, text in doc.entries("Raises")),
        doc.example,
    )


def _is_decorated(function: ast.FunctionDef, *names: str) -> bool:
    return any(isinstance(each, ast.Name) and each.id in names for each in function.decorator_list)


def _documented_variables(body: list[ast.stmt]) -> Iterator[tuple[str, str]]:
    """Yield the name and docstring of each variable of a class, or attribute of `self`, that has a docstring."""
    for statement, following in pairwise(body):
        match statement, following:
            case (
                ast.AnnAssign(target=target) | ast.Assign(targets=[target, *_]),
                ast.Expr(value=ast.Constant(value=str(doc))),
            ):
                yield ast.unparse(target).removeprefix("self."), doc


def _members(heading: str, cls: type) -> tuple[list[tuple[str, str]], dict[str, str]]:
    """Return the attributes and the methods that a class defines itself. A spec's fields have their own reference."""
    source = _Source(cls)
    node = source.tree
    functions = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    attributes = [] if issubclass(cls, Spec) else list(_documented_variables(node.body))
    if "__init__" in functions:
        attributes += _documented_variables(functions["__init__"].body)
    methods = {}
    for name, function in functions.items():
        if _is_decorated(function, "property", "cached_property"):
            attributes.append((name, " ".join(Docstring.parse(ast.get_docstring(function)).paragraphs)))
        elif _is_shown(cls, name):
            owner = f"sb.{heading}" if _is_decorated(function, "classmethod") else heading.lower()
            methods[name] = _function(f"{heading}.{name}", f"{owner}.{name}", function, source)
    return [(name, text) for name, text in attributes if _is_shown(cls, name)], methods


def _is_shown(cls: type, member: str) -> bool:
    return not member.startswith("_") and member not in _INTERNAL.get(cls.__name__, "").split()


def _class(name: str, cls: type) -> str:
    doc = Docstring.parse(cls.__doc__)
    attributes = doc.entries("Attributes")
    methods: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("slurm_bench.") and base not in (Spec, FileSpec):
            own_attributes, own_methods = _members(name, base)
            attributes += own_attributes
            methods |= own_methods
    page = _field_pages().get(cls)
    return blocks(
        f"## {name}",
        doc.text,
        f"The constructor takes {link('these fields', name, page)} as keyword arguments." if page else "",
        doc.example,
        table(("Attribute", "Meaning"), ((f"`{name}`", prose(text)) for name, text in dict(attributes).items())),
        f"Methods: {', '.join(link(f'`{method}`', f'{name}.{method}') for method in methods)}." if methods else "",
        *methods.values(),
    )


def _field_pages() -> dict[type, str]:
    """Return the page that lists the fields of each spec."""
    roots: dict[type[Spec], str] = {sb.Benchmark: "recipes.md", sb.Cluster: "cluster-files.md"}
    return {spec: page for root, page in roots.items() for choices in sections_below(root) for spec in choices}


def public_objects() -> dict[str, Any]:
    """Return what `import slurm_bench` offers, by name."""
    return {name: getattr(sb, name) for name in (*_FIRST, *sorted(dir(sb))) if not name.startswith("_")}


def python() -> dict[str, str]:
    pages, public = _field_pages(), public_objects()
    functions = {name: _Source(thing) for name, thing in public.items() if inspect.isfunction(thing)}
    specs = {name: thing for name, thing in public.items() if thing in pages and name not in _FIRST}
    classes = {
        name: thing
        for name, thing in public.items()
        if name not in {*functions, *specs} and not issubclass(thing, Exception)
    }
    contents = [(link(f"`sb.{name}`", name), thing) for name, thing in classes.items()]
    contents += [(link(f"`sb.{name}()`", f"sb.{name}"), public[name]) for name in functions]
    parts = [(link(f"`sb.{name}`", name, pages[spec]), spec) for name, spec in specs.items()]

    def summaries(entries: list[tuple[str, Any]]) -> str:
        return table(
            ("Name", "Summary"), ((name, Docstring.parse(thing.__doc__).paragraphs[0]) for name, thing in entries)
        )

    return {
        "contents": summaries(contents),
        "classes": blocks(*(_class(name, cls) for name, cls in classes.items())),
        "functions": blocks(
            *(_function(f"sb.{name}", f"sb.{name}", each.tree, each) for name, each in functions.items())
        ),
        "specs": summaries(parts),
        "spec_methods": blocks(*_members("Spec", Spec)[1].values()),
    }
