"""Act as rsync's remote shell: `rsh.py SOCKET HOST COMMAND...` hands the command to slurm-bench's SSH connection.

The user thus authenticates only once, and rsync needs no SSH settings. `transfer.py` listens at SOCKET, and sends "+"
once the command has started. This file runs as a script, and imports nothing of ours.
"""

import contextlib
import json
import os
import socket
import sys
import threading


def main() -> None:
    link = socket.socket(socket.AF_UNIX)
    link.connect(sys.argv[1])
    link.sendall(json.dumps(sys.argv[3:]).encode() + b"\n")
    if link.recv(1) != b"+":
        return
    os.set_blocking(0, True)
    os.set_blocking(1, True)

    def upload() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, 65536):
                link.sendall(data)
            link.shutdown(socket.SHUT_WR)

    threading.Thread(target=upload, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := link.recv(65536):
            while data:
                data = data[os.write(1, data) :]


if __name__ == "__main__":
    main()
