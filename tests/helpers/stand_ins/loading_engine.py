"""Stands in for `vllm serve MODEL ...`: it starts, loads MODEL's shards as vLLM does, and serves as the simulator.

STARTS_FOR is the seconds before it loads. LIBRARIES is a folder whose files it reads first, as imports are read.
With WAITS_FOR, a glob of event logs, it loads only once one of them says that the reading ahead has ended.
"""

import glob
import json
import mmap
import os
import sys
import time
from pathlib import Path

source, *argv = sys.argv[1:]
sys.path.insert(0, source)
from slurm_bench.node.simulator.server import main  # noqa: E402


def bytes_from_disk():
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


def has_read_ahead(pattern):
    ours = f'"node": "{os.environ.get("SLURMD_NODENAME", "")}'.replace(" ", "")
    lines = [line.replace(" ", "") for log in glob.glob(pattern) for line in Path(log).read_text().splitlines()]
    return any("weights_read_ahead" in line and ours in line for line in lines)


for library in sorted(glob.glob(os.environ.get("LIBRARIES", "/nowhere") + "/*")):
    Path(library).read_bytes()
time.sleep(float(os.environ.get("STARTS_FOR", 0)))
while "WAITS_FOR" in os.environ and not has_read_ahead(os.environ["WAITS_FOR"]):
    time.sleep(0.02)

began, before = time.monotonic(), bytes_from_disk()
for shard in sorted(Path(argv[1]).glob("*.safetensors")):
    with shard.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as tensors:
        tensors[:: mmap.PAGESIZE]
print(f"INFO Loading weights took {time.monotonic() - began:.2f} seconds")
print(f"{bytes_from_disk() - before} bytes came from the disk")
host, port = (argv[argv.index(flag) + 1] for flag in ("--host", "--port"))
main(
    [
        json.dumps({"engine": "vllm", "role": "worker", "gpus": 1, "host": host, "port": port, "user_flags": []}),
        "vllm",
        *argv,
    ]
)
