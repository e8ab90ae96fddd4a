"""Faults, and the one table that reads their cause out of logs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

HINTS = {
    "out_of_memory": "Lower mem-fraction-static or gpu-memory-utilization, or the batch size, or use more GPUs.",
    "bad_argument": "Correct or remove the setting. `slurm-bench doctor --deep RECIPE` checks flags against the image.",
    "image": "Check the image's name, tag and architecture, and that it holds the program.",
    "model": "Check the model's name or path, the cluster's mounts and models, and HF_TOKEN for a gated one.",
    "fabric": "Check the RDMA devices with ibv_devinfo, or set fabric and interface in the cluster file.",
    "startup_timeout": "Read the log. If it was still loading, raise timeouts.startup.",
    "server_crash": "Read the log, and the job's diagnostics folder.",
    "stall": "Read the job's diagnostics folder. If a prefill really takes this long, raise timeouts.stall.",
    "client": "Read the client's log.",
    "token_mismatch": "Check that the server honours ignore_eos and the lengths, or widen load.tolerance.",
    "request_errors": "Read requests.jsonl and the servers' logs.",
    "kv_transfer": "Read the decode workers' and the router's logs, and check kv-transfer-config and the fabric.",
    "accuracy": "Read the samples in the job's accuracy folder.",
    "time_limit": "Rerun the unfinished points, or raise timeouts.job.",
    "preempted": "Rerun the unfinished points, or set retries.",
    "node_failure": "A rerun avoids the node.",
    "disk_full": "Free some space, then rerun.",
    "cancelled": "Rerun it when you want it.",
    "unknown": "Read the job's slurm.log.",
}
ENDS_JOB = ("node_failure", "disk_full", "time_limit", "preempted", "cancelled")


class Fault(Exception):
    """Why a point has no result. `blames_node` makes a rerun avoid the node, and allows a retry."""

    def __init__(self, kind: str, headline: str, **details: Any) -> None:
        super().__init__(headline)
        self.kind, self.headline, self.details = kind, headline, details

    def to_dict(self) -> dict[str, Any]:
        error: dict[str, Any] = {**dict.fromkeys(("role", "process", "node", "line", "log")), **self.details}
        error["hint"] = error.get("hint") or HINTS[self.kind]
        error.setdefault("blames_node", self.kind in ("node_failure", "disk_full") and bool(error["node"]))
        evidence = [error["line"]] if error["line"] and not error.get("tail") else error.get("tail") or []
        advice = (f"Log: {error['log']}. " if error["log"] else "") + error["hint"]
        return {"kind": self.kind, "message": "\n  ".join([self.headline, *evidence, advice]), **error}


class Signature(NamedTuple):
    kind: str
    pattern: str
    hint: str | None = None
    blames_node: bool = False
    echo: bool = False
    """A line that follows from another process's death as readily as from a fault of its own."""


