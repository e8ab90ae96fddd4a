"""Ask a container registry whether an image exists, and Hugging Face whether a model does."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

import requests

from slurm_bench.stack.runtimes.base import split_registry, split_version

Verdict = tuple[bool | None, str]
"""The result of a check, which is None if the check could not be made, and the reason."""
_TIMEOUT_S = 3
_MANIFEST_TYPES = (
    "oci.image.index.v1",
    "docker.distribution.manifest.list.v2",
    "oci.image.manifest.v1",
    "docker.distribution.manifest.v2",
)


class _Repository:
    """An image's repository in a container registry, accessed anonymously."""

    def __init__(self, image: str, session: requests.Session) -> None:
        registry = split_registry(image)[0]
        repository, self._version = split_version(image)
        if registry is None or registry == "docker.io":
            registry, repository = "registry-1.docker.io", repository if "/" in repository else f"library/{repository}"
        scheme = "http" if re.match(r"(localhost|127\.[\d.]+)(:|$)", registry) else "https"
        self.registry = registry
        self._url = f"{scheme}://{registry}/v2/{repository}"
        self._session = session
        session.headers["Accept"] = ", ".join(f"application/vnd.{kind}+json" for kind in _MANIFEST_TYPES)

    def manifest(self, method: str) -> requests.Response:
        """Request the image's manifest, with an anonymous token if the registry asks for one."""
        session, url = self._session, f"{self._url}/manifests/{self._version}"
        response = session.request(method, url, timeout=_TIMEOUT_S)
        challenge = dict(re.findall(r'(\w+)="([^"]*)"', response.headers.get("WWW-Authenticate", "")))
        if response.status_code == 401 and "realm" in challenge:
            grant = session.get(challenge.pop("realm"), params=challenge, timeout=_TIMEOUT_S).json()
            session.headers["Authorization"] = f"Bearer {grant.get('token') or grant['access_token']}"
            response = session.request(method, url, timeout=_TIMEOUT_S)
        return response

    def architectures(self, manifest: dict[str, Any]) -> set[str]:
        """Return the CPU architectures of a multi-platform index, or of a single image's manifest."""
        if "manifests" in manifest:
            platforms = (entry.get("platform", {}) for entry in manifest["manifests"])
            return {platform.get("architecture", "unknown") for platform in platforms} - {"unknown"}
        config = self._session.get(f"{self._url}/blobs/{manifest['config']['digest']}", timeout=_TIMEOUT_S)
        return {config.json()["architecture"]}


def check_image(image: str, cpu: str) -> Verdict:
    """Check that an image exists and is built for the CPU architecture `cpu`."""
    with requests.Session() as session:
        repository = _Repository(image, session)
        registry = repository.registry
        try:
            response = repository.manifest("GET")
            if response.status_code == 404:
                return False, f"{registry} has no {split_registry(image)[1]}"
            if response.status_code != 200:
                return None, f"{registry} answered {response.status_code}: the image is private, or its name is wrong"
            built_for = repository.architectures(response.json())
        except (requests.RequestException, KeyError, ValueError):
            return None, f"{registry} cannot be reached from here"
    return cpu in built_for, f"built for {', '.join(sorted(built_for))}; the nodes are {cpu}"


def current_digest(image: str) -> str | None:
    """Return the digest to which an image's tag now points, or None if the registry does not give it anonymously.

    A HEAD request does not count against the registry's pull limit.
    """
    with requests.Session() as session, contextlib.suppress(requests.RequestException, KeyError, ValueError):
        digest = _Repository(image, session).manifest("HEAD").headers["Docker-Content-Digest"]
        return digest if re.fullmatch(r"sha256:[0-9a-f]{64}", digest) else None
    return None


def check_model(model: str) -> Verdict:
    """Check that Hugging Face has a model, using HF_TOKEN if it is set."""
    endpoint, token = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/"), os.environ.get("HF_TOKEN")
    if os.environ.get("HF_HUB_OFFLINE", "0") not in ("0", ""):
        return None, "HF_HUB_OFFLINE is set"
    try:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        response = requests.get(f"{endpoint}/api/models/{model}", headers=headers, timeout=_TIMEOUT_S)
    except requests.RequestException:
        return None, "Hugging Face cannot be reached from here"
    if response.status_code in (401, 404):  # Hugging Face also returns 401 for a name that does not exist.
        return False, "Hugging Face has no such model, or it is private"
    return (True, "found on Hugging Face") if response.ok else (None, f"Hugging Face answered {response.status_code}")
