"""This module tells which component of the stack reported an error, from the line's form and from its traceback.

A component's wording changes with each release, but its name, its log format and its source files rarely do. So an
error that no `Signature` describes still gets the kind of its component, and advice that claims no particular cause.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from slurm_bench.contract.diagnostics import Signature
from slurm_bench.contract.results import ErrorKind


class Component(NamedTuple):
    kind: ErrorKind
    hint: str | None
    names: str | None = None
    """A pattern for the component's name, log format, source files or exception classes in a line."""
    code: str | None = None
    """A pattern for the frames of a traceback that run the component, each written as `path:function`."""
    exceptions: str = ""
    """If given, `code` counts only for the exceptions that match this pattern."""
    only_at_start: bool = False
    """True if an exception counts only outside a model's forward pass, where the same words are a kernel's check."""
    vague: bool = False
    """True if another line may give the reason for the error."""
    moves_kv: bool = False
    """True for a KV transfer library, whose errors may fail a request and leave the engine running."""


def _fabric(name: str, more_output: str) -> str:
    return f"The error is from {name}. Check fabric and interface in the cluster file. {more_output} in env logs more."


_REFUSAL = r"\b(ValueError|AssertionError|NotImplementedError|ValidationError|ArgumentTypeError)\b"
_UNSUPPORTED = (
    r"(?i:(?<!operation )(?<!protocol )(?<!function )"  # These begin the texts of errno.
    r"not (yet |currently |be )?(support|compatible|allowed|implemented|available (for|on|with))|unsupported"
    r"|n't support|only (support|available|works)|support(s|ed)? only|incompatible|mutually exclusive"
    r"|cannot be (used|enabled|set|combined)|(requires?|needs?) .*(capability|\bsm_?\d|or (higher|later|newer)))"
)
_FLAG = r"(?<![\w-])--[a-z]+[-_a-z]+"
_SETTING = rf"{_FLAG}|(?<!self\.)\b(max|num|tp|dp|ep|pp)_\w*(size|len|tokens|seqs|requests|rank)\b|parallel.size"

