"""Holds a point's profile to the traces that a real engine wrote."""

import gzip
import json

import pytest

from tests.helpers.engines.rig import LAYERS

STEPS = 3


def assert_the_profile_is_that_of_its_traces(user, run, profile):
    assert [role["role"] for role in profile["roles"]] == ["prefill", "decode"]
    assert not list(run.rglob("*.trace.json*"))
    user.cli("fetch", run, "--large").ok()
    for role in profile["roles"]:
        (path,) = run.glob(f"points/*/attempt-1/traces/{role['worker']}/*.trace.json.gz")
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        products = [event for event in events if event["name"] == "aten::mm"]
        longest = role["kernels"][0]
        assert (longest["name"], longest["calls"]) == ("aten::mm", len(products))
        assert longest["ms"] == pytest.approx(sum(event["dur"] for event in products) / 1000, rel=0.05)
        assert 2 <= len(products) // (4 * LAYERS) <= 5, f"{role['role']} recorded {len(products)} products"
