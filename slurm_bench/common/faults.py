"""This module defines `Fault`, the exception for whatever fails a point, and the advice for each kind of fault."""

from __future__ import annotations

from dataclasses import dataclass, field

from slurm_bench.contract.results import CheckResult, Error, ErrorKind

HINTS: dict[ErrorKind, str] = {
    "out_of_memory": (
        "If the weights were still loading, give the worker more GPUs. "
        "Otherwise lower mem-fraction-static or gpu-memory-utilization, or the batch size."
    ),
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
    "cache_hits": "Check that the client repeats no prompt, or turn the engine's prefix cache off.",
    "disturbed": "Rerun it.",
    "accuracy": "Read the samples in the job's accuracy folder.",
    "profile": "Read the worker's log. `slurm-bench doctor --deep RECIPE` looks for the profiler in the image.",
    "limit": "Loosen the limit or lower the search's min, or try a deployment with more GPUs.",
    "time_limit": "Rerun the unfinished points, or raise timeouts.job.",
    "preempted": "Rerun the unfinished points, or set retries.",
    "node_failure": "A rerun avoids the node.",
    "disk_full": "Free some space, then rerun.",
    "disk_failure": "Rerun once the file system works again.",
    "slurm": "Rerun once Slurm works again.",
    "moved": "Rerun the unfinished points. Move a run only once its jobs have ended.",
    "cancelled": "Rerun it when you want it.",
    "unknown": "Read the job's slurm.log.",
}
POINT_CANCELLED = "The point was cancelled."
ENDS_JOB: set[ErrorKind] = {
    "node_failure",
    "disk_full",
    "disk_failure",
    "slurm",
    "time_limit",
    "preempted",
    "moved",
    "cancelled",
}
"""The kinds of fault that end the whole job, and not only one point or one server session."""


@dataclass(eq=False)
class Fault(Exception):
    """The exception that becomes a result's `Error`. If `hint` is None, the advice comes from `HINTS`."""

    kind: ErrorKind
    headline: str
    role: str | None = None
    process: str | None = None
    node: str | None = None
    line: str | None = None
    log: str | None = None
    hint: str | None = None
    blames_node: bool | None = None
    """Whether a rerun avoids the node, which needs evidence against that node. None means only for a `node_failure`."""
    tail: list[str] = field(default_factory=list)
    """The last lines of the log, which the message quotes in place of `line`."""
    port_in_use: bool = False
    details: list[str] = field(default_factory=list)
    """Further sentences, which the message shows below the headline."""
    other_bad_nodes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return self.headline

    def to_finding(self, name: str) -> CheckResult:
        """Return the fault as the failed check called `name`."""
        evidence = self.tail[-1:] or filter(None, [self.line])
        return CheckResult(name, False, " ".join([self.headline, *evidence]), self.hint or HINTS[self.kind])

    def to_error(self) -> Error:
        hint = self.hint or HINTS[self.kind]
        advice = f"Log: {self.log}. {hint}" if self.log else hint
        evidence = self.tail or filter(None, [self.line])
        blames_node = self.blames_node
        if blames_node is None:
            blames_node = self.kind == "node_failure" and bool(self.node)
        return Error(
            kind=self.kind,
            message="\n  ".join([self.headline, *self.details, *evidence, advice]),
            role=self.role,
            process=self.process,
            node=self.node,
            line=self.line,
            log=self.log,
            hint=hint,
            blames_node=blames_node,
            tail=self.tail,
            other_bad_nodes=self.other_bad_nodes,
        )
