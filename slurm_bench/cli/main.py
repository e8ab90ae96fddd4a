"""Run the `slurm-bench` command. Nothing heavy is imported until the arguments have been parsed."""

from __future__ import annotations

import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

from slurm_bench.cli.parser import build_parser
from slurm_bench.errors import SlurmBenchError


def _collect_rarely() -> None:
    """Collect garbage rarely. Otherwise a quarter of a short command's time goes on scanning the imported classes."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code. `argv` defaults to the process's arguments."""
    _collect_rarely()
    parser = build_parser()
    options, extra = parser.parse_known_args(argv)
    # argparse takes no list of positional arguments after an option, as in `rerun RUN --set ... POINT`.
    if hasattr(options, "points") and not any(word.startswith("-") for word in extra):
        options.points += extra
    elif extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if options.command is None:
        parser.print_help()
        return 2
    from slurm_bench.cli import output  # This loads rich, which --help does not need.

    output.route_warnings()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Some login nodes have an ASCII locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        module, _, function = options.handler.partition(":")
        code = getattr(importlib.import_module(f"slurm_bench.cli.{module}"), function)(options)
        sys.stdout.flush()
        return int(code or 0)
    except SlurmBenchError as error:
        output.error(error)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has closed the pipe, as `| head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        output.error(f"{error.filename}: {error.strerror}." if error.filename else error)
        return 2
