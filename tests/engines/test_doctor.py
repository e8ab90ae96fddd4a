"""`doctor --deep` and `plan`, held to what the real engines accept."""

import pytest

from tests.helpers.engines import rig


def examine(user, engine):
    variants = {"good": {}, "long": {f"deployment.engine.args.{rig.CONTEXT_FLAGS[engine]}": 100_000, **rig.UNFORESEEN}}
    return user.cli("doctor", rig.recipe(user, engine, variants=variants), "--cluster=site", "--deep", "--json")


@pytest.fixture(scope="module")
def examined():
    return rig.on_both_engines(examine)


@pytest.mark.parametrize("engine", rig.CONTEXT_FLAGS)
def test_doctor_deep_finds_what_the_engine_refuses_after_parsing(examined, engine):
    done = examined[engine].result()
    checks = {check["name"]: check for check in done.json["checks"]}
    names = [f"{subject} of {variant}-worker" for variant in ("good", "long") for subject in ("flags", "configuration")]
    assert [checks[name]["ok"] for name in names] == [True, True, True, False], checks
    assert done.code == 1 and "100000" in checks["configuration of long-worker"]["detail"]
