"""This module defines `Fault`, the exception for whatever fails a point."""

from __future__ import annotations

from dataclasses import dataclass, field

from slurm_bench.common.error_kinds import ERROR_KINDS
from slurm_bench.contract.results import CheckResult, Error, ErrorKind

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
    """The exception that becomes a result's `Error`. If `hint` is None, the advice comes from `ERROR_KINDS`."""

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
        return CheckResult(name, False, " ".join([self.headline, *evidence]), self.hint or ERROR_KINDS[self.kind].hint)

    def to_error(self) -> Error:
        hint = self.hint or ERROR_KINDS[self.kind].hint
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
