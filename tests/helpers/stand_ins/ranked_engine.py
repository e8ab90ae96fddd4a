"""An engine of three ranks whose start is planted: `ranked_engine.py PLAN HOST PORT [SOURCE]`.

Two ranks busy-wait in a barrier. With the plan `hang` the third never joins them. With a number, it first reads files
in silence for that many seconds, and the engine then serves.
"""

import json
import mmap
import os
import sys
import time

plan, host, port, *source = sys.argv[1:]
arrived = mmap.mmap(-1, 1)


def barrier():
    while not arrived[0]:
        os.sched_yield()


def wait_for_a_lock():
    time.sleep(600)


def load_weights():
    end = time.monotonic() + float(plan)
    with open("/dev/zero", "rb", buffering=0) as weights:
        while time.monotonic() < end:
            weights.read(2**19)
            time.sleep(0.02)
    arrived[0] = 1


print("Loading the weights", flush=True)
for work in (barrier, wait_for_a_lock if plan == "hang" else load_weights, barrier):
    if not os.fork():
        work()
        os._exit(0)
os.wait()
sys.path[:0] = source
from slurm_bench.node.simulator.server import main  # noqa: E402

main([json.dumps({"engine": "custom", "role": "worker", "gpus": 1, "host": host, "port": port, "user_flags": []})])
