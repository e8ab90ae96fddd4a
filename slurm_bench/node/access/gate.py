"""Relay requests that carry the job's API key to ports on this node's loopback: `gate ADDRESS PORT:TARGET...`.

The job's first node polls, flushes and profiles each worker. A worker whose control port cannot require a key listens
on loopback only, and is reached through this gate. Inference requests do not pass through it.
"""

import functools
import os
import socket
import threading

from slurm_bench.common.relay import Relay
from slurm_bench.contract.environment import KEY_VARIABLE


def main(argv: list[str]) -> int:
    address, *pairs = argv
    for pair in pairs:
        port, target = map(int, pair.split(":"))
        connect = functools.partial(socket.create_connection, ("127.0.0.1", target))
        Relay(address, port, connect, os.environ[KEY_VARIABLE])
    threading.Event().wait()
    return 0
