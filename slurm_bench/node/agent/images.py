"""Get a container image onto a node, or into the shared cache, once."""

from __future__ import annotations

import os
from pathlib import Path

from slurm_bench.contract import placeholders
from slurm_bench.contract.processes import FoundImage, Image
from slurm_bench.node.common import causes, files, shell
from slurm_bench.node.common.faults import Fault


def _fetch(command: list[str], name: str) -> None:
    done = shell.run(command, None)
    if done.code == 127:
        hint = "Check `runtime` in the cluster file. If only this node lacks it, a rerun avoids the node."
        raise Fault("image", f"The container runtime is missing: {done.err}.", hint=hint, blames_node=True)
    if done.code:
        fault = Fault("image", f"The image {name} could not be fetched.")
        raise causes.from_output(fault, (done.out + done.err).splitlines())


def prepare(image: Image) -> FoundImage:
    if image.file is None:
        if shell.run(image.present, 60).code:
            _fetch(image.fetch, image.name)
        digest = shell.run(image.digest, 60).out.strip()
        return FoundImage(digest if "@sha256:" in digest else None, id=shell.run(image.present, 60).out.strip())
    path = Path(image.file)
    if image.fetch and not path.exists():
        with files.locked(files.make_folder(path.parent) / f"{path.name}.lock"):
            if not path.exists():
                partial = path.with_name(f".{os.urandom(4).hex()}.{path.name}")
                try:
                    _fetch([word.replace(placeholders.PARTIAL, str(partial)) for word in image.fetch], image.name)
                    os.replace(partial, path)
                finally:
                    partial.unlink(missing_ok=True)
    if not path.exists():
        raise Fault("image", f"The image file {path} does not exist.")
    return FoundImage(file=str(path), bytes=path.stat().st_size, modified=path.stat().st_mtime)