LARGER_CACHE = (
    "Enlarge the KV cache (mem-fraction-static, gpu-memory-utilization, or a flag that fixes its size), "
    "lower the context length, or use more GPUs."
)
DOES_NOT_FIT = r"exceeds the maximum (allowed length|number of tokens)"
"""SGLang's answer to a request that is within the context length, and larger than the KV cache."""
_INVALID_CONFIG = r"validation errors? for \w+(Config|Args)"
PORT_IN_USE = r"[Aa]ddress already in use|EADDRINUSE|port .{0,40}is not available"
SIGNATURES = (
    Signature("disk_full", r"No space left on device|no space left on device|Disk quota exceeded", blames_node=True),
    # PyTorch, vLLM and SGLang
    Signature("out_of_memory", r"OutOfMemoryError|(CUDA|HIP)( error:)? out of memory|hipErrorOutOfMemory"),
    Signature("out_of_memory", r"Free memory on device .* is less than desired GPU memory utilization"),
    Signature(
        "out_of_memory",
        r"No available memory for the cache blocks|larger than the available KV cache|Not enough memory\. Please",
        LARGER_CACHE,
    ),
    Signature("out_of_memory", r"(Prefill|Decode) out of memory|Out of static heap memory"),
    Signature("out_of_memory", r"oom[-_]kill|Exceeded job memory limit", "Raise the cluster's memory_gb_per_gpu."),
    Signature("bad_argument", r"error: (unrecognized arguments|argument |ambiguous option|the following arguments)"),
    Signature("bad_argument", rf"No such option|error: unexpected argument|{_INVALID_CONFIG}"),
    Signature("bad_argument", r"is greater than the derived (max_model_len|context_length)|must be divisible by"),
    Signature(
        "bad_argument",
        r"was removed in SGLang",
        "Replace the setting. If the planner made it, say which release runs with deployment.engine.version.",
    ),
    Signature("bad_argument", r"(?i:(page.size|kv.cache.dtype) mismatch)", "Give prefill and decode the same value."),
    # Hugging Face and transformers
    Signature("model", r"RepositoryNotFoundError|GatedRepoError|LocalEntryNotFoundError|HFValidationError"),
    Signature("model", r"is not a local folder and is not a valid model identifier|Cannot access gated repo"),
    Signature("model", r"Invalid repository ID or local directory|Repo id must be in the form|SafetensorError"),
    Signature("model", r"Model architectures .* are not supported|does not recognize this architecture"),
    Signature("model", r"Cannot find any model weights|We couldn't connect to .* to load"),
    Signature(
        "model",
        r"IncompleteSnapshotError|TokenizerError: Failed to load",
        "Offline, the cache must hold every file of the model. Download them all, or name a folder in the cluster's "
        "models.",
    ),
    # Docker, podman, pyxis, enroot and Apptainer
    Signature(
        "node_failure",
        r"Cannot connect to the Docker daemon|failed to connect to the docker API|OCI runtime create failed"
        r"|nvidia-container-cli: .*error|could not select device driver|pyxis: couldn't start container"
        r"|Failed to create user namespace",
        "The node's container runtime is broken. A rerun avoids the node.",
        blames_node=True,
    ),
    Signature("image", r"manifest unknown|manifest for .* not found|pull access denied|no matching manifest for"),
    Signature("image", r"[Ee]xec format error|pyxis: failed to import|URL .* returned error code: 40[14]"),
    Signature("image", r"No module named '?(sglang|vllm)|: (command )?not found|no kernel image is available"),
    Signature("image", r"CUDA driver version is insufficient|driver on your system is too old"),
    # Drivers
    Signature(
        "node_failure",
        r"uncorrectable ECC error|GPU has fallen off the bus|Unable to determine the device handle for GPU",
        "A GPU of the node is broken. A rerun avoids the node.",
        blames_node=True,
    ),
    # NCCL, RCCL, MoRI, NIXL, Mooncake and UCX
    Signature("fabric", r"ibv_\w+(\(\))? failed|NET/IB ?: Got completion .*with (status|error)|No RDMA devices? found"),
    Signature("fabric", r"(?i:no active rdma device)|transport retry counter exceeded|NIXL_ERR_BACKEND"),
    Signature("fabric", r"Bootstrap : no socket interface found|Mooncake Transfer Engine initialization failed"),
    Signature("fabric", r"KVTransferError|(Prefill|Decode) transfer failed|nccl(System|Remote)Error", echo=True),
    Signature("server_crash", PORT_IN_USE, "Another process took the port. Rerun."),
    Signature("server_crash", r"illegal memory access|Memory access fault by GPU|HSA_STATUS_ERROR|Segmentation fault"),
    Signature("server_crash", r"device-side assert triggered|Fatal Python error|panicked at"),
    Signature("stall", r"Watchdog timeout|Watchdog caught collective operation timeout", echo=True),
    Signature("server_crash", r"EngineDeadError|Engine core initialization failed", echo=True),
    Signature("server_crash", r"Connection (reset|closed) by", echo=True),
    Signature("server_crash", r"Received sigquit from a child|died unexpectedly|Broken ?[Pp]ipe|EOFError", echo=True),
)  # fmt: skip
FATAL = re.compile(
    rb"Scheduler hit an exception|EngineCore (failed to start|encountered a fatal error)|WorkerProc failed to start"
)
"""The engine is lost once it prints one of these, though its main process may linger for minutes."""
_HARMLESS = re.compile(r"\b(WARNING|Warning|INFO|DEBUG)\b|\w+Warning:|Failed to import|Ignore import error")
_EXCEPTION = re.compile(r"\b[A-Z]\w*(Error|Exception)(: |$)")

_PROCESS_TAG = re.compile(r"^\S*\(\w+ pid=\d+\)\S*( ERROR [^\]]*\])?")


class Cause(NamedTuple):
    signature: Signature
    process: str
    line: str


def _is_harmless(line: str) -> bool:
    """A log line of a low level, or of an optional import. An exception's own text may well begin with "Warning"."""
    level = _HARMLESS.search(line[:120])
    return bool(level and "ERROR" not in line[:120] and not _EXCEPTION.search(line[: level.start()]))


def _with_reasons(lines: list[tuple[float, str, str]]) -> Iterator[tuple[float, str, str]]:
    """pydantic says that there is an error on one line, and which on the next two."""
    for at, (when, process, line) in enumerate(lines):
        if re.search(_INVALID_CONFIG, line):
            following = [text for _, source, text in lines[at + 1 : at + 3] if source == process]
            reasons = [_PROCESS_TAG.sub("", text).partition(" [type=")[0].strip() for text in following]
            line = ": ".join([line, *(text for text in reasons if text and not text.startswith("For further"))])
        yield when, process, line


def first_cause(lines: Iterable[tuple[float, str, str]], culprit: str | None = None) -> Cause | None:
    """The line that began it, among (time, process, line).

    The earliest known cause wins. Failing that, the culprit's first exception; and only then an echo.
    """
    best: tuple[tuple[int, float], Cause] | None = None
    for when, process, line in _with_reasons(list(lines)):
        if _is_harmless(line):
            continue
        signature = next((known for known in SIGNATURES if re.search(known.pattern, line)), None)
        if signature:
            rank = (2 if process == culprit else 3) if signature.echo else 0
        elif process == culprit and _EXCEPTION.search(line):
            signature, rank = Signature("server_crash", ""), 1
        else:
            continue
        if best is None or (rank, when) < best[0]:
            best = (rank, when), Cause(signature, process, line.strip()[:500])
    return best[1] if best else None


def _telling(output: Sequence[str]) -> list[str]:
    """The last lines. A report of several lines may have pushed the exception out of them, and then it comes first."""
    last = [line for line in output if re.search(r"\w", line)][-5:]
    raised = [line for line in output if _EXCEPTION.search(line) and not _is_harmless(line)][-1:]
    return [*(line for line in raised if line not in last), *last]


def from_output(default: str, headline: str, output: Sequence[str], **details: Any) -> Fault:
    """The fault of a command that failed with this output."""
    cause = first_cause(((0, "", line) for line in output), culprit=None)
    if cause is None:
        return Fault(default, headline, tail=[line[:300] for line in _telling(output)], **details)
    known = cause.signature
    return Fault(known.kind, headline, line=cause.line, hint=known.hint, blames_node=known.blames_node, **details)
