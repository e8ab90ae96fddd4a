"""Changed copies of a spec, and what can be asked of one that holds expressions."""

from pathlib import Path

import pytest

import slurm_bench as sb
from tests.helpers.support import bench


@pytest.fixture
def recipe(tmp_path):
    """In a folder of its own, beside prompts whose name the working directory has too."""
    for folder in (tmp_path, tmp_path / "recipes"):
        folder.mkdir(exist_ok=True)
        for name in ("prompts", "other"):
            (folder / f"{name}.jsonl").write_text(f'{{"prompt": "{name} in {folder.name}"}}\n')
    bench({"load.isl": None, "load.prompts": "prompts.jsonl"}).to_yaml("recipes/r.yaml")
    return sb.Benchmark.from_yaml("recipes/r.yaml")


def prompts(recipe, **options):
    return sb.Cluster().plan(recipe, **options).points[0].load.prompts_sha256


def test_a_changed_copy_reads_the_prompts_beside_its_recipe(recipe, monkeypatch):
    beside = prompts(recipe, set={"load.prompts": "recipes/prompts.jsonl"})
    monkeypatch.chdir("home")
    copies = (recipe, recipe.with_(name="copy"), recipe.with_({"load.osl": 3}).with_(retries=1))
    assert {prompts(copy) for copy in copies} == {beside} == {prompts(recipe, set={"retries": 2})}


def test_prompts_that_a_copy_names_are_found_from_the_working_directory(recipe):
    here = prompts(recipe, set={"load.prompts": str(Path("other.jsonl").resolve())})
    assert prompts(recipe.with_({"load.prompts": "other.jsonl"}).with_(name="copy")) == here


@pytest.mark.parametrize(
    ("ask", "field"),
    [
        (lambda: sb.Workers(tp="${{ concurrency }}", dp=2).gpus, "tp"),
        (lambda: sb.Load(concurrency="${{ range(1, 4) }}").request_limit, "concurrency"),
        (lambda: sb.Load(requests="${{ 4 * concurrency }}").request_limit, "requests"),
        (lambda: sb.Load(warmup="${{ concurrency }}").warmup_requests, "warmup"),
    ],
)
def test_a_number_that_depends_on_an_expression_is_known_only_at_a_point(ask, field):
    with pytest.raises(sb.InputError, match=f"{field} is .* only at a point"):
        ask()


def test_at_a_point_it_is_known():
    recipe = bench({"deployment.workers": {"tp": "${{ concurrency }}", "dp": 2}})
    (point,) = sb.Cluster().plan(recipe).points
    assert (point.deployment.workers.gpus, point.load.request_limit, point.load.concurrency) == (4, 4, 2)
