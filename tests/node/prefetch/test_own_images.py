"""Which image a node runs under a pinned tag, for the stores that the sandbox's podman cannot play."""

import json
import sys

import pytest

from slurm_bench.common.faults import Fault
from slurm_bench.contract.processes import Image
from slurm_bench.node.prefetch import images
from tests.helpers.support import program

TAG = "org/engine:1"
PIN, OTHER = (f"org/engine@sha256:{digit * 64}" for digit in "12")
STORE = """
import json, pathlib, sys
state = json.loads((file := pathlib.Path("store.json")).read_text())
name = sys.argv[-1]
if sys.argv[1] == "pull":
    if name not in state["registry"]:
        sys.exit(state["refusal"])
    state["images"].setdefault(name, {"id": "pulled", "digests": [name]})
    file.write_text(json.dumps(state))
else:
    (image,) = [image for key, image in state["images"].items() if name in (key, image["id"])][:1]
    print(image["id"] if ".Id" in sys.argv[-2] else "[" + " ".join(image["digests"]) + "]")
"""


@pytest.fixture
def prepare(tmp_path):
    def on_a_node(image_id, digests, registry, refusal="manifest unknown"):
        store = [str(program(tmp_path / "bin", "docker", f"#!{sys.executable} -IS\n{STORE}"))]
        state = {"images": {TAG: {"id": image_id, "digests": digests}}, "registry": registry, "refusal": refusal}
        (tmp_path / "store.json").write_text(json.dumps(state))
        image = Image(PIN, fetch=[*store, "pull", PIN], store=store, reference=PIN, tag=TAG)
        return images.prepare(image, tmp_path / "cache")

    return on_a_node


@pytest.mark.parametrize(
    ("image_id", "digests"),
    [("sha256:own", []), ("sha256:" + "2" * 64, [OTHER]), ("own", [OTHER])],
    ids=["docker", "docker with containerd", "podman"],
)
@pytest.mark.parametrize(("registry", "refusal"), [([PIN], "manifest unknown"), ([], "no route to host")])
def test_a_built_or_loaded_image_runs_with_or_without_the_internet(prepare, image_id, digests, registry, refusal):
    ready = prepare(image_id, digests, registry, refusal)
    assert (ready.run_as, ready.found.own_tag, ready.found.digest) == (image_id, TAG, None)


@pytest.mark.parametrize("image_id", ["sha256:old", "sha256:" + "2" * 64, "old"])
def test_an_old_copy_of_the_registrys_image_gives_way_to_the_pin(prepare, image_id):
    found = prepare(image_id, [OTHER], [PIN, OTHER]).found
    assert (found.id, found.own_tag, found.digest) == ("pulled", None, PIN)


def test_a_busy_registry_does_not_make_an_old_copy_pass_for_the_users_own(prepare):
    with pytest.raises(Fault, match="did not say whether the local image org/engine:1 is a copy"):
        prepare("old", [OTHER], [], "toomanyrequests")
