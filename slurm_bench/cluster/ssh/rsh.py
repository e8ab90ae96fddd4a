"""rsync's "remote shell": `rsh.py SOCKET HOST COMMAND...` hands the command to our own SSH connection.

So the user authenticates once, and rsync needs no settings of its own. It is a script that imports nothing of ours.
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

    def upward() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, 65536):
                link.sendall(data)
            link.shutdown(socket.SHUT_WR)

    threading.Thread(target=upward, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := link.recv(65536):
            while data:
                data = data[os.write(1, data) :]


if __name__ == "__main__":
    main()
