"""This module tells from an image's name which vendor's GPUs and which engine the image was built for."""

from __future__ import annotations

import re

_AMD = re.compile(r"(?<![a-z])(rocm|mi[23]\d\d?x|gfx9\d)")
_NVIDIA = re.compile(r"(?<![a-z0-9])(cuda(?![a-z])|cu1\d)|nvcr\.io/nvidia/|tensorrt")
_UNMARKED_CUDA = re.compile(
    r"(^|/)vllm/vllm-openai([:/]|$)"
    r"|(^|/)lmsysorg/sglang([:/](latest|dev|nightly(-dev)?[-0-9a-f]*|v?\d[\d.]*((post|rc)\d+)?))?$"
)
"""The makers' default builds, which are for CUDA although their names do not say so."""
_MAKERS = {
    "vllm": r"vllm/vllm-openai(-rocm)?([:/]|$)",
    "sglang": r"lmsysorg/sglang(-rocm)?([:/]|$)",
    "trtllm": r"(nvcr\.io/)?nvidia/tensorrt-llm/release([:/]|$)",
}


def _plain_name(image: str) -> str:
    """Drop the folders of an image file and the host of a private registry, as a site names those after itself."""
    name = image.lower().partition("@")[0]
    if name.startswith(("/", "~")) or name.endswith((".sqsh", ".sif")):
        name = re.sub(r"\.(sqsh|sif)$", "", name.rpartition("/")[2]).replace("+", "/")
    name = re.sub(r"^\w+://", "", name).replace("#", "/")
    return re.sub(r"^(?!nvcr\.io/)[^/]*[.:][^/]*/", "", name)


def image_engine(image: str) -> str | None:
    """Return the kind of the engine whose makers publish this image, or None for any other image."""
    return next((kind for kind, pattern in _MAKERS.items() if re.match(pattern, _plain_name(image))), None)


def image_vendor(image: str) -> str | None:
    """Return `amd` or `nvidia`, or None if the name shows neither or both."""
    name = _plain_name(image)
    is_amd, is_nvidia = bool(_AMD.search(name)), bool(_NVIDIA.search(name) or _UNMARKED_CUDA.search(name))
    if is_amd == is_nvidia:
        return None
    return "amd" if is_amd else "nvidia"
