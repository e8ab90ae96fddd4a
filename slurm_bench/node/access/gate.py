"""`gate ADDRESS PORT:TARGET...`: let holders of the job's key reach ports that listen on this node's loopback.

The job's first node polls, flushes and profiles each worker. A worker whose control port takes no key stays on
loopback, and is reached through this. No inference request passes here.
"""

from __future__ import annotations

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
