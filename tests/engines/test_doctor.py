"""`doctor --deep` and `plan`, held to what the real engines accept."""

import pytest

from tests.engines import rig


@pytest.mark.parametrize(("engine", "context"), [("vllm", "max-model-len"), ("sglang", "context-length")])
def test_doctor_deep_finds_what_the_engine_refuses_after_parsing(user, engine, context):
    variants = {"good": {}, "long": {f"deployment.engine.args.{context}": 100_000}}
    done = user.cli("doctor", rig.recipe(user, engine, variants=variants), "--cluster=site", "--deep", "--json")
    checks = {check["name"]: check for check in done.json["checks"]}
    names = [f"{subject} of {variant}-worker" for variant in variants for subject in ("flags", "configuration")]
    assert [checks[name]["ok"] for name in names] == [True, True, True, False], checks
    assert done.code == 1 and "100000" in checks["configuration of long-worker"]["detail"]
