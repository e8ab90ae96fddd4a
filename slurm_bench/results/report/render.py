"""Lay the model of a report out as an HTML page, or as Markdown with its charts."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from slurm_bench import markup, shipped
from slurm_bench.errors import InputError
from slurm_bench.results import frames
from slurm_bench.results.plotting import plots
from slurm_bench.results.report import charts, pictures
from slurm_bench.results.report.model import Report


class _Verbatim(str):
    """Text that is already Markdown, and must not be escaped again."""


def _inline(value: object) -> _Verbatim:
    """Escape text so that Markdown shows it unchanged within a line."""
    if isinstance(value, _Verbatim):
        return value
    text = " ".join(markup.printable(value).split())
    text = re.sub(r"([\\`*_\[\]|~$@#!]|:(?=//)|(?<=www)\.)", r"\\\1", text)
    return _Verbatim(text.replace("&", "&amp;").replace("<", "&lt;"))


def _line(value: object) -> _Verbatim:
    """Escape text for the start of a line, where a sign or a number could also open a list or a quotation."""
    return _Verbatim(re.sub(r"^(\d+(?=[.)](?: |$))|(?=[-+>=]))", r"\1\\", _inline(value)))


def _code_block(text: str, language: str) -> _Verbatim:
    """Return a fenced code block, whose fence is longer than any run of backticks in the text."""
    text = markup.printable(text)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return _Verbatim(f"{fence}{language}\n{text}\n{fence}")


def _printable(value: object) -> object:
    return value if isinstance(value, Markup) else markup.printable(value)


def _render_template(form: str, finalize: Callable[[object], object], **context: Any) -> bytes:
    """Render the template of the format `form`. `finalize` is applied to every value that the template prints."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(shipped.template),
        autoescape=form == "html",
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=finalize,
    )
    environment.filters |= {"line": _line, "code_block": _code_block}
    environment.policies["json.dumps_function"] = _as_json
    return environment.get_template(f"report.{form}").render(context, source=shipped.template).encode()


def _as_json(value: object, **_: object) -> str:
    """Encode dataclasses as JSON. Keys are not sorted, because their order is the order of a control's options."""

    def fields(instance: Any) -> dict[str, Any]:
        return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}

    return json.dumps(value, default=fields, separators=(",", ":"))


def _page(report: Report, path: Path) -> dict[Path, bytes]:
    try:
        drawn = {block.id: charts.build_group(block) for block in report.charts}
        plotly, why_no_charts = frames.import_extra("plotly.offline").get_plotlyjs() if drawn else "", ""
    except frames.MissingExtra as error:
        drawn, plotly, why_no_charts = {}, "", f"The charts are left out. {error}"
    context = {"boards": drawn, "plotly": plotly, "why_no_charts": why_no_charts, "dominated": plots.DOMINATED}
    return {path: _render_template("html", _printable, report=report, **context)}


def _markdown(report: Report, path: Path) -> dict[Path, bytes]:
    contents: dict[Path, bytes] = {}
    links: dict[str, list[tuple[str, str]]] = {block.id: [] for block in report.charts}
    why_no_charts = ""
    try:
        for block in report.charts:
            for picture in pictures.draw(block):
                file = path.with_name(f"{path.stem}-chart-{len(contents) + 1}.png")
                contents[file] = picture.png
                links[block.id].append((picture.description, _Verbatim(quote(file.name))))
    except frames.MissingExtra as error:
        why_no_charts = f"The chart is left out. {error}"
    return contents | {path: _render_template("md", _inline, report=report, links=links, why_no_charts=why_no_charts)}


def _pictures(report: Report, path: Path) -> dict[Path, bytes]:
    """Return the report's first chart as `path`, and any further charts as numbered files beside it."""
    drawn = [picture.png for block in report.charts for picture in pictures.draw(block)]
    if not drawn:
        raise InputError(f"{path} is not written, because no point has a valid result to draw.")
    numbered = (path.with_name(f"{path.stem}-chart-{number}.png") for number in range(2, len(drawn) + 1))
    return dict(zip([path, *numbered], drawn, strict=True))


def choose_format(path: Path, asked: str | None) -> str:
    """Return the format that the user asked for, else the one that the file's name implies.

    Raises `InputError` for a format that a report cannot have.
    """
    if path.suffix.lower() in (".pdf", ".svg", ".jpg", ".jpeg") and not path.is_dir():
        raise InputError(f"{path}: a report is HTML or Markdown. For its chart alone, name a file that ends in .png.")
    if path.suffix.lower() == ".png" and not path.is_dir() and asked is None:
        return "png"
    if asked is None:
        return "md" if path.suffix.lower() in (".md", ".markdown") and not path.is_dir() else "html"
    if asked not in ("html", "md"):
        raise InputError(f'A report is "html" or "md", not "{asked}".')
    return asked


def render_files(report: Report, form: str, path: Path) -> dict[Path, bytes]:
    """Return the content of each file to write: the report at `path`, and the charts that Markdown links to."""
    return {"html": _page, "md": _markdown, "png": _pictures}[form](report, path)
