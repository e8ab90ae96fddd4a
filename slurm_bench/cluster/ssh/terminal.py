"""Connect this process's standard streams to a remote command's, over a paramiko channel."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from typing import IO

import paramiko

_CUT_OFF = 255
"""The exit code for a command whose connection was lost, which is the one that ssh uses."""


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _send_input(channel: paramiko.Channel) -> None:
    with contextlib.suppress(OSError, EOFError):
        while not channel.closed:
            if select.select([0], [], [], 0.1)[0]:
                if not (data := os.read(0, 65536)):
                    return channel.shutdown_write()
                channel.sendall(data)


def _show(data: bytes, stream: IO[str]) -> None:
    if hasattr(stream, "buffer"):
        stream.buffer.write(data)
    else:  # A notebook's stream takes only text.
        stream.write(data.decode(errors="replace"))
    stream.flush()


def _relay(channel: paramiko.Channel, size: os.terminal_size | None) -> None:
    """Relay input and output until the command ends. `size` is the terminal's, whose changes are passed on."""
    threading.Thread(target=_send_input, args=(channel,), daemon=True).start()
    while True:
        select.select([channel], [], [], 0.2)
        is_over = channel.eof_received or channel.closed
        while channel.recv_ready():
            _show(channel.recv(65536), sys.stdout)
        while channel.recv_stderr_ready():
            _show(channel.recv_stderr(65536), sys.stderr)
        if is_over:
            return
        if size and os.get_terminal_size(1) != size:
            size = os.get_terminal_size(1)
            channel.resize_pty(*size)


def interact(channel: paramiko.Channel, command: str, terminal: bool) -> int:
    """Run a command on the channel, in a pseudo-terminal if `terminal` is set, and return its exit code."""
    size = os.get_terminal_size(1) if terminal else None
    with channel, _raw_terminal() if terminal else contextlib.nullcontext():
        if size:
            channel.get_pty(os.environ.get("TERM", "dumb"), *size)
        channel.exec_command(command)
        _relay(channel, size)
        code = channel.recv_exit_status()
    return _CUT_OFF if code < 0 else code
