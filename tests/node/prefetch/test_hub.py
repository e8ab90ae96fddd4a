"""Our downloader, against a stand-in for Hugging Face on loopback."""

import subprocess
from types import SimpleNamespace

import pytest

from slurm_bench.common.faults import Fault
from slurm_bench.contract.prefetch import Needs, Weights
from slurm_bench.node.prefetch import hub as downloader
from slurm_bench.node.prefetch.cache import Cache
from slurm_bench.node.prefetch.hub import Repository
from tests.helpers.stand_ins import hub
from tests.helpers.support import tool


@pytest.fixture
def server():
    with hub.on_loopback() as server:
        yield server


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The downloader's pauses, which take no time."""
    asked = []
    monkeypatch.setattr(downloader, "time", SimpleNamespace(sleep=asked.append))
    return asked


def download(server, tmp_path):
    env = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": "hunter2"}
    repository = Repository(Weights("org/model", "main", {}, True), env)
    repository.download(repository.look_up())
    return {path.name: path.read_bytes() for path in (repository.folder / "snapshots" / hub.COMMIT).iterdir()}


@pytest.mark.needs("model")
def test_one_format_is_downloaded_where_hugging_faces_own_library_finds_it(server, tmp_path):
    assert download(server, tmp_path) == hub.WANTED
    find = "from huggingface_hub import hf_hub_download as find; print(find('org/model', 'model.safetensors'))"
    env = {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "1"}
    found = subprocess.check_output([tool("model/bin/python"), "-c", find], env=env, text=True).strip()
    assert found.endswith(f"snapshots/{hub.COMMIT}/model.safetensors")


def test_the_token_goes_to_the_hub_and_not_to_the_host_of_large_files(server, tmp_path):
    download(server, tmp_path)
    assert {(path == "/large", "Authorization" in headers) for _, path, headers in server.asked} == {
        (True, False),
        (False, True),
    }


def test_a_cut_download_goes_on_and_a_garbled_one_starts_again(server, tmp_path):
    server.trouble = ["cut", "garble"]
    assert download(server, tmp_path) == hub.WANTED
    half = len(hub.WANTED["model.safetensors"]) // 2
    assert [headers.get("Range") for _, path, headers in server.asked if path == "/large"] == [
        None,
        f"bytes={half}-{2 * half - 1}",
        None,
    ]


def test_weights_that_never_arrive_whole_are_not_in_the_cache(server, tmp_path):
    server.trouble = ["garble"] * 9
    with pytest.raises(Fault, match="checksum is wrong"):
        download(server, tmp_path)
    assert not list(tmp_path.glob("hf/hub/*/refs/*")) and not list(tmp_path.rglob("model.safetensors"))


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (429, {"Retry-After": 20}, [21, 21, 21]),
        (429, {"RateLimit": '"resolvers";r=0;t=200'}, [201, 201, 201]),
        (429, {"Retry-After": 86400}, [600, 600, 600]),
        (503, {"RateLimit": '"resolvers";r=90;t=200'}, [1, 2, 4]),
        (503, {"Retry-After": "Wed, 21 Oct 2026 07:28:00 GMT"}, [1, 2, 4]),
    ],
)
@pytest.mark.parametrize("path", ["/large", f"/org/model/resolve/{hub.COMMIT}/config.json"])
def test_a_busy_server_gets_the_pause_that_it_asks_for(server, tmp_path, pauses, path, status, headers, expected):
    server.refusals[path] = [(status, headers)] * 3
    assert download(server, tmp_path) == hub.WANTED
    assert pauses == expected


def test_a_server_that_stays_busy_is_given_up(server, tmp_path):
    server.refusals["/large"] = [(503, {})] * 99
    with pytest.raises(Fault, match="HTTP Error 503"):
        download(server, tmp_path)


def test_cuts_that_made_progress_use_up_no_tries(server, tmp_path):
    server.trouble = ["cut"] * 15
    assert download(server, tmp_path) == hub.WANTED


def test_a_large_file_is_asked_for_in_bounded_ranges(server, tmp_path, monkeypatch, pauses):
    server.most_bytes = 300_000
    monkeypatch.setattr(downloader, "_RANGE_BYTES", server.most_bytes)
    assert download(server, tmp_path) == hub.WANTED
    assert not pauses


def test_a_rate_limit_on_the_lookup_does_not_leave_the_download_to_the_gpu_job(server, tmp_path, pauses):
    server.refusals["/api/models/org/model/revision/main"] = [(429, {"Retry-After": 9})] * 3
    cache = Cache(tmp_path, {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf")})
    missing = cache.find_missing(Needs(weights=[Weights("org/model", "main", {}, True)]), job_may_differ=False).missing
    assert [finding.ok for finding in cache.fetch(missing, print, has_store=False)] == [True]
    assert pauses == [10]
