"""Only the files that a run wrote are deleted or replaced."""

import os
import shutil
import time
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.common.run_files import inventory
from slurm_bench.contract.paths import RunPaths
from tests.helpers.support import RELEASED, bench


def released(name="format-5"):
    return sb.Run.open(shutil.copytree(RELEASED / name, "run"))


def plant(root, names):
    """The files are newer than any of the run's."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("mine")
        os.utime(root / name, (time.time() + 60,) * 2)


def left_in(root):
    return sorted(inventory.walk(root, ""))


@pytest.mark.parametrize("name", sorted(path.name for path in RELEASED.glob("format-*")))
def test_a_run_of_an_earlier_release_is_removed_whole(name):
    run = released(name)
    run.remove()
    assert not run.path.exists(), run.kept


def test_a_users_file_is_kept_in_every_folder_of_a_run():
    run = released()
    folders = [path.relative_to(run.path) for path in run.path.rglob("*") if path.is_dir()]
    theirs = [f"{folder}/notes.txt" for folder in folders]
    theirs += ["report.html", "stop-1", "stop-2-servers.sh", "code/train.py", "reruns/notes.json", "inputs/a.jsonl"]
    plant(run.path, theirs)
    run.remove()
    assert left_in(run.path) == sorted(run.kept[str(run.path)]) == sorted(theirs)


def test_a_report_is_not_written_over_a_record_of_the_run():
    run = released()
    for record in (run.path / "manifest.json", next(run.path.glob("points/*/*/result.json"))):
        before = record.read_bytes()
        with pytest.raises(sb.InputError, match="the run's own records"):
            sb.report(run, out=record, format="html")
        assert record.read_bytes() == before


def test_an_inventory_tells_an_old_file_of_the_users_from_an_engines():
    run = released()
    job = RunPaths(run.path).job(next(iter(run.directory.jobs)))
    plant(job.folder, ["accuracy/0/samples.json"])
    inventory.write(job)
    plant(job.folder, ["accuracy/0/mine.json"])
    os.utime(job.folder / "accuracy/0/mine.json", (0, 0))
    run.remove()
    assert left_in(run.path) == [f"jobs/{job.name}/accuracy/0/mine.json"]


@pytest.mark.parametrize("moved", ["points", "jobs", "jobs/*/logs", "points/*/attempt-1"])
def test_a_link_is_kept_with_what_it_leads_to_and_does_not_stop_the_removal(moved):
    run = released()
    link = next(run.path.glob(moved))
    target = link.rename(Path("other disk").resolve())
    link.symlink_to(target)
    before = left_in(target)
    run.remove()
    assert left_in(target) == before and left_in(run.path) == [str(link.relative_to(run.path))]


def test_a_report_replaces_only_an_unedited_one_of_ours():
    run = released()
    first = sb.report(run)
    assert sb.report(run) == first
    first.write_text("edited")
    assert sb.report(run).name == "report-2.html"
    run.remove()
    assert left_in(run.path) == ["report.html"] and first.read_text() == "edited"


@pytest.mark.parametrize("name", ["", " "])
def test_an_empty_name_does_not_mean_the_current_folder(monkeypatch, name):
    monkeypatch.chdir(released().path)
    with pytest.raises(sb.InputError, match="name is empty"):
        sb.Run.open(name)


@pytest.mark.parametrize("name", ["jobs/small/plan.json", "reruns/0002.json", "points"])
def test_a_run_is_not_written_over_a_users_file(name):
    plant(Path("project"), [name])
    with pytest.raises(sb.InputError, match="Choose another --out"):
        sb.Cluster.load("local").submit(bench(), rehearse=True, out="project")
    assert left_in(Path("project")) == [name]