_RUNTIME = Component(
    "image",
    "The error is from the container runtime. Check the image's name and the cluster's runtime settings.",
    r"\bpyxis: |\benroot[- :]|^docker: |Error response from daemon|OCI runtime|nvidia-container-cli|\b(runc|crun)\b"
    r"|^FATAL: {2,}|^ERROR {2}: |\[U=\d+,P=\d+\]|container creation failed|docker://"
    r"|^\[ERROR\] (URL http|Could not process JSON|Invalid image|\S+/hooks\.d/)"
    r"|(?<![/.])(?i:\b(apptainer|singularity|podman|\w*squashfs)\b)"  # An engine's error may only quote such a path.
    r"|(^Error: |level=(error|fatal) ).*\b(containers?|image|layer|blob|registry|overlay\w*|CDI|cgroup|namespace)\b",
)
_LIBRARIES = (
    _RUNTIME,
    Component(
        "fabric",
        _fabric("DeepEP or NVSHMEM", "NVSHMEM_DEBUG=INFO"),
        r"(?i:deep_?ep|nvshmem|rocshmem|ibgda)|EPException|non-zero status: ",
        r"/deep_ep/|/nvshmem",
    ),
    Component(
        "fabric",
        _fabric("MoRI", "MORI_GLOBAL_LOG_LEVEL=INFO"),
        r"\b(MoRI|MORI|[Mm]ori[A-Z:.]|moriio)|\bmori(/src|/include|\])"
        r"|\[(application|io|shmem|ops)\] \[(error|critical)",
        r"/mori/(?!\.)\w+(/\w+)?\.py|moriio",
        moves_kv=True,
    ),
    Component(
        "fabric",
        _fabric("Mooncake", "MC_LOG_LEVEL=TRACE"),
        r"(?i:mooncake|transfer ?engine)|\b(\w+_transport|rdma_\w+|transfer_\w+|worker_pool|topology)\.cpp:\d+\]",
        r"mooncake",
        moves_kv=True,
    ),
    Component(
        "fabric",
        _fabric("UCX", "UCX_LOG_LEVEL=info"),
        r"\b(UCX|ucx|uc[ptx]_\w+)\b|^\[\S+:\d+:\w+:\d+\] +\w+\.\w+:\d+",
        moves_kv=True,
    ),
    Component("fabric", _fabric("NIXL", "NIXL_LOG_LEVEL=DEBUG"), r"(?i:\bnixl)", r"nixl", moves_kv=True),
    Component(
        "fabric",
        _fabric("NCCL or RCCL", "NCCL_DEBUG=INFO"),
        r"\b[NR]CCL (WARN|[Ee]rror|failure|communicator)|\bnccl[A-Z]\w+|(?i:failed,? nccl)|DistBackendError",
        r"pynccl",
    ),
    Component(
        "fabric",
        "The ranks could not reach each other. Check interface in the cluster file, and the other ranks' logs.",
        r"\b[Gg]loo\b|\[c10d\]|TCPStore|Dist(Network|Store)Error|\b(PMIX|ORTE|PRTE|MPI_(Init|ERR_)\w*|MPI error)\b"
        r"|\b(etcd|NATS|nats)\b|Cannot assign requested address",
        r"torch/distributed/rendezvous|:(init_process_group|_new_process_group_helper)$",
    ),
    Component(
        "fabric",
        "The error is from the RDMA stack. Check the devices with ibv_devinfo, and fabric in the cluster file.",
        r"\bibv_\w+|\bRDMA\b|[a-z]Rdma[A-Z]|\b(mlx5|ionic|bnxt_re)(_\d+)?:|libfabric|\bfi_[a-z]+\b"
        r"|(local|remote) (protection|access|operation|length|invalid request) error|IBV_WC_",
    ),
    Component(
        "fabric",
        "The error is from the KV transfer library. Check fabric and interface in the cluster file.",
        r"^[EF]\d{4,8} [\d:.]+ +\d+ \w+\.cpp:\d+\] ",  # Mooncake and NIXL log in glog's format, without brackets.
        moves_kv=True,
    ),
    Component(
        "model",
        None,
        r"huggingface_hub|hf_transfer|huggingface\.co|hf\.co\b|\bHf[A-Z]\w+Error|\bxet\b"
        r"|CAS service|Consistency check failed|[Ss]afetensor|modelscope",
        r"/huggingface_hub/(?!dataclasses)|/modelscope/|/safetensors/|transformers/utils/hub",
    ),
    Component(
        "image",
        "A kernel could not be compiled. Read the compiler's output in the log, or take another image.",
        r"\b(nvcc|hipcc|ptxas|[Nn]inja|cicc|NVCC|NVRTC|nvrtc|CUDA_HOME)\b|/(gcc|g\+\+|c\+\+|cc|ld)[':]"
        r"|\.(h|hpp|cuh|cu|cpp|c)(:\d+:\d+|\(\d+\)): (fatal )?error",
        r"cpp_extension|/jit/(core|cpp_ext)|triton/runtime/build",
    ),
)
"""The components that are known by name, in the order of matching. A library precedes those that it uses."""
_ENGINE_PARTS = (
    Component(
        "server_crash",
        "A GPU kernel or library failed. Read the traceback in the log. It may be a bug of this engine release.",
        r"\b(CUDA|HIP|[Cc]uda|cuDNN)( \w+)? ([Ee]rror|failure)|\b(CU|HIP|ROC)\w+_STATUS_|\b(cuda|hip)Error|CUDA_ERROR_"
        r"|AcceleratorError",
    ),
    Component(
        "image",
        "The error is about a package or its version. Check the setup and mounts, or take another image.",
        r"AttributeError: (partially initialized )?module '|'_OpNamespace'|operator \S+ does not exist"
        r"|(?i:(upgrade|(?<!-)install) (it|the|\S+ (with|via|to|using|by))|pip install|is not installed)"
        r"|(?i:version.* (mismatch|does not match|is required|or (later|higher|newer)))|PackageNotFoundError"
        r"|(?i:failed to import|could not be imported)"
        r"|(?i:(runtime|library) failed to load|(failed to|could not|cannot) (load|find) .*(librar|\.so\b))",
    ),
    Component(
        "model",
        "The error is about the model's configuration or tokenizer. Check its files, or take a newer image.",
        r"(?i:(model type|architectures?) .*not (support|recogni)|unsupported model|config\.json)"
        r"|Config' object has no attribute|(?i:unknown architecture)"
        r"|(?i:\b(tokenizer(?! ?(manager|worker))|tiktoken|sentencepiece)\b)",
        r"transformers/(models/auto|configuration_|tokenization_|processing_|dynamic_module)|transformers_modules/",
    ),
    Component(
        "image",
        "A package failed while it was imported. Check any setup and mounts that change it, or take another image.",
        code=r"-packages/.*:<module>$",
    ),
    Component(
        "image", "The engine runs a program that it cannot find.", code=r":_execute_child$", exceptions="FileNotFound"
    ),
    Component("bad_argument", None, rf"(Error|Exception|ERROR|[Ee]rror:).*{_UNSUPPORTED}|{_REFUSAL}.*{_FLAG}"),
    Component("bad_argument", None, rf"ValueError.*(exceeds|(greater|larger|less|smaller) than).*({_SETTING})"),
    Component("bad_argument", None, rf"{_REFUSAL}.*({_SETTING})", only_at_start=True),
    Component(
        "bad_argument",
        "The engine refused a value. Find the setting behind it, in the recipe or in the model's configuration.",
        r"ValueError: .*(?i:\b(must|should|requires?|please|invalid|unknown|unrecognized|exceeds)\b)"
        r"|AssertionError: .*(?i:\b(must|should|requires?|please)\b)|RuntimeError: .*(?i:requires|please (set|use))",
        only_at_start=True,
    ),
    Component(
        "bad_argument",
        "The engine may not use this path. Check the cluster's mounts, and the variables that name its caches.",
        r"PermissionError|Read-only file system",
    ),
    Component(
        "model",
        "The weights do not load into this engine's model. Check the checkpoint, its quantization and the image.",
        r"(?i:checkpoint|state_dict|size mismatch for)|KeyError: '[\w.]*(layers\.\d|\.weight|_proj)",
        r":_?(load_\w*weights?\w*|\w*weight_loader\w*|_load_w\d+|_load_module|\w*weights_iterator)$",
    ),
    Component(
        "bad_argument",
        None,
        rf"(Assertion|assert ).*({_SETTING})",
        r"/(arg_utils|server_args|llm_args|cli_args|argparse)\.py|/config(/\w+)?\.py|/configs/model_config",
        exceptions=_REFUSAL,
        only_at_start=True,
    ),
    Component(
        "fabric",
        "The engine could not reach an address. Check that address, and interface in the cluster file.",
        r"No route to host|Network is unreachable|Name or service not known|gaierror|ZMQError: No such device",
    ),
    Component(
        "stall",
        "The engine gave up waiting for one of its ranks. Read the job's diagnostics folder.",
        code=r"shm_broadcast|:(run_busy_loop|execute_model)$",
        exceptions="TimeoutError",
        vague=True,
    ),
)
"""What an error with no library's name in it is about, judged by its class, its vocabulary and the code that ran."""
_FORWARD_PASS = re.compile(r":(forward\w*|execute_model|event_loop\w*)$")
_OF_A_TRANSFER = re.compile(r"(?i)\btransfer\b(?! engine)|handshake|xfer|\bslice\b|disconnect|retry counter")


