"""Fetch a container image once, onto a node or into the shared cache, and identify it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from slurm_bench.common import cache_usage, files, locks, shell
from slurm_bench.common.diagnosis import causes
from slurm_bench.common.faults import Fault
from slurm_bench.contract import placeholders
from slurm_bench.contract.agents import ReadyImage
from slurm_bench.contract.ids import digest_of, slug
from slurm_bench.contract.processes import FoundImage, Image
from slurm_bench.node.prefetch import import_env, own_images
from slurm_bench.node.prefetch.own_images import inspect

_ENDS_BYTES = 1 << 20
"""How much of each end of an image file is hashed for its id."""


def _fetch(command: list[str], name: str, env: dict[str, str] | None = None) -> None:
    """Run a command that pulls, imports, loads or saves the image `name`. Raise a `Fault` if it fails."""
    done = shell.run(command, None, env=env)
    if done.code == 127 and command[0] == "sudo":
        raise Fault("bad_argument", "sudo is not installed.", hint="Remove `sudo` from the cluster file.")
    if done.code == 127:
        hint = "Check `runtime` in the cluster file. If only this node lacks it, a rerun avoids the node."
        raise Fault("image", f"The container runtime is missing: {done.err}.", hint=hint, blames_node=True)
    if done.code:
        fault = Fault("image", f"The image {name} could not be fetched.")
        raise causes.explain_from_output(fault, (done.out + done.err).splitlines())


def _changed_image_fault(image: Image) -> Fault:
    return Fault(
        "image",
        f"The image {image.file or image.name} is no longer the one that this run's other points were measured with.",
        hint="Restore it, or give the new one a name of its own and rerun with --set deployment.engine.image=NAME.",
    )


@contextlib.contextmanager
def _create_once(path: Path) -> Iterator[Path | None]:
    """Yield a temporary path that is renamed to `path` afterwards, or None if another process has created `path`."""
    with locks.locked(files.make_folder(path.parent) / f"{path.name}.lock"):
        if path.name in os.listdir(path.parent):  # NFS caches that a name is missing, until the folder is listed.
            yield None
            return
        partial = path.with_name(f".{os.urandom(4).hex()}.{path.name}")
        try:
            yield partial
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _file_id(path: Path) -> str:
    """Return an id for an image file, which a copy of the file keeps.

    The id is a hash of the file's size and its two ends, which hold the image's creation time and its tables.
    """
    status = path.stat()
    if path.is_dir():
        return f"folder:{status.st_ino}-{status.st_mtime_ns}"
    content = hashlib.sha256(str(status.st_size).encode())
    with path.open("rb") as file:
        for start in (0, max(0, status.st_size - _ENDS_BYTES)):
            file.seek(start)
            content.update(file.read(_ENDS_BYTES))
    return f"file:{content.hexdigest()}"


def identify(image: Image, path: Path) -> FoundImage:
    """Return the identity of an image file. Raise a `Fault` if the run's other points were measured with another."""
    found = FoundImage(image.digest, _file_id(path), str(path), path.stat().st_size, path.stat().st_mtime)
    if not image.digest and image.expected_id not in (None, found.id):
        raise _changed_image_fault(image)
    return found


