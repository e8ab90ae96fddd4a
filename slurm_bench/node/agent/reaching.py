"""Test whether this node and the job's other nodes can open TCP connections to each other."""

from __future__ import annotations

import contextlib
import fcntl
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

from slurm_bench.contract.startup import Peer, Reach, Reached

_TIMEOUT_S = 3.5
"""The time for one connection. Linux sends a lost SYN again after 1 s and after 3 s."""
_SIOCGIFFLAGS = 0x8913
_IFF_RUNNING = 0x40


class Listener:
    """Answers each connection with the node's name, so that a peer notices an address that two nodes share."""

    def __init__(self, name: str, address: str, port: int) -> None:
        self._socket = socket.create_server((address, port), backlog=1024)
        threading.Thread(target=self._answer, args=(name.encode(),), daemon=True).start()

    def _answer(self, name: bytes) -> None:
        with contextlib.suppress(OSError), self._socket:
            while True:
                connection = self._socket.accept()[0]
                with contextlib.suppress(OSError), connection:
                    connection.sendall(name)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Unlike `close`, this ends the wait in `accept`.


def reach(request: Reach) -> Reached:
    with ThreadPoolExecutor(128) as pool:
        errors = {peer.name: error for peer, error in zip(request.peers, pool.map(_connect, request.peers)) if error}
    return Reached(errors, bool(errors and request.interface and _is_down(request.interface)))


def _connect(peer: Peer) -> str | None:
    """Return why the peer cannot be reached, or None if it answers."""
    try:
        with socket.create_connection((peer.address, peer.port), _TIMEOUT_S) as connection:
            return None if connection.recv(1024) == peer.name.encode() else "another host answers at that address"
    except OSError as error:
        return error.strerror or "timed out"


def _is_down(interface: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        reply = fcntl.ioctl(probe, _SIOCGIFFLAGS, struct.pack("256s", interface.encode()[:15]))
        return not struct.unpack_from("H", reply, 16)[0] & _IFF_RUNNING
    return False
