"""`node/` as it travels: an archive for the job, and source text for the login node."""

from __future__ import annotations

import io
import zipfile
from functools import cache

from slurm_bench.shipped import PACKAGE

_NAME = "slurm_bench_node"
_LOGIN_MODULES = ("files", "shell", "tools", "scheduler", "login", "remote")
BOOT = f"""
import sys, types
if sys.version_info < (3, 9):
    sys.exit("Python 3.9 or newer is needed, and this is " + sys.version.split()[0])
package = sys.modules["{_NAME}"] = types.ModuleType("{_NAME}")
package.__path__ = []
for name, source in r["modules"]:
    module = sys.modules["{_NAME}." + name] = types.ModuleType("{_NAME}." + name)
    module.__package__ = "{_NAME}"
    setattr(package, name, module)
    exec(compile(source, name, "exec"), vars(module))
module.answer(r)
"""


@cache
def archive() -> bytes:
    """One file that Python runs as it is. The same source always gives the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        entries = {"__main__.py": f"from {_NAME}.main import main\nraise SystemExit(main())\n".encode()}
        for path in sorted((PACKAGE / "node").rglob("*.py")):
            entries[f"{_NAME}/{path.relative_to(PACKAGE / 'node').as_posix()}"] = path.read_bytes()
        for name, data in entries.items():
            file.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@cache
def login_modules() -> list[tuple[str, str]]:
    return [(name, (PACKAGE / "node" / f"{name}.py").read_text(encoding="utf-8")) for name in _LOGIN_MODULES]
