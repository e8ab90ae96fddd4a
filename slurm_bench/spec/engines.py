"""The programs that serve a model."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from slurm_bench.errors import FieldError
from slurm_bench.spec.base import Spec, by_kind, one_in
from slurm_bench.spec.values import EMPTY, Args, Env, Json, Line, Text, listed


def _words(command: Any) -> Any:
    try:
        return shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise ValueError(f"cannot be split into arguments: {error}. Close the quote, or write a list.") from None


def _version(version: str) -> str:
    if not re.fullmatch(r"v?\d+(\.\d+)*[\w.+]*", version):
        raise ValueError(f'must be a version such as 0.1.15, not "{version}".')
    return version.removeprefix("v")


def _mount(mount: str) -> str:
    if not re.fullmatch(r"~?/[^:,]*(:~?/[^:,]*(:r[ow])?)?", mount):
        form = "/path/on/the/nodes:/path/in/the/container, or begin with ~/, with :ro if read-only and no commas"
        raise ValueError(f'must be {form}, not "{mount}".')
    return mount if ":" in mount else f"{mount}:{mount}"


def _file_names(files: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in files:
        if not re.fullmatch(r"(\w[\w.+-]{0,99}/)*\w[\w.+-]{0,99}", name):
            raise FieldError(
                (name,), "is not a name such as store.json: use letters, digits, and . _ - / between them."
            )
        if any(other.startswith(f"{name}/") for other in files):
            raise FieldError((name,), "is both a file and a folder. Rename one.")
    return files


Files = Annotated[Json, AfterValidator(_file_names)]
Command = Annotated[
    tuple[Text, ...], Field(min_length=1), BeforeValidator(_words), WithJsonSchema({"type": ["array", "string"]})
]
Version = Annotated[Text, AfterValidator(_version)]
_OneOrMore = WithJsonSchema({"type": ["array", "string"]})
Mounts = Annotated[tuple[Annotated[Line, AfterValidator(_mount)], ...], BeforeValidator(listed), _OneOrMore]
Setup = Annotated[tuple[Text, ...], BeforeValidator(listed), _OneOrMore]


class Program(Spec):
    kind: str
    image: Line | None = None
    """Container image, or an alias from the cluster's `images`."""
    args: Args = EMPTY
    """Flags: true is a bare flag, null leaves it out, false turns it off, a list is several values, a mapping JSON."""
    env: Env = EMPTY


class EngineBase(Program):
    mounts: Mounts = ()
    """Folders or files of the cluster, such as a patched checkout, and where the container has each."""
    setup: Setup = ()
    """Shell lines that run in the container, before the engine."""
    wrapper: Command | None = None
    """A command to start the engine with, such as numactl."""
    files: Files = EMPTY
    """Texts by name, written into the folder `{files}` of each worker. A mapping is written as JSON."""


class VLLM(EngineBase):
    """vLLM, started as `vllm serve`.

    Example:
        sb.VLLM(image="vllm/vllm-openai:v0.27.1", args={"max-model-len": 8192})
    """

    kind: Literal["vllm"] = "vllm"


class SGLang(EngineBase):
    """SGLang, started as `python3 -m sglang.launch_server`.

    Example:
        sb.SGLang(image="lmsysorg/sglang:v0.5.12", args={"kv-cache-dtype": "fp8_e4m3"})
    """

    kind: Literal["sglang"] = "sglang"
    version: Version | None = None
    """The release that runs, where the image's tag does not say. SGLang 1.0 changed the flags of DP attention."""


class TRTLLM(EngineBase):
    """TensorRT-LLM, started as `trtllm-serve`. `args` holds its YAML options and its flags alike.

    Example:
        sb.TRTLLM(image="tensorrt-llm.sqsh", args={"max_seq_len": 9216, "kv_cache_config": {"dtype": "fp8"}})
    """

    kind: Literal["trtllm"] = "trtllm"


class ATOM(EngineBase):
    """AMD's ATOM, started as `python3 -m atom.entrypoints.openai_server`.

    Example:
        sb.ATOM(image="rocm/atom:latest", args={"kv_cache_dtype": "fp8"})
    """

    kind: Literal["atom"] = "atom"


class CustomEngine(EngineBase):
    """Any OpenAI-compatible server. No shell runs the command; `{model}`, `{host}` and `{port}` are filled in.

    Example:
        sb.CustomEngine(command="transformers serve {model} --host {host} --port {port}")
    """

    kind: Literal["custom"] = "custom"
    command: Command
    health: Line | None = None
    """A path that answers 200 once the server is up. By default /health, or /v1/models where that is missing."""


ENGINE_MODELS = by_kind(VLLM, SGLang, TRTLLM, ATOM, CustomEngine)
"""`stack.engines.add` adds to it."""
Engine = Annotated[VLLM | SGLang | TRTLLM | ATOM | CustomEngine, one_in(ENGINE_MODELS)]