class Store:
    """One image in a node's Docker or podman store, and its archive in the cache, from which other nodes load it.

    The cache has an archive for each CPU architecture. `machine` names another than this machine's.
    """

    def __init__(self, image: Image, cache: Path, machine: str | None = None) -> None:
        self._image = image
        self._cache = cache
        self._folder = cache / "images"
        records = placeholders.image_folder(cache, machine or platform.machine())
        self._record = records / f"{slug(image.name, 80)}-{digest_of([image.store[-1], image.name])[:8]}.json"
        self._user_image_record = self._record.with_suffix(".own.json")

    def _archive(self, image_id: str) -> Path:
        return self._folder / f"{slug(image_id, 80)}.tar"

    def cached_image(self) -> FoundImage | None:
        """Return the identity of the image if the cache has an archive of it, or else None."""
        found = files.read(FoundImage, self._record)
        if self._image.expected_id and not (found and found.id == self._image.expected_id):
            found = FoundImage(self._image.digest, self._image.expected_id)
        if not (found and found.id and self._archive(found.id).exists()):
            return None
        cache_usage.record_use(self._archive(found.id), self._cache)
        return found

    def _ensure_loaded(self, image_id: str) -> bool:
        """Load the image from the cache if the store lacks it, and return whether the store has it now."""
        if not inspect(self._image, ".Id", image_id) and self._archive(image_id).exists():
            _fetch([*self._image.store, "load", "--input", str(self._archive(image_id))], self._image.name)
        return bool(inspect(self._image, ".Id", image_id))

    def _find_user_image(self) -> str | None:
        """Return the id of the user-built image on this node, if that is the image to run."""
        user_image_id = own_images.find(self._image, self._cache)
        if self._image.tag and self._image.digest:
            own_images.record_holder(self._image, self._cache, holds=bool(user_image_id))
        return user_image_id if self._image.expected_id in (None, user_image_id) else None

    def _cached_user_image(self) -> FoundImage | None:
        """Return the user-built image that the prefetch job found on its node and saved instead of the registry's."""
        if self._image.expected_id or not own_images.list_holders(self._image, self._cache):
            return None
        return files.read(FoundImage, self._user_image_record)

    def prepare(self) -> ReadyImage:
        image = self._image
        if user_image_id := self._find_user_image():
            return ReadyImage(FoundImage(id=user_image_id, own_tag=image.tag), run_as=user_image_id)
        ready = self._prepare_by_reference()
        if image.expected_id and not image.digest:  # An image from a registry would be pinned by its digest.
            return replace(ready, found=FoundImage(id=ready.found.id, own_tag=image.tag))
        return ready

    def _prepare_by_reference(self) -> ReadyImage:
        """Get the image from the store, the cache or the registry, in that order of preference."""
        image = self._image
        local_id = inspect(image, ".Id", image.reference)
        if not local_id or image.expected_id not in (None, local_id):
            fallback = self.cached_image() or self._cached_user_image() or FoundImage(image.digest, image.expected_id)
            if fallback.id and self._ensure_loaded(fallback.id):
                return ReadyImage(fallback, run_as=fallback.id)
            if image.digest or not local_id:  # Pulling a tag would move it away from the local image that has it.
                _fetch(image.fetch, image.name)
                local_id = inspect(image, ".Id", image.reference)
        if not image.digest and image.expected_id not in (None, local_id):
            raise _changed_image_fault(image)
        digest = image.digest or inspect(image, "index .RepoDigests 0", image.reference) or ""
        return ReadyImage(FoundImage(digest if "@sha256:" in digest else None, local_id))

    def save_to_cache(self, found: FoundImage) -> None:
        """Save the image to the cache. It is written through standard output, so the user owns it even under sudo."""
        assert found.id
        with _create_once(self._archive(found.id)) as partial:
            if partial:
                _fetch(["sh", "-c", '"$@" >"$0"', str(partial), *self._image.store, "save", found.id], self._image.name)
        files.make_folder(self._record.parent)
        files.write(self._user_image_record if found.own_tag and self._image.digest else self._record, found)


def current_id(image: Image) -> str | None:
    """Return the id of the image as this machine has it now, or None. Nothing is fetched."""
    if image.file:
        return _file_id(Path(image.file)) if os.access(image.file, os.R_OK) else None
    return inspect(image, ".Id", image.tag or image.reference) if image.store else None


def locate(image: Image, cache: Path, machine: str | None = None) -> Image:
    """Return the image with its file's path and its command filled in for a CPU architecture, or else for this one."""
    machine = machine or platform.machine()
    file = image.file and placeholders.with_folders(placeholders.with_machine(image.file, machine), cache)
    return replace(image, file=file, fetch=[placeholders.with_machine(word, machine) for word in image.fetch])


def _import_file(image: Image, partial: Path) -> None:
    command = [word.replace(placeholders.PARTIAL, str(partial)) for word in image.fetch]
    with import_env.prepared(command[0], os.environ) as env:
        _fetch(command, image.name, env)


def prepare(image: Image, cache: Path) -> ReadyImage:
    """Make the image available on this machine, and return its identity. Raise a `Fault` if that fails."""
    if image.file is None:
        store = Store(image, cache)
        store.cached_image()  # The archive is in use even if this node has the image, because others may not.
        return store.prepare()
    path = Path(image.file)
    if image.fetch and not path.exists():
        with _create_once(path) as partial:
            if partial:
                _import_file(locate(image, cache), partial)
    if not path.exists():
        raise Fault("image", f"The image file {path} does not exist.")
    cache_usage.record_use(path, cache)
    return ReadyImage(identify(image, path))
