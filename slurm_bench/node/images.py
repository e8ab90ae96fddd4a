"""Get a container image onto a node, or into the shared cache, once."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from . import faults, files, shell


def _fetch(command: list[str], name: str) -> None:
    done = shell.run(command, None)
    if done.code == 127:
        hint = "Check `runtime` in the cluster file. If only this node lacks it, a rerun avoids the node."
        raise faults.Fault("image", f"The container runtime is missing: {done.err}.", hint=hint, blames_node=True)
    if done.code:
        raise faults.from_output("image", f"The image {name} could not be fetched.", (done.out + done.err).splitlines())


def prepare(image: dict[str, Any]) -> dict[str, Any]:
    """Returns what identifies the image that will run."""
    if "file" not in image:
        if shell.run(image["present"], 60).code:
            _fetch(image["fetch"], image["name"])
        digest = shell.run(image["digest"], 60).out.strip()
        return {"digest": digest if "@sha256:" in digest else None, "id": shell.run(image["present"], 60).out.strip()}
    path = Path(image["file"])
    if "fetch" in image and not path.exists():
        with files.locked(files.make_folder(path.parent) / f"{path.name}.lock"):
            if not path.exists():
                partial = path.with_name(f".{os.urandom(4).hex()}.{path.name}")
                try:
                    _fetch([word.replace("<<path:partial>>", str(partial)) for word in image["fetch"]], image["name"])
                    os.replace(partial, path)
                finally:
                    partial.unlink(missing_ok=True)
    if not path.exists():
        raise faults.Fault("image", f"The image file {path} does not exist.")
    return {"digest": None, "file": str(path), "bytes": path.stat().st_size, "modified": path.stat().st_mtime}
