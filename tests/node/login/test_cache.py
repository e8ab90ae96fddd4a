"""What `cache` lists, and what pruning deletes and keeps."""

import os
import time
from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.common import cache_usage, files
from slurm_bench.contract.processes import FoundImage
from tests.helpers.support import bench, cli, events, eventually

MODEL = "huggingface/hub/models--org--big-model"
ARCHIVE = f"images/sha256-{'a' * 64}.tar"
ONE_OF_EACH = {
    f"{MODEL}/blobs/1": ("weights", "org/big-model"),
    "images/org-engine-1-0123abcd.sqsh": ("image", "org-engine-1"),
    "images/aarch64/org-engine-2-0123abcd.sif": ("image", "org-engine-2"),
    f"homes/mi355x-{'b' * 16}/decode-0/kernel.so": ("kernels", f"mi355x-{'b' * 16}"),
    "tools/vllm-router-0.1.15-x86_64/installed": ("tool", "vllm-router-0.1.15"),
    f"packages/ai-dynamo-1.6.1-{'c' * 16}/x.py": ("tool", "ai-dynamo-1.6.1"),
    f"inputs/{'d' * 64}.jsonl": ("data_set", "d" * 12),
}


@pytest.fixture
def cluster(tmp_path):
    return sb.Cluster.load("local").with_(workdir=str(tmp_path / "work"))


@pytest.fixture
def cache(cluster):
    return Path(cluster.workdir, "cache")


def put(cache, name, days_ago=40, size=10):
    path = cache / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x" * size)
    for each in (path, *path.parents[: len(Path(name).parts) - 1]):
        os.utime(each, (time.time() - days_ago * 86400,) * 2)
    return path


def test_each_kind_of_entry_is_listed_with_its_size_and_nothing_is_deleted(cluster, cache):
    paths = [put(cache, name, size=100 - rank) for rank, name in enumerate(ONE_OF_EACH)]
    entries = cluster.cache().entries
    assert [(entry.kind, entry.name) for entry in entries] == list(ONE_OF_EACH.values())
    assert [entry.bytes for entry in entries] == list(range(100, 93, -1))
    assert all(map(Path.exists, paths))


def test_a_listing_does_not_count_as_a_use(cluster, cache):
    paths = [put(cache, name) for name in ONE_OF_EACH]
    cluster.cache()
    assert all(entry.removed for entry in cluster.cache(prune="30d").entries)
    assert not any(map(Path.exists, paths))


def test_an_old_download_that_was_used_lately_is_kept(cluster, cache):
    blob = put(cache, f"{MODEL}/blobs/1")
    cache_usage.record_use(cache / MODEL, cache)
    cluster.cache(prune="30d")
    assert blob.exists()


def test_the_users_own_files_and_a_linked_cache_survive_pruning_everything(cluster, cache, tmp_path):
    own = [put(cache, name) for name in ("images/mine.sqsh", "images/mine.tar", "notes.txt", "tools/my-script")]
    own.append(put(tmp_path / "shared", "hub/models--org--model/blobs/1"))
    (cache / "huggingface").symlink_to(tmp_path / "shared")
    assert cluster.cache(prune="0").entries == []
    assert all(map(Path.exists, own))


@pytest.mark.parametrize(
    ("found", "name", "removed"),
    [
        (FoundImage(digest=f"org/engine@sha256:{'e' * 64}", id=f"sha256:{'a' * 64}"), "org/engine", True),
        (FoundImage(id=f"sha256:{'a' * 64}", own_tag="org/engine:mine"), "org/engine:mine", False),
    ],
)
def test_a_saved_image_is_pruned_only_if_a_registry_has_it(cluster, cache, found, name, removed):
    archive = put(cache, ARCHIVE)
    files.write(cache / "images/org-engine-0123abcd.json", found)
    (entry,) = cluster.cache(prune="30d").entries
    assert (entry.name, entry.removed, archive.exists()) == (name, removed, not removed)


def test_weights_that_the_cluster_file_names_are_kept(cluster, cache):
    config = put(cache, f"{MODEL}/snapshots/1/config.json")
    (entry,) = cluster.with_(models={"big": str(config.parent)}).cache(prune="30d").entries
    assert entry.kept_because == "the cluster file names it" and config.exists()


def test_a_pruned_package_is_installed_again_by_the_next_prefetch(cluster, cache):
    put(cache, f"packages/ai-dynamo-1.6.1-{'c' * 16}/x.py")
    completion_mark = put(cache, "trials/0123")
    cluster.cache(prune="30d")
    assert not completion_mark.exists()


@pytest.mark.parametrize("age", ["30", 30, "3m", "a month", "-1d", ""])
def test_an_age_that_could_be_misread_is_refused_and_deletes_nothing(cluster, cache, age):
    blob = put(cache, f"{MODEL}/blobs/1")
    with pytest.raises(sb.InputError, match="such as 30d"):
        cluster.cache(prune=age)
    assert blob.exists()


def test_a_workdir_that_does_not_exist_yet_has_an_empty_cache(cluster):
    assert cluster.cache(prune="0").entries == [] and not Path(cluster.workdir).exists()


@pytest.mark.slow
def test_what_an_unfinished_job_may_need_is_kept_until_the_job_ends(cluster, cache):
    recent, old = put(cache, f"{MODEL}/blobs/1", days_ago=0.5), put(cache, "images/old-0123abcd.sqsh")
    run = cluster.submit(bench({"load.osl": 100_000}), rehearse=True)
    eventually(lambda: events(run.path, "started"))
    Path("site.yaml").write_text(f"scheduler: local\nworkdir: {cluster.workdir}")
    said = " ".join(cli("cache", "--cluster=site.yaml", "--prune=0").ok().out.split())
    run.cancel()
    assert "Kept org/big-model, because a job that is queued or running may need it." in said
    assert recent.exists() and not old.exists()
    run.wait(60, progress=False)
    cluster.cache(prune="0")
    assert not recent.exists()
