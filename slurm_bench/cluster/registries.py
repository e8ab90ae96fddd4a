"""Ask a container registry whether an image exists, and Hugging Face whether a model does."""

from __future__ import annotations

import os
import re
from typing import Any

import requests

from slurm_bench.stack.runtimes.base import split_registry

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


def check_image(image: str, cpu: str) -> Verdict:
    registry, name = split_registry(image)
    name, _, digest = name.partition("@")
    repository, _, tag = name.partition(":")
    if registry in (None, "docker.io"):
        registry, repository = "registry-1.docker.io", repository if "/" in repository else f"library/{repository}"
    scheme = "http" if re.match(r"(localhost|127\.[\d.]+)(:|$)", registry or "") else "https"
    base = f"{scheme}://{registry}/v2/{repository}"
    url = f"{base}/manifests/{digest or tag or 'latest'}"
    try:
        with requests.Session() as session:
            session.headers["Accept"] = ", ".join(f"application/vnd.{kind}+json" for kind in _KINDS)
            answer = session.get(url, timeout=_TIMEOUT_S)
            challenge = dict(re.findall(r'(\w+)="([^"]*)"', answer.headers.get("WWW-Authenticate", "")))
            if answer.status_code == 401 and "realm" in challenge:
                grant = session.get(challenge.pop("realm"), params=challenge, timeout=_TIMEOUT_S).json()
                session.headers["Authorization"] = f"Bearer {grant.get('token') or grant['access_token']}"
                answer = session.get(url, timeout=_TIMEOUT_S)
            if answer.status_code == 404:
                return False, f"{registry} has no {name}"
            if answer.status_code != 200:
                return None, f"{registry} answered {answer.status_code}: the image is private, or its name is wrong"
            built_for = _architectures(session, base, answer.json())
    except (requests.RequestException, KeyError, ValueError):
        return None, f"{registry} cannot be reached from here"
    return cpu in built_for, f"built for {', '.join(sorted(built_for))}; the nodes are {cpu}"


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
