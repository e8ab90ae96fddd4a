"""Get a container image onto a node, or into the shared cache, once; and tell which image it is."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from slurm_bench.common import files, locks, shell
from slurm_bench.common.diagnosis import causes
from slurm_bench.common.faults import Fault
from slurm_bench.contract import placeholders
from slurm_bench.contract.agents import ReadyImage
from slurm_bench.contract.ids import digest_of, slug
from slurm_bench.contract.processes import FoundImage, Image
from slurm_bench.node.prefetch import own_images
from slurm_bench.node.prefetch.own_images import inspect

_ENDS_BYTES = 1 << 20


def _fetch(command: list[str], name: str) -> None:
    done = shell.run(command, None)
    if done.code == 127 and command[0] == "sudo":
        raise Fault("bad_argument", "sudo is not installed.", hint="Remove `sudo` from the cluster file.")
    if done.code == 127:
        hint = "Check `runtime` in the cluster file. If only this node lacks it, a rerun avoids the node."
        raise Fault("image", f"The container runtime is missing: {done.err}.", hint=hint, blames_node=True)
    if done.code:
        fault = Fault("image", f"The image {name} could not be fetched.")
        raise causes.from_output(fault, (done.out + done.err).splitlines())


def _changed(image: Image) -> Fault:
    return Fault(
        "image",
        f"The image {image.file or image.name} is no longer the one that this run's other points were measured with.",
        hint="Restore it, or give the new one a name of its own and rerun with --set deployment.engine.image=NAME.",
    )


def _is_there(path: Path) -> bool:
    """NFS remembers for a while that a name was missing, until the folder is listed."""
    return path.name in os.listdir(path.parent)


@contextlib.contextmanager
def _made_once(path: Path) -> Iterator[Path | None]:
    """Where to write the file, or None if another process has made it meanwhile."""
    with locks.locked(files.make_folder(path.parent) / f"{path.name}.lock"):
        if _is_there(path):
            yield None
            return
        partial = path.with_name(f".{os.urandom(4).hex()}.{path.name}")
        try:
            yield partial
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _file_id(path: Path) -> str:
    """From its size and its two ends, which hold its time of making and its tables. A copy keeps it."""
    about = path.stat()
    if path.is_dir():
        return f"folder:{about.st_ino}-{about.st_mtime_ns}"
    content = hashlib.sha256(str(about.st_size).encode())
    with path.open("rb") as file:
        for start in (0, max(0, about.st_size - _ENDS_BYTES)):
            file.seek(start)
            content.update(file.read(_ENDS_BYTES))
    return f"file:{content.hexdigest()}"


def identify(image: Image, path: Path) -> FoundImage:
    found = FoundImage(image.digest, _file_id(path), str(path), path.stat().st_size, path.stat().st_mtime)
    if not image.digest and image.expected_id not in (None, found.id):
        raise _changed(image)
    return found


def _prepare_file(image: Image, path: Path) -> FoundImage:
    if image.fetch and not path.exists():
        with _made_once(path) as partial:
            if partial:
                _fetch([word.replace(placeholders.PARTIAL, str(partial)) for word in image.fetch], image.name)
    if not path.exists():
        raise Fault("image", f"The image file {path} does not exist.")
    return identify(image, path)


class Store:
    """A node's own store of images, and the copies in the cache from which other nodes fill theirs."""

    def __init__(self, image: Image, cache: Path) -> None:
        self._image = image
        self._cache = cache
        self._folder = cache / "images"
        self._record = self._folder / f"{slug(image.name, 80)}-{digest_of([image.store[-1], image.name])[:8]}.json"
        self._record_of_own = self._record.with_suffix(".own.json")

    def _archive(self, image_id: str) -> Path:
        return self._folder / f"{slug(image_id, 80)}.tar"

    def kept(self) -> FoundImage | None:
        """The one that the cache has a copy of."""
        found = files.read(FoundImage, self._record)
        if self._image.expected_id and not (found and found.id == self._image.expected_id):
            found = FoundImage(self._image.digest, self._image.expected_id)
        return found if found and found.id and self._archive(found.id).exists() else None

    def _has(self, image_id: str) -> bool:
        if not inspect(self._image, ".Id", image_id) and self._archive(image_id).exists():
            _fetch([*self._image.store, "load", "--input", str(self._archive(image_id))], self._image.name)
        return bool(inspect(self._image, ".Id", image_id))

    def _own(self) -> str | None:
        """The id of the user's own image on this node, if that is the one to run."""
        own = own_images.find(self._image, self._cache)
        if self._image.tag and self._image.digest:
            own_images.record_holder(self._image, self._cache, holds=bool(own))
        return own if self._image.expected_id in (None, own) else None

    def _shared_own(self) -> FoundImage | None:
        """The user's own image, if the prefetch job found one on its node and so did not pull the registry's."""
        if self._image.expected_id or not own_images.holders(self._image, self._cache):
            return None
        return files.read(FoundImage, self._record_of_own)

    def prepare(self) -> ReadyImage:
        image = self._image
        if own := self._own():
            return ReadyImage(FoundImage(id=own, own_tag=image.tag), run_as=own)
        ready = self._by_reference()
        if image.expected_id and not image.digest:  # An image that came from a registry is held by its digest.
            return replace(ready, found=FoundImage(id=ready.found.id, own_tag=image.tag))
        return ready

    def _by_reference(self) -> ReadyImage:
        image = self._image
        named = inspect(image, ".Id", image.reference)
        if not named or image.expected_id not in (None, named):
            other = self.kept() or self._shared_own() or FoundImage(image.digest, image.expected_id)
            if other.id and self._has(other.id):
                return ReadyImage(other, run_as=other.id)
            if image.digest or not named:  # Pulling a tag would take it from the image that has it now.
                _fetch(image.fetch, image.name)
                named = inspect(image, ".Id", image.reference)
        if not image.digest and image.expected_id not in (None, named):
            raise _changed(image)
        digest = image.digest or inspect(image, "index .RepoDigests 0", image.reference) or ""
        return ReadyImage(FoundImage(digest if "@sha256:" in digest else None, named))

    def keep(self, found: FoundImage) -> None:
        """Put a copy in the cache. It goes through standard output, so that it is the user's under sudo too."""
        assert found.id
        with _made_once(self._archive(found.id)) as partial:
            if partial:
                _fetch(["sh", "-c", '"$@" >"$0"', str(partial), *self._image.store, "save", found.id], self._image.name)
        files.write(self._record_of_own if found.own_tag and self._image.digest else self._record, found)


def present_id(image: Image) -> str | None:
    """The id of the image as this machine has it now. Nothing is fetched."""
    if image.file:
        return _file_id(Path(image.file)) if os.access(image.file, os.R_OK) else None
    return inspect(image, ".Id", image.tag or image.reference) if image.store else None


def prepare(image: Image, cache: Path) -> ReadyImage:
    if image.file is None:
        return Store(image, cache).prepare()
    return ReadyImage(_prepare_file(image, Path(image.file)))
