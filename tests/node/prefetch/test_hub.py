"""Our downloader, against a stand-in for Hugging Face on loopback."""

import subprocess

import pytest

from slurm_bench.common.faults import Fault
from slurm_bench.contract.prefetch import Weights
from slurm_bench.node.prefetch.hub import Repository
from tests.helpers.stand_ins import hub
from tests.helpers.support import tool


@pytest.fixture
def server():
    with hub.on_loopback() as server:
        yield server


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
        f"bytes={half}-",
        None,
    ]


def test_weights_that_never_arrive_whole_are_not_in_the_cache(server, tmp_path):
    server.trouble = ["garble"] * 9
    with pytest.raises(Fault, match="checksum is wrong"):
        download(server, tmp_path)
    assert not list(tmp_path.glob("hf/hub/*/refs/*")) and not list(tmp_path.rglob("model.safetensors"))
