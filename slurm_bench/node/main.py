"""The entry point of the archive that each run carries: `python3 node.pyz COMMAND`."""

from __future__ import annotations

import importlib
import sys

_COMMANDS = {
    "supervise": "supervisor.main",
    "agent": "agent.main",
    "load": "client.service",
    "simulate": "simulator.server",
}


def main() -> int:
    program = importlib.import_module(f"slurm_bench.node.{_COMMANDS[sys.argv[1]]}")
    return int(program.main(sys.argv[2:]))


if __name__ == "__main__":
    sys.exit(main())
