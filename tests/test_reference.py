"""The pages of docs/reference are generated from the code, and leave nothing out."""

import argparse
import re
from typing import get_args

import pytest
import yaml

import slurm_bench as sb
from scripts.reference import pages
from scripts.reference.markdown import Docstring, prose, table
from slurm_bench.cli.parser import build_parser
from slurm_bench.contract.results import ErrorKind, WarningCode
from slurm_bench.metrics.table import METRICS


def text_of(*names):
    return "".join((pages.FOLDER / name).read_text(encoding="utf-8") for name in names)


def first_cells(*names):
    """The names that have a row in a table of these pages."""
    cells = re.findall(r"^\| (.*?) \| ", text_of(*names), re.MULTILINE)
    return set(re.findall(r"`(?:sb\.)?([\w-]+)", " ".join(cells)))


@pytest.mark.parametrize("page", pages.PAGES)
def test_the_page_is_current(page):
    is_current = text_of(page) == pages.render(page)
    assert is_current, f"docs/reference/{page} is out of date. Run `{pages.COMMAND}`, and commit the result."


def test_every_metric_is_defined():
    assert first_cells("metrics.md") >= {name for name, metric in METRICS.items() if metric.definition} == set(METRICS)


def test_every_error_kind_and_warning_code_is_explained():
    kinds, _, codes = text_of("errors.md").partition("## Warnings")
    assert re.findall(r"^\| `(\w+)` ", kinds, re.MULTILINE) == list(get_args(ErrorKind))
    assert re.findall(r"^\| `(\w+)` ", codes, re.MULTILINE) == list(get_args(WarningCode))


def test_every_field_of_every_public_class_is_listed():
    fields = {field for name in sb.__all__ for field in getattr(getattr(sb, name), "model_fields", ())}
    assert fields <= first_cells("recipes.md", "cluster-files.md")


def test_every_public_name_is_listed():
    assert set(sb.__all__) - {"__version__"} <= first_cells("python.md", "errors.md")


def test_every_command_is_listed():
    (commands,) = (each.choices for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    assert re.findall(r"^### (.*)", text_of("commands.md"), re.MULTILINE) == list(commands)


def test_the_example_of_a_recipe_can_be_planned_for_the_example_of_a_cluster_file(tmp_path):
    for page in ("recipes.md", "cluster-files.md"):
        (tmp_path / f"{page}.yaml").write_text(re.search(r"```yaml\n(.*?)```", text_of(page), re.DOTALL)[1])
    assert len(sb.Cluster.load("cluster-files.md.yaml").plan("recipes.md.yaml").points) == 3


def test_a_placeholder_stays_visible_and_a_pages_path_becomes_a_link():
    written = prose("Read jobs/<job> and `<point>`.\n  See docs/topics/loads.md#the-clients.")
    assert written == r"Read jobs/\<job> and `<point>`. See [The clients](../topics/loads.md#the-clients)."


def test_a_bar_does_not_split_a_cell():
    assert table(["Flag"], [["`html|md`"]]).endswith(r"| `html\|md` |")


def test_an_argument_may_be_described_on_several_lines():
    doc = Docstring.parse("Wait.\n\nArgs:\n    timeout: How long,\n        in seconds: at most.\n    quiet: No output.")
    assert doc.entries("Args") == [("timeout", "How long, in seconds: at most."), ("quiet", "No output.")]


def recipe_examples():
    for page in ("recipes", "deployments", "loads"):
        text = (pages.FOLDER.parent / f"topics/{page}.md").read_text(encoding="utf-8")
        for number, example in enumerate(re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)):
            yield pytest.param(example, id=f"{page}-{number}")


@pytest.mark.parametrize("example", list(recipe_examples()))
def test_an_example_in_the_pages_on_recipes_can_be_planned(example, tmp_path):
    """An example that shows only a part of a recipe is completed by the recipe at the top of recipes.md."""
    whole, part = yaml.safe_load(next(recipe_examples()).values[0]), yaml.safe_load(example)
    del whole["variants"]
    (tmp_path / "example.yaml").write_text(yaml.safe_dump(part if "extends" in part else whole | part))
    assert sb.Cluster().plan("example.yaml").points
