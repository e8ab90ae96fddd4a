"""The entry point of the archive that each run carries: `python3 node.pyz COMMAND`."""

from __future__ import annotations

import importlib
import sys

_COMMANDS = {
    "supervise": ".supervisor",
    "agent": ".agent",
    "load": ".client.service",
    "simulate": ".simulator.server",
}


def main() -> int:
    return int(importlib.import_module(_COMMANDS[sys.argv[1]], __package__).main(sys.argv[2:]))


if __name__ == "__main__":
    sys.exit(main())
