"""`simulate ABOUT ARGV...`: play the program that ARGV would have started."""

from __future__ import annotations

import asyncio
import json
import os

from slurm_bench.contract import secret_references
from slurm_bench.node.simulator import server, stand_ins


def main(argv: list[str]) -> int:
    about = json.loads(argv[0])
    print(f"Simulating: {' '.join(argv[1:])}", flush=True)
    argv = [secret_references.fill(word, os.environ) for word in argv]
    if "service" in about:
        asyncio.run(stand_ins.service(about["host"], about["service"]))
    elif "proxy" in about:
        asyncio.run(stand_ins.proxy(about["proxy"], argv[1:]))
    else:
        server.main(argv)
    return 0
