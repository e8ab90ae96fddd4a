"""The entry point of the archive that each run carries: `python3 node.pyz COMMAND`."""

from __future__ import annotations

import importlib
import os
import sys

_COMMANDS = {
    "supervise": "supervisor.main",
    "agent": "agent.main",
    "clear": "agent.endings",
    "enter": "agent.entering",
    "turns": "supervisor.turns",
    "reduce": "traces.main",
    "load": "client.service",
    "simulate": "simulator.main",
    "with-package": "common.packages",
}


def _forget_login_session() -> None:
    """Its folder is on the login node alone, and enroot and podman fail where it is missing."""
    if not os.access(os.environ.get("XDG_RUNTIME_DIR", ""), os.W_OK):
        for name in ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"):
            os.environ.pop(name, None)


def main() -> int:
    _forget_login_session()
    program = importlib.import_module(f"slurm_bench.node.{_COMMANDS[sys.argv[1]]}")
    return int(program.main(sys.argv[2:]))


if __name__ == "__main__":
    sys.exit(main())
