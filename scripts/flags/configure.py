"""Run in a maker's own environment: `configure.py FILE` builds the engine's configuration for each command in FILE."""

from __future__ import annotations

import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any

_SHIMS = Path(__file__).parents[2] / "tests/helpers/engines/shims"


def verdict(engine: dict[str, Any], command: dict[str, Any]) -> str:
    """Each in a process of its own, as an engine keeps its configuration in globals and variables."""
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(writer)
        with os.fdopen(reader) as said:
            text = said.read()
        return text if os.waitpid(child, 0)[1] == 0 else "the process died"
    os.environ |= command["env"]
    try:
        engine["configure"](engine["parse"](command["argv"]))
    except SystemExit:
        os.write(writer, b"its parser refuses it")
    except Exception as error:
        os.write(writer, " ".join(f"{type(error).__name__}: {error}".split())[:400].encode())
    os._exit(0)


def main(file: Path) -> None:
    order = json.loads(file.read_text())
    if order["engine"] == "sglang":
        runpy.run_path(str(_SHIMS / "sglang_absent_packages.py"))
    else:  # The commands are for GPUs, so a CPU's own rules are left out.
        platform: Any = importlib.import_module("vllm.platforms.cpu").CpuPlatform
        platform.check_and_update_config = classmethod(lambda *_: None)
    engine: dict[str, Any] = {}
    exec(order["check"], engine)
    engine["parse"](order["commands"][0]["argv"])  # Its imports then serve every child.
    verdicts = [verdict(engine, command) for command in order["commands"]]
    file.with_suffix(".verdicts").write_text(json.dumps(verdicts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
