"""This is the entry point of the code archive that each run carries: `python3 node.pyz COMMAND ARGUMENTS`."""

import gc
import importlib
import os
import sys
import zipimport
from types import ModuleType

_COMMANDS = {
    "supervise": "supervisor.main",
    "agent": "agent.main",
    "clear": "agent.teardown",
    "enter": "agent.attach",
    "run-in-allocation": "schedulers.run_in_allocation",
    "mail-outcome": "schedulers.mail",
    "read-ahead": "read_ahead.main",
    "reduce": "profiling.main",
    "load": "client.service",
    "simulate": "simulator.main",
    "with-package": "prefetch.packages",
    "gate": "access.gate",
}
"""The module, under `slurm_bench.node`, whose `main` runs each command."""


def _forget_login_session() -> None:
    """Unset the login session's variables if `XDG_RUNTIME_DIR` cannot be written on this node.

    That folder exists only on the login node, and enroot and podman fail where it is missing.
    """
    if not os.access(os.environ.get("XDG_RUNTIME_DIR", ""), os.W_OK):
        for name in ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"):
            os.environ.pop(name, None)


class _ArchiveImporter(zipimport.zipimporter):
    """A zip importer that compiles each module once.

    The standard importer compiles a module twice: once to run it, and once only to learn its file name.
    """

    def get_filename(self, fullname: str) -> str:
        path = os.path.join(self.archive, *fullname.split("."))
        return os.path.join(path, "__init__.py") if self.is_package(fullname) else f"{path}.py"


def _import_program(command: str) -> ModuleType:
    """Import the module of a command as fast as possible.

    Every process of a job compiles its modules from the archive while the GPUs wait.
    """
    hooks = list(sys.path_hooks)
    sys.path_hooks.insert(0, _ArchiveImporter)
    gc.disable()
    try:
        return importlib.import_module(f"slurm_bench.node.{_COMMANDS[command]}")
    finally:
        gc.enable()
        sys.path_hooks[:] = hooks


def main() -> int:
    _forget_login_session()
    program = _import_program(sys.argv[1])
    return int(program.main(sys.argv[2:]))


if __name__ == "__main__":
    sys.exit(main())
