"""Read a part of a file that is too large to be fetched."""

from __future__ import annotations

import base64
import zlib

from slurm_bench.contract import login
from slurm_bench.node.login.places import resolve
from slurm_bench.node.login.scheduler import Env


def read_part(request: login.ReadPart, env: Env) -> str:
    with resolve(request.path, env).open("rb") as file:
        file.seek(request.start)
        return base64.b64encode(zlib.compress(file.read(request.size), 1)).decode()
