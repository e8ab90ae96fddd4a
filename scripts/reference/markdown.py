"""Turn the text of docstrings and tables into Markdown that reads the same in the repository and on the site."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_PAGE = re.compile(r"docs/(?P<folder>(?:[\w-]+/)*)(?P<page>[\w-]+)\.md(?:#(?P<heading>[\w-]+))?")


def _link_to_page(match: re.Match[str]) -> str:
    title = (match["heading"] or match["page"]).replace("-", " ").capitalize()
    return f"[{title}]({match[0].replace('docs/', '../', 1)})"


def prose(text: str) -> str:
    """Return text as one line of Markdown. The path of a page, such as docs/topics/loads.md#clients, becomes a link."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    parts[::2] = [_PAGE.sub(_link_to_page, part.replace("<", r"\<")) for part in parts[::2]]
    return "".join(parts)


def link(text: str, heading: str, page: str = "") -> str:
    """Return a link to a heading of this page, or of another."""
    anchor = re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
    return f"[{text}]({page}#{anchor})"


def code_list(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def code_block(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```" if text else ""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table without the columns that are empty in every row, or nothing if it has no rows."""
    cells = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    if not cells:
        return ""
    used = [column for column in range(len(header)) if any(row[column] for row in cells)]
    lines = [header, ["---"] * len(header), *cells]
    return "\n".join(f"| {' | '.join(line[column] for column in used)} |" for line in lines)


def blocks(*parts: str) -> str:
    """Join paragraphs, tables and headings, and leave out the empty ones."""
    return "\n\n".join(filter(None, parts))


@dataclass(frozen=True)
class Docstring:
    """A docstring in Google's style: paragraphs, followed by indented sections such as `Args:` and `Example:`."""

    paragraphs: list[str]
    sections: dict[str, str]

    @classmethod
    def parse(cls, text: str | None) -> "Docstring":
        body, *rest = re.split(r"^([A-Z][a-z]+):\n(?= )", inspect.cleandoc(text or ""), flags=re.MULTILINE)
        sections = {name: textwrap.dedent(lines).strip() for name, lines in zip(rest[::2], rest[1::2], strict=True)}
        return cls([prose(paragraph) for paragraph in body.strip().split("\n\n")], sections)

    @property
    def text(self) -> str:
        return blocks(*self.paragraphs)

    @property
    def example(self) -> str:
        return code_block("python", self.sections.get("Example", ""))

    def entries(self, section: str) -> list[tuple[str, str]]:
        """Return the name and the description of each entry in a section such as `Args` or `Raises`."""
        entries = re.split(r"\n(?=\S)", self.sections[section]) if section in self.sections else []
        return [(name, prose(text)) for name, _, text in (entry.partition(":") for entry in entries)]
