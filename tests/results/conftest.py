import pytest

from tests.helpers.support import MARKUP, rehearse, simulate


@pytest.fixture(scope="session")
def ab(tmp_path_factory):
    """Speculative decoding with a smaller KV cache against the base, and one variant that fails."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home := tmp_path_factory.mktemp("ab")))
        patch.chdir(home)
        draft = {
            "deployment.engine.args.speculative-config": {"num_speculative_tokens": 5},
            **simulate("kv_tokens=1300"),
        }
        load = {"load": {"isl": 256, "osl": 48, "concurrency": [1, 2, 32], "requests": "${{ 4 * concurrency }}"}}
        return rehearse(load, max_parallel=2, variants={"base": {}, "draft": draft, MARKUP: simulate("fault=oom")})
