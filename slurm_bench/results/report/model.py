"""Define what a report says, as data. The HTML page and the Markdown only lay it out, so they cannot disagree.

Every string here is plain text, which each template escapes in its own way.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import ClassVar

from slurm_bench.results.comparison.iso import Target
from slurm_bench.results.history.history import History
from slurm_bench.results.result import Result
from slurm_bench.results.searches import SearchRanking
from slurm_bench.results.workloads import WorkloadGroup


class Urgency(IntEnum):
    """The order of the summary's findings. The worst news comes first."""

    REGRESSION = 0
    FAILURE = 1
    WARNING = 2
    ANSWER = 3
    CHANGE = 4
    NOTE = 5


@dataclass(frozen=True)
class Finding:
    """One statement of the summary that opens the report."""

    urgency: Urgency
    text: str
    details: Sequence[str] = ()
    heading: str = ""
    section: str = ""
    """The id of the section that has the evidence."""


@dataclass(frozen=True)
class Heading:
    kind: ClassVar[str] = "heading"
    text: str


@dataclass(frozen=True)
class Paragraph:
    kind: ClassVar[str] = "paragraph"
    text: str


@dataclass(frozen=True)
class Advice:
    """A paragraph that says what to do. It stands out from the text around it."""

    kind: ClassVar[str] = "advice"
    text: str


@dataclass(frozen=True)
class Bullets:
    kind: ClassVar[str] = "bullets"
    items: Sequence[str]


@dataclass(frozen=True)
class Code:
    kind: ClassVar[str] = "code"
    text: str
    language: str = ""


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    """The exact number by which the page sorts the row."""
    interval: str = ""
    remark: str = ""
    is_struck: bool = False
    """Whether the value cannot be trusted. It is struck out, and the page sorts its row last."""


@dataclass(frozen=True)
class Row:
    cells: Sequence[Cell]
    tooltip: str = ""
    shares: Mapping[str, float] = field(default_factory=dict)
    """The fractions of a whole that the cells give as numbers, and that the page also draws as a bar."""


@dataclass(frozen=True)
class Table:
    kind: ClassVar[str] = "table"
    header: Sequence[str]
    rows: Sequence[Row]
    style: str = ""
    """The table's class in the page's style sheet."""

    @classmethod
    def from_texts(cls, header: Sequence[str], rows: Iterable[Iterable[str]], style: str = "") -> Table:
        return cls(header, [Row([Cell(text) for text in row]) for row in rows], style)


@dataclass(frozen=True)
class FrontierCharts:
    """The frontier of each workload. The page also draws the latencies against the load."""

    kind: ClassVar[str] = "charts"
    id: str
    workloads: Sequence[WorkloadGroup]
    """The workloads, with only the points whose metrics can be trusted."""
    targets: Sequence[Target]
    condition: str | None
    ranked_by: Sequence[str]
    """The metrics that `by_workload` was given for the groups."""

    @property
    def rows(self) -> list[Result]:
        return [row for group in self.workloads for row in group.rows]


@dataclass(frozen=True)
class ProbeCharts:
    """The probes of competing searches against their SLO."""

    kind: ClassVar[str] = "charts"
    id: str
    ranking: SearchRanking
    simulated: bool
    colours: Mapping[str, str]
    """The colour that each label has in the frontier's chart."""


@dataclass(frozen=True)
class HistoryChart:
    """One metric over the runs of a benchmark."""

    kind: ClassVar[str] = "charts"
    id: str
    history: History
    latest_rows: Sequence[Result]


@dataclass(frozen=True)
class PointCommands:
    """The commands that ran for each point, as (name, commands). They are too long for print and for Markdown."""

    kind: ClassVar[str] = "commands"
    points: Sequence[tuple[str, str]]


Charts = FrontierCharts | ProbeCharts | HistoryChart
Block = Heading | Paragraph | Advice | Bullets | Code | Table | Charts | PointCommands


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Part:
    """What one subject, such as the comparisons, adds to the summary and to the body."""

    findings: Sequence[Finding] = ()
    sections: Sequence[Section] = ()


@dataclass(frozen=True)
class Report:
    title: str
    banner: str
    """The warning that a rehearsal's report carries, or an empty string."""
    about: Sequence[str]
    """Sentences on what was measured, and on what the report leaves out."""
    summary: Sequence[Finding]
    sections: Sequence[Section]

    @property
    def charts(self) -> list[Charts]:
        return [block for section in self.sections for block in section.blocks if isinstance(block, Charts)]
