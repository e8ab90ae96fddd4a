"""Run in a maker's own environment: `parse.py MODULE FILE` tries each argv in FILE on that module's real parser.

It writes what the parser has against each argv beside FILE, and also the names of all the flags that the parser has.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any


def _flag_names(parser: argparse.ArgumentParser, argv: list[str]) -> list[str]:
    """Return the long flags of the parser, or of the subcommand that `argv` starts with."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction) and argv[0] in action.choices:
            return _flag_names(action.choices[argv[0]], argv[1:])
    return sorted(name.removeprefix("--") for name in parser._option_string_actions if name.startswith("--"))


def main(module: str, file: Path) -> None:
    commands, real = json.loads(file.read_text()), argparse.ArgumentParser.parse_args

    def try_all(parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        argparse.ArgumentParser.parse_args = real  # type: ignore[method-assign]
        parser.allow_abbrev = False
        verdicts = []
        for argv in commands:
            with contextlib.redirect_stderr(said := io.StringIO()):
                try:
                    parser.parse_args(argv)
                    verdicts.append("")
                except (SystemExit, Exception) as error:
                    verdicts.append(" ".join(said.getvalue().rpartition("error: ")[2].split()) or repr(error))
        file.with_suffix(".verdicts").write_text(json.dumps(verdicts))
        file.with_suffix(".names").write_text(json.dumps(_flag_names(parser, commands[0])))
        os._exit(0)

    if module.startswith("vllm."):  # Its parser cannot be built until it knows a device.
        platforms: Any = importlib.import_module("vllm.platforms")
        platforms.current_platform = importlib.import_module("vllm.platforms.cpu").CpuPlatform()
    argparse.ArgumentParser.parse_args = try_all  # type: ignore[method-assign,assignment]
    sys.argv = [module, *commands[0]]
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