def names_a_library(line: str) -> bool:
    return any(library.names and re.search(library.names, line) for library in _LIBRARIES)


def _has_spoken(component: Component, line: str) -> bool:
    return bool(component.names and re.search(component.names, line))


def _has_raised(component: Component, line: str, frames: Sequence[str]) -> bool:
    code = component.code
    return bool(code and re.search(component.exceptions, line) and any(re.search(code, frame) for frame in frames))


def classify(line: str, frames: Sequence[str]) -> Signature | None:
    """Return the signature of the component that reported an error, or None if the component is not known.

    `frames` is the traceback of an exception. An error that was only logged has none.
    """
    # The module that `python -m` runs is no import.
    frames = [frame for caller, frame in zip(["", *frames], frames) if not ("runpy" in caller and "<module>" in frame)]
    in_forward_pass = any(map(_FORWARD_PASS.search, frames))
    parts = [part for part in _ENGINE_PARTS if not (part.only_at_start and in_forward_pass)]
    candidates = [
        *(library for library in _LIBRARIES if _has_spoken(library, line)),
        *(library for library in _LIBRARIES if _has_raised(library, line, frames)),
        *(part for part in parts if _has_spoken(part, line) or _has_raised(part, line, frames)),
    ]
    if not candidates:
        return None
    component = candidates[0]
    is_transfer = component.moves_kv and bool(_OF_A_TRANSFER.search(line))
    return Signature(component.kind, "", component.hint, vague=component.vague, transfer=is_transfer)
