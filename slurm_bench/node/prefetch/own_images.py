"""Distinguish an image that the user built, loaded or tagged from a pulled copy of the registry's image of that tag.

A pulled copy, however old, is replaced by the digest that the run pins. A user-built image runs instead of that digest.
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

_PULL_TIMEOUT_S = 60
"""How long the runtime may take to check a digest against the registry."""
_REGISTRY_IS_BUSY = re.compile(r"(?i)too ?many ?requests|Internal Server Error|Bad Gateway|Service Unavailable")


def inspect(image: Image, field: str, name: str) -> str | None:
    """Return one field of the image `name` in this machine's store, or None if the store has no such image."""
    done = shell.run([*image.store, "image", "inspect", "--format", f"{{{{{field}}}}}", name], 60)
    return None if done.code else done.out.strip()


def _repository(name: str) -> str:
    """Return an image name without its tag, digest and default registry, which Docker omits and podman writes."""
    repository = re.sub(r":[^/]*$", "", name.partition("@")[0])
    return repository.removeprefix("docker.io/").removeprefix("library/")


def _registry_has(image: Image, digest: str) -> bool:
    """Return whether the registry has the digest. Raise a `Fault` if the registry is too busy to say.

    The check is a pull, because the runtime has the site's mirrors and logins. The layers are already here, so none is
    downloaded. An unreachable registry counts as no, since this machine cannot have pulled the image from it.
    """
    done = shell.run([*image.store, "pull", digest], _PULL_TIMEOUT_S)
    if done.code and _REGISTRY_IS_BUSY.search(done.err):
        headline = (
            f"The registry did not say whether the local image {image.tag} is a copy of its own: {done.error_summary}"
        )
        raise Fault("image", headline, hint=f"Try again later. For the registry's image, name it as {image.name}.")
    return not done.code


def _came_from_the_registry(image: Image, image_id: str, cache: Path) -> bool:
    """Return whether the local image was pulled. A confirmation by the registry is remembered in the cache."""
    listed = re.findall(r"[^\s\[]+@sha256:[0-9a-f]{64}", inspect(image, ".RepoDigests", image_id) or "")
    digests = [digest for digest in listed if _repository(digest) == _repository(image.reference)]
    if not digests:
        return False
    # Docker's classic store gives a digest only to what it pulled or pushed. Podman, whose ids are bare, and
    # Docker's containerd store, whose ids are digests, give one to every image.
    if image_id.startswith("sha256:") and not any(digest.endswith(image_id) for digest in digests):
        return True
    pulled_mark = cache / "images" / "pulled" / digest_of([_repository(image.reference), image_id])[:32]
    if pulled_mark.exists():
        return True
    if not any(_registry_has(image, digest) for digest in digests):
        return False
    with contextlib.suppress(OSError):
        files.write_bytes(files.make_folder(pulled_mark.parent) / pulled_mark.name, b"")
    return True


def find(image: Image, cache: Path) -> str | None:
    """Return the id of the user-built image that has `image.tag` here, unless `image.reference` names it too."""
    tagged_id = inspect(image, ".Id", image.tag) if image.tag else None
    if not tagged_id or tagged_id == inspect(image, ".Id", image.reference):
        return None
    return None if _came_from_the_registry(image, tagged_id, cache) else tagged_id


def _holders_folder(image: Image, cache: Path) -> Path:
    return cache / "images" / "own" / f"{slug(image.tag, 80)}-{digest_of([image.store[-1], image.tag])[:8]}"


def record_holder(image: Image, cache: Path, holds: bool) -> None:
    """Record whether this node has a user-built image under the tag, because the login node cannot see its store."""
    mark = _holders_folder(image, cache) / (os.environ.get("SLURMD_NODENAME") or socket.gethostname())
    with contextlib.suppress(OSError):
        if holds:
            files.write_bytes(files.make_folder(mark.parent) / mark.name, b"")
        else:
            mark.unlink()


def list_holders(image: Image, cache: Path) -> list[str]:
    """Return the nodes that had a user-built image under the tag when a job last checked."""
    return sorted(mark.name for mark in _holders_folder(image, cache).glob("[!.]*"))


def caveats(images: Mapping[str, FoundImage]) -> list[str]:
    """Return a warning for each pinned image that a user-built image replaced."""
    return [
        f"{found.own_tag} is an image that was built or loaded on the cluster ({found.id}), and not the registry's. "
        f"To measure the registry's, name it as {name}."
        for name, found in images.items()
        if found.own_tag and "@" in name
    ]
