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

shell, found = InteractiveShell.instance(), {}
for cell, texts in json.loads(sys.argv[1]).items():
    shell.run_cell(cell).raise_error()
    with provisionalcompleter():
        found |= {text: [each.text for each in shell.Completer.completions(text, len(text))] for text in texts}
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


@pytest.mark.slow
def test_a_fresh_notebook_completes_names_fields_and_attributes_and_none_of_pydantics():
    after_the_import = {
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
    of_an_object = {"bench.": "with_", "bench.load.": "range_ratio"}
    cells = {
        "import slurm_bench as sb": after_the_import,
        "bench = sb.Benchmark.from_yaml('smollm2-cpu')": of_an_object,
    }
    done = subprocess.run([sys.executable, "-c", NOTEBOOK, json.dumps(cells)], capture_output=True, check=True)
    found = json.loads(done.stdout)
    assert {
        text: found[text] for text, word in (after_the_import | of_an_object).items() if word not in found[text]
    } == {}
    assert not {"model_dump", "model_fields"} & {*found["bench."], *found["bench.load."]}
