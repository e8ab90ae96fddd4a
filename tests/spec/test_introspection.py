"""`help()` and a notebook's completion show a spec's fields with their meanings, and nothing of pydantic."""

import inspect
import json
import pydoc
import subprocess
import sys

import pytest

import slurm_bench as sb
from scripts import signatures
from slurm_bench.spec.base import Spec
from slurm_bench.spec.schema import json_schema

SPECS = [thing for name in sb.__all__ if inspect.isclass(thing := getattr(sb, name)) and issubclass(thing, Spec)]
NOTEBOOK = """
import json, sys
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_cell(sys.argv[1]).raise_error()
with provisionalcompleter():
    found = {text: [each.text for each in shell.Completer.completions(text, len(text))] for text in sys.argv[2:]}
print(json.dumps(found))
"""


def test_the_constructors_that_type_checkers_see_are_current():
    assert signatures.STUB.read_text() == signatures.render(), "Run `python -m scripts.signatures`."


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.__name__)
def test_help_shows_each_field_with_its_meaning_and_nothing_of_pydantic(spec):
    text = " ".join(pydoc.plaintext.document(spec).replace("|  ", " ").split())
    for name in inspect.signature(spec).parameters:
        assert f"{name}: {' '.join(spec.model_fields[name].description.split()[:5])}" in text
    assert set(spec.model_fields) - set(inspect.signature(spec).parameters) <= {"kind"}
    assert [word for word in ("model_dump", "model_config", "__pydantic", "__eq__") if word in text] == []


def test_help_on_a_load_is_short_and_has_the_types_that_it_accepts():
    text = pydoc.plaintext.document(sb.Load)
    assert len(text.splitlines()) < 150
    assert "concurrency: int | str | Iterable[int | str] = (1,)" in text


def test_the_schema_describes_a_section_without_repeating_its_fields():
    assert "range_ratio" not in json_schema("recipe")["$defs"]["Load"]["description"]


def completions(cell, *texts):
    """Return what Tab offers after each text, in a fresh notebook that has run one cell."""
    done = subprocess.run([sys.executable, "-c", NOTEBOOK, cell, *texts], capture_output=True, text=True, check=True)
    return json.loads(done.stdout)


@pytest.mark.slow
def test_a_fresh_notebook_completes_names_fields_and_attributes():
    expected = {
        "sb.Load(ran": "range_ratio=",
        "sb.Load(isl=1, conc": "concurrency=",
        "sb.Cluster(parti": "partition=",
        "sb.SGLang(ima": "image=",
        "sb.Wor": "Workers",
        "sb.Cluster.lo": "load",
        "sb.Load().ran": "range_ratio",
        "sb.Cluster.load().sub": "submit",
        "sb.Cluster.load().submit(bench, reh": "rehearse=",
    }
    found = completions("import slurm_bench as sb", *expected)
    assert {text: offered for text, offered in found.items() if expected[text] not in offered} == {}


@pytest.mark.slow
def test_a_notebook_completes_an_objects_fields_and_none_of_pydantics_names():
    cell = "import slurm_bench as sb; bench = sb.Benchmark.from_yaml('smollm2-cpu')"
    found = completions(cell, "bench.", "bench.load.")
    assert {"deployment", "with_", "to_yaml"} <= set(found["bench."])
    assert "range_ratio" in found["bench.load."]
    assert not {"model_dump", "model_fields"} & {*found["bench."], *found["bench.load."]}
