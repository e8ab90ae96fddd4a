"""Logs are read in blocks. These tests make the blocks small, so that lines and secrets fall across their ends."""

import itertools
import json
import re
import shutil

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import slurm_bench as sb
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.tracking import logs
from tests.helpers.support import RELEASED, cli

LOG = "jobs/leaky/logs/worker-0.log"
BLOCK = 200


@pytest.fixture
def run(monkeypatch):
    """A run of an earlier release, which wrote its secrets into its files."""
    monkeypatch.setattr(logs.LocalLog, "block_bytes", BLOCK)
    monkeypatch.setattr(logs, "_FIRST_BLOCK_BYTES", 7)
    monkeypatch.setattr(logs, "_LONGEST_SECRET_BYTES", 50)
    return sb.Run.open(shutil.copytree(RELEASED / "format-5-secrets", "run"))


def shown(run, lines=None):
    return run.logs("leaky/worker-0", lines).get(LOG, "")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(["\n", "\r", "\r\n", "word ", "é€𝄞" * 30]), max_size=40), st.integers(0, 12))
def test_the_last_lines_are_exactly_those_asked_for(run, pieces, lines):
    (run.path / LOG).write_bytes((text := "".join(pieces)).encode())
    assert shown(run, lines) == "".join(text.splitlines(keepends=True)[-lines:])


@pytest.mark.parametrize("filler", ["\n", " ", "."])
def test_a_secret_is_masked_wherever_a_block_ends(run, filler):
    stored = max(RunDirectory(run.path).stored_secrets.values(), key=len)
    for secret, offset in itertools.product([stored, "hf_" + "aB3" * 12], range(BLOCK - 95, BLOCK + 5, 3)):
        (run.path / LOG).write_text(filler * offset + secret + filler * BLOCK)
        assert shown(run) == filler * offset + "[secret]" + filler * BLOCK


def test_following_holds_back_a_secret_that_is_half_written(run):
    directory = RunDirectory(run.path)
    line = f"token {max(directory.stored_secrets.values(), key=len)}\n"
    follower, texts = logs.Follower(directory, "leaky/worker-0", None), []
    for written in range(len(line) + 1):
        (run.path / LOG).write_text(line[:written])
        texts += follower.read_new_text(to_the_end=False)
    assert texts == [(LOG, "token [secret]\n")]


def test_json_holds_each_log_whole(run):
    (run.path / LOG).write_text(text := 'a "line"\n' * 150_000)
    assert json.loads(cli("logs", run.path, "-n", 0, "--json").ok().out)[LOG] == text


def test_a_negative_number_of_lines_is_refused(run):
    with pytest.raises(sb.InputError, match=re.escape("cannot be -1. Give a positive number, or 0 for all")):
        run.logs(lines=-1)
