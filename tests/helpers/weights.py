"""Made-up checkpoints, their place in the page cache, and an engine that loads them."""

import os

from tests.helpers.support import STAND_INS


def evict(folder):
    """Drop the folder's files from the page cache, and no others."""
    for path in filter(os.path.isfile, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_checkpoint(folder, shards, shard_bytes):
    folder.mkdir(parents=True)
    for number in range(1, shards + 1):
        (folder / f"model-{number:05}-of-{shards:05}.safetensors").write_bytes(os.urandom(shard_bytes))
    return folder


def loading_engine(source, script=STAND_INS / "loading_engine.py"):
    """The text of a program named `vllm`. `source` is a checkout that its user can read."""
    return f'exec /usr/bin/python3 -u "{script}" "{source}" "$@"'
