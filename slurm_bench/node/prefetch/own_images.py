"""Tell an image that the user built, loaded or tagged from a copy of the registry's image under the same tag.

A copy of the registry's image gives way to the run's pin, however old it is. The user's own image does not.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

from slurm_bench.common import files, shell
from slurm_bench.common.faults import Fault
from slurm_bench.contract.ids import digest_of, slug
from slurm_bench.contract.processes import FoundImage, Image

_ASKING_S = 60
_REGISTRY_IS_BUSY = re.compile(r"(?i)too ?many ?requests|Internal Server Error|Bad Gateway|Service Unavailable")


def inspect(image: Image, field: str, name: str) -> str | None:
    """One field of the image that this machine's store has under `name`, or None if it has no such image."""
    done = shell.run([*image.store, "image", "inspect", "--format", f"{{{{{field}}}}}", name], 60)
    return None if done.code else done.out.strip()


def _repository(name: str) -> str:
    """Docker leaves out the default registry, and podman writes it."""
    repository = re.sub(r":[^/]*$", "", name.partition("@")[0])
    return repository.removeprefix("docker.io/").removeprefix("library/")


def _registry_has(image: Image, digest: str) -> bool:
    """The runtime asks, because it has the site's mirrors and logins. The layers are here, so none is downloaded.

    A machine that cannot reach the registry did not pull its image from there either.
    """
    done = shell.run([*image.store, "pull", digest], _ASKING_S)
    if done.code and _REGISTRY_IS_BUSY.search(done.err):
        headline = (
            f"The registry did not say whether the local image {image.tag} is a copy of its own: {done.complaint}"
        )
        raise Fault("image", headline, hint=f"Try again later. For the registry's image, name it as {image.name}.")
    return not done.code


def _came_from_the_registry(image: Image, image_id: str, cache: Path) -> bool:
    listed = re.findall(r"[^\s\[]+@sha256:[0-9a-f]{64}", inspect(image, ".RepoDigests", image_id) or "")
    digests = [digest for digest in listed if _repository(digest) == _repository(image.reference)]
    if not digests:
        return False
    # Docker's classic store gives a digest only to what it pulled or pushed. Podman, whose ids are bare, and
    # Docker's containerd store, whose ids are digests, give one to every image.
    if image_id.startswith("sha256:") and not any(digest.endswith(image_id) for digest in digests):
        return True
    known = cache / "images" / "pulled" / digest_of([_repository(image.reference), image_id])[:32]
    if known.exists():
        return True
    if not any(_registry_has(image, digest) for digest in digests):
        return False
    with contextlib.suppress(OSError):
        files.write_bytes(files.make_folder(known.parent) / known.name, b"")
    return True


def find(image: Image, cache: Path) -> str | None:
    """The id of the user's own image under `image.tag` on this machine, if that is not what `image.reference` names."""
    tagged = inspect(image, ".Id", image.tag) if image.tag else None
    if not tagged or tagged == inspect(image, ".Id", image.reference):
        return None
    return None if _came_from_the_registry(image, tagged, cache) else tagged


def _holders_folder(image: Image, cache: Path) -> Path:
    return cache / "images" / "own" / f"{slug(image.tag, 80)}-{digest_of([image.store[-1], image.tag])[:8]}"


def record_holder(image: Image, cache: Path, holds: bool) -> None:
    """Note in the cache whether this node has its own image under the tag, as the login node cannot see its store."""
    note = _holders_folder(image, cache) / (os.environ.get("SLURMD_NODENAME") or socket.gethostname())
    with contextlib.suppress(OSError):
        if holds:
            files.write_bytes(files.make_folder(note.parent) / note.name, b"")
        else:
            note.unlink()


def holders(image: Image, cache: Path) -> list[str]:
    """The nodes that had their own image under the tag when a job last looked."""
    return sorted(note.name for note in _holders_folder(image, cache).glob("[!.]*"))


def caveats(images: Mapping[str, FoundImage]) -> list[str]:
    """A result's warning for each pin that gave way to the user's own image."""
    return [
        f"{found.own_tag} is an image that was built or loaded on the cluster ({found.id}), and not the registry's. "
        f"To measure the registry's, name it as {name}."
        for name, found in images.items()
        if found.own_tag and "@" in name
    ]
