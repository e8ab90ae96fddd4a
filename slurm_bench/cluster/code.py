"""Package the code that runs on the cluster: a zip archive for the job, and source text for the login node."""

import io
import zipfile
from functools import cache

from slurm_bench.shipped import PACKAGE

RUN_ON_THE_CLUSTER = ("contract", "common", "metrics", "search", "node")
_RUN_ON_THE_LOGIN_NODE = ("contract", "common", "node/login", "node/schedulers", "node/prefetch", "node/identity")
BOOT = """
import importlib.util, sys
if sys.version_info < (3, 9):
    sys.exit("Python 3.9 or newer is needed, and this is " + sys.version.split()[0])
class Sent:
    def find_spec(self, name, *_):
        return importlib.util.spec_from_loader(name, self, is_package=True) if name in r["modules"] else None
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        exec(compile(r["modules"][module.__name__], module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Sent())
from slurm_bench.node.login.remote import serve_request
serve_request(r["request"], r["env"], r["overrides"])
"""
"""The program that handles one request over SSH. `r` is the message from `Remote.begin`, with the modules' source."""


def _sources(*folders: str) -> dict[str, bytes]:
    """Return the folders' source files by path. The package's `__init__.py` is sent empty, to avoid its imports."""
    sources = {"slurm_bench/__init__.py": b"", "slurm_bench/node/__init__.py": b""}
    for folder in folders:
        for path in sorted((PACKAGE / folder).rglob("*.py")):
            sources[f"slurm_bench/{path.relative_to(PACKAGE).as_posix()}"] = path.read_bytes()
    return sources


@cache
def archive() -> bytes:
    """Return the zip archive that Python runs on the nodes. The same source always gives the same bytes."""
    entries = {"__main__.py": b"from slurm_bench.node.main import main\nraise SystemExit(main())\n"}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        for name, data in (entries | _sources(*RUN_ON_THE_CLUSTER)).items():
            file.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@cache
def login_modules() -> dict[str, str]:
    """Return the source of each module that runs on the login node, by module name."""
    return {
        path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): source.decode()
        for path, source in _sources(*_RUN_ON_THE_LOGIN_NODE).items()
    }
