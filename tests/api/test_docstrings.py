"""Every public function and method documents its arguments, its result and the errors that it raises itself."""

import ast
import inspect
import re
import textwrap

import pytest

from scripts.reference import python_api


def public_functions():
    found = {}
    for name, thing in python_api.public_objects().items():
        members = [name for name in dir(thing) if python_api._is_shown(thing, name)] if inspect.isclass(thing) else []
        for each in (thing, *(getattr(thing, member) for member in members)):
            function = getattr(each, "__func__", each)
            if inspect.isfunction(function) and function.__module__.startswith("slurm_bench."):
                found.setdefault(function.__qualname__ if members else name, function)
    return found


FUNCTIONS = public_functions()


def entries(function, section):
    """Return the names that a section of the function's docstring describes, or None if there is no such section."""
    found = re.search(rf"^{section}:\n((?: +\S.*\n?)+)", inspect.getdoc(function) or "", re.MULTILINE)
    return found and re.findall(r"^    \**(\w+): \S", found[1], re.MULTILINE)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_argument_is_described_in_order(name):
    parameters = [each for each in inspect.signature(FUNCTIONS[name]).parameters if each not in ("self", "cls")]
    assert (entries(FUNCTIONS[name], "Args") or []) == parameters


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_result_is_described(name):
    has_result = inspect.signature(FUNCTIONS[name]).return_annotation not in (None, "None")
    assert has_result == (entries(FUNCTIONS[name], "(?:Returns|Yields)") is not None)


def test_a_function_that_raises_an_error_lists_errors():
    def raises(function):
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
        return any(isinstance(node, ast.Raise) and node.exc for node in nodes)

    assert [name for name, function in FUNCTIONS.items() if raises(function) and not entries(function, "Raises")] == []
