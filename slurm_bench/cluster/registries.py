"""Ask a container registry whether an image exists, and Hugging Face whether a model does."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

import requests

from slurm_bench.stack.runtimes.base import split_registry, split_version

Verdict = tuple[bool | None, str]
"""True, False, or None for not checked; and why."""
_TIMEOUT_S = 3
_KINDS = (
    "oci.image.index.v1",
    "docker.distribution.manifest.list.v2",
    "oci.image.manifest.v1",
    "docker.distribution.manifest.v2",
)


def _architectures(session: requests.Session, base: str, manifest: dict[str, Any]) -> set[str]:
    if "manifests" in manifest:
        return {entry.get("platform", {}).get("architecture", "unknown") for entry in manifest["manifests"]} - {
            "unknown"
        }
    return {session.get(f"{base}/blobs/{manifest['config']['digest']}", timeout=_TIMEOUT_S).json()["architecture"]}


class _Repository:
    def __init__(self, image: str, session: requests.Session) -> None:
        registry = split_registry(image)[0]
        repository, self._version = split_version(image)
        if registry is None or registry == "docker.io":
            registry, repository = "registry-1.docker.io", repository if "/" in repository else f"library/{repository}"
        scheme = "http" if re.match(r"(localhost|127\.[\d.]+)(:|$)", registry) else "https"
        self.registry = registry
        self.base = f"{scheme}://{registry}/v2/{repository}"
        self._session = session
        session.headers["Accept"] = ", ".join(f"application/vnd.{kind}+json" for kind in _KINDS)

    def manifest(self, method: str) -> requests.Response:
        session, url = self._session, f"{self.base}/manifests/{self._version}"
        answer = session.request(method, url, timeout=_TIMEOUT_S)
        challenge = dict(re.findall(r'(\w+)="([^"]*)"', answer.headers.get("WWW-Authenticate", "")))
        if answer.status_code == 401 and "realm" in challenge:
            grant = session.get(challenge.pop("realm"), params=challenge, timeout=_TIMEOUT_S).json()
            session.headers["Authorization"] = f"Bearer {grant.get('token') or grant['access_token']}"
            answer = session.request(method, url, timeout=_TIMEOUT_S)
        return answer


def check_image(image: str, cpu: str) -> Verdict:
    with requests.Session() as session:
        repository = _Repository(image, session)
        registry = repository.registry
        try:
            answer = repository.manifest("GET")
            if answer.status_code == 404:
                return False, f"{registry} has no {split_registry(image)[1]}"
            if answer.status_code != 200:
                return None, f"{registry} answered {answer.status_code}: the image is private, or its name is wrong"
            built_for = _architectures(session, repository.base, answer.json())
        except (requests.RequestException, KeyError, ValueError):
            return None, f"{registry} cannot be reached from here"
    return cpu in built_for, f"built for {', '.join(sorted(built_for))}; the nodes are {cpu}"


def current_digest(image: str) -> str | None:
    """What the tag stands for now, if the registry tells strangers. A HEAD does not count against its pull limit."""
    with requests.Session() as session, contextlib.suppress(requests.RequestException, KeyError, ValueError):
        digest = _Repository(image, session).manifest("HEAD").headers["Docker-Content-Digest"]
        return digest if re.fullmatch(r"sha256:[0-9a-f]{64}", digest) else None
    return None


def check_model(model: str) -> Verdict:
    endpoint, token = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/"), os.environ.get("HF_TOKEN")
    if os.environ.get("HF_HUB_OFFLINE", "0") not in ("0", ""):
        return None, "HF_HUB_OFFLINE is set"
    try:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        answer = requests.get(f"{endpoint}/api/models/{model}", headers=headers, timeout=_TIMEOUT_S)
    except requests.RequestException:
        return None, "Hugging Face cannot be reached from here"
    if answer.status_code in (401, 404):  # It answers 401 for a name that does not exist.
        return False, "Hugging Face has no such model, or it is private"
    return (True, "found on Hugging Face") if answer.ok else (None, f"Hugging Face answered {answer.status_code}")
