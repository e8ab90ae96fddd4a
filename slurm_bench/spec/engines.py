"""Define the inference engines, and the fields that they share with routers and external clients."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from slurm_bench.errors import FieldError
from slurm_bench.spec import signatures
from slurm_bench.spec.base import Spec, by_kind, one_of_kinds
from slurm_bench.spec.values import (
    EMPTY,
    LIST_OR_TEXT,
    Accepts,
    Args,
    Env,
    Json,
    Line,
    Location,
    Names,
    Text,
    wrap_in_list,
)


def _split_command(command: Any) -> Any:
    try:
        return shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise ValueError(f"cannot be split into arguments: {error}. Close the quote, or write a list.") from None


def _parse_version(version: str) -> str:
    if not re.fullmatch(r"v?\d+(\.\d+)*[\w.+]*", version):
        raise ValueError(f'must be a version such as 0.1.15, not "{version}".')
    return version.removeprefix("v")


def _parse_mount(mount: str) -> str:
    if not re.fullmatch(r"~?/[^:,]*(:~?/[^:,]*(:r[ow])?)?", mount):
        form = "/path/on/the/nodes:/path/in/the/container, or begin with ~/, with :ro if read-only and no commas"
        raise ValueError(f'must be {form}, not "{mount}".')
    return mount if ":" in mount else f"{mount}:{mount}"


def _check_file_names(files: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in files:
        if not re.fullmatch(r"(\w[\w.+-]{0,99}/)*\w[\w.+-]{0,99}", name):
            problem = "is not a name such as store.json: use letters, digits, and . _ - / between them."
            raise FieldError((name,), problem)
        if any(other.startswith(f"{name}/") for other in files):
            raise FieldError((name,), "is both a file and a folder. Rename one.")
    return files


Files = Annotated[Json, AfterValidator(_check_file_names)]
Command = Annotated[
    tuple[Text, ...],
    Field(min_length=1),
    BeforeValidator(_split_command),
    LIST_OR_TEXT,
    Accepts("str | Sequence[str | float | Path]"),
]
Version = Annotated[Text, AfterValidator(_parse_version)]
Mounts = Annotated[
    tuple[Annotated[Location, AfterValidator(_parse_mount)], ...], BeforeValidator(wrap_in_list), LIST_OR_TEXT
]
Setup = Annotated[tuple[Text, ...], BeforeValidator(wrap_in_list), LIST_OR_TEXT]


class Program(Spec):
    """The fields that engines, routers and external clients have in common."""

    kind: str
    image: Location | None = None
    """The container image, or an alias from the cluster's `images`. A cluster with `runtime: none` ignores it."""
    args: Args = EMPTY
    """Command-line flags, as a mapping such as `{max-model-len: 8192}`, or as text pasted from a command line.

    In a mapping, true gives a bare flag, null omits the flag, and false turns it off. A list gives several values, and
    a nested mapping is passed as JSON. `plan` refuses a flag that it sets itself, such as `port`, and names the field
    to use.
    """
    env: Env = EMPTY
    """Environment variables for the program. No shell expands their values, so `$HOME` stays text."""


class EngineBase(Program):
    mounts: Mounts = ()
    """Folders or files to mount, such as a patched checkout, each as /path/on/the/nodes:/path/in/the/container."""
    setup: Setup = ()
    """Shell lines that run in the container before the engine starts. Variables that they export reach the engine."""
    wrapper: Command | None = None
    """A command that is put in front of the engine's command, such as `numactl -m 0,1`."""
    files: Files = EMPTY
    """File contents by file name, written into each worker's `{files}` folder. A mapping is written as JSON."""
    unchecked_args: Names = ()
    """The names of flags in `args` that `plan` must pass on, although it takes them for typos or for another engine's
    flags. Use this for a flag that your image has and slurm-bench does not know yet. It changes no point id.
    """


class VLLM(signatures.VLLM, EngineBase, init=False):
    """vLLM, started as `vllm serve`.

    Example:
        sb.VLLM(image="vllm/vllm-openai:v0.27.1", args={"max-model-len": 8192})
    """

    kind: Literal["vllm"] = "vllm"
    """The name that selects this engine in a recipe."""
    version: Version | None = None
    """The vLLM release in the image, if the image's tag does not show it. `plan` refuses what a release gets wrong."""


class SGLang(signatures.SGLang, EngineBase, init=False):
    """SGLang, started as `python3 -m sglang.launch_server`.

    Example:
        sb.SGLang(image="lmsysorg/sglang:v0.5.12", args={"kv-cache-dtype": "fp8_e4m3"})
    """

    kind: Literal["sglang"] = "sglang"
    """The name that selects this engine in a recipe."""
    version: Version | None = None
    """The SGLang release in the image, if the image's tag does not show it.

    The release matters because SGLang 1.0 changed the flags for DP attention.
    """


class TRTLLM(signatures.TRTLLM, EngineBase, init=False):
    """TensorRT-LLM, started as `trtllm-serve`. `args` holds both its YAML options and its command-line flags.

    Example:
        sb.TRTLLM(image="tensorrt-llm.sqsh", args={"max_seq_len": 9216, "kv_cache_config": {"dtype": "fp8"}})
    """

    kind: Literal["trtllm"] = "trtllm"
    """The name that selects this engine in a recipe."""


class ATOM(signatures.ATOM, EngineBase, init=False):
    """AMD's ATOM, started as `python3 -m atom.entrypoints.openai_server`.

    Example:
        sb.ATOM(image="rocm/atom:latest", args={"kv_cache_dtype": "fp8"})
    """

    kind: Literal["atom"] = "atom"
    """The name that selects this engine in a recipe."""
    version: Version | None = None
    """The day on which the image's ATOM was built, such as 2026.8.20, if the image's tag does not show it."""


class CustomEngine(signatures.CustomEngine, EngineBase, init=False):
    """Any OpenAI-compatible server, started by a command of your own.

    Example:
        sb.CustomEngine(command="transformers serve {model} --host {host} --port {port}")
    """

    kind: Literal["custom"] = "custom"
    """The name that selects this engine in a recipe."""
    command: Command
    """The command that starts the server, as one string or as a list of arguments. No shell runs it.

    `{model}`, `{host}` and `{port}` are filled in. `{host}` is 127.0.0.1 unless another node must reach the server. The
    server must report `usage` in its stream, and cannot span nodes or be disaggregated.
    """
    health: Line | None = None
    """A URL path that returns 200 once the server is up. The default is /health, or /v1/models if that is missing."""


ENGINE_MODELS = by_kind(VLLM, SGLang, TRTLLM, ATOM, CustomEngine)
"""The model of each engine that a recipe can name, by kind. `stack.engines.add` registers more."""
Engine = Annotated[VLLM | SGLang | TRTLLM | ATOM | CustomEngine, one_of_kinds(ENGINE_MODELS)]
