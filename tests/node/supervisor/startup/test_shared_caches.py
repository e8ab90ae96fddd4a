"""Another job's download or build, for which a server waits in silence."""

import os

import pytest

from slurm_bench.node.supervisor.startup.shared_caches import are_written
from tests.helpers.support import plan


@pytest.mark.parametrize(
    ("runtime", "file"),
    [
        ("docker", "cache/huggingface/hub/models--org--model/blobs/1f.incomplete"),
        ("docker", "cache/packages/ai-dynamo-1.6.1-0f.lock.claim/holder"),
        ("none", "home/.cache/huggingface/hub/models--org--model/blobs/1f.incomplete"),
        ("none", "home/.cache/flashinfer/0.6.3/100a/cached_ops/fused_moe/.ninja_log"),
        ("none", "home/.cache/torch_extensions/py312_cu128/kernels/.ninja_log"),
    ],
)
def test_a_file_counts_only_while_it_grows(tmp_path, runtime, file):
    (session,) = plan(runtime=runtime).jobs[0].for_node().task.sessions
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    assert are_written(session, tmp_path / "cache")
    os.utime(tmp_path / file, (0, 0))
    assert not are_written(session, tmp_path / "cache")
