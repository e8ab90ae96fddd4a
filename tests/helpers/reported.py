"""Made-up runs with the kinds of news that a report must give, and readers of its two forms."""

import json
from html.parser import HTMLParser

from markdown_it import MarkdownIt

import slurm_bench as sb
from tests.helpers.made_up import NEW, OLD, curve, layouts, made_up

LAST = "DEP8 nightly-36768d1"


def sweep_with_a_regression(out="sweep", lengths=(1024, 4096, 8192), more_layouts=()):
    """Each layout with two images. Only the last comparison differs: there the new image is 25% slower."""
    recipe = layouts([OLD, NEW])
    shapes = [*more_layouts, *recipe.sweep["deployment.workers"]]
    recipe = recipe.with_(sweep={**recipe.sweep, "deployment.workers": shapes, "load.isl": list(lengths)})

    def figures(point):
        return curve(point, 0.75 if (point.label, point.load.isl) == (LAST, lengths[-1]) else 1)

    return made_up(out, recipe, figures)


def collapsing(point):
    """At concurrency 512 the throughput falls below that at 128, so the curve turns back."""
    return curve(point, 0.3 if point.concurrency == 512 else 1)


def rewrite(row, attempt=None, **fields):
    """Changes a point's stored result, or stores the changed result as another attempt."""
    result = json.loads((row.folder / "result.json").read_text()) | fields | {"attempt": attempt or row.attempt}
    folder = row.directory.paths.attempt(row.id, result["attempt"])
    folder.mkdir(exist_ok=True)
    (folder / "result.json").write_text(json.dumps(result))


def error(kind, message):
    return {"kind": kind, "message": message}


class _Texts(HTMLParser):
    """The text of each heading, paragraph, item, cell and block of code, without what only the page can hold."""

    BLOCKS = ("h1", "h2", "h3", "h4", "p", "li", "th", "td", "pre")

    def __init__(self, html):
        super().__init__()
        self.texts, self.tags, self._open = [], set(), None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag in self.BLOCKS and self._open is None:
            self._open = tag
            self.texts.append("")

    def handle_endtag(self, tag):
        if tag == self._open:
            self._open = None

    def handle_data(self, data):
        if self._open:
            self.texts[-1] += data


def rendered(path):
    """The HTML of a report in either form. Markdown is rendered with GitHub's tables and strikethrough."""
    text = path.read_text()
    if path.suffix == ".md":
        return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    return text.partition("<script>")[0]


def texts_of(path):
    return [" ".join(text.split()) for text in _Texts(rendered(path)).texts if text.strip()]


def tags_of(path):
    return _Texts(rendered(path)).tags


def said(*runs, **options):
    """The texts of the Markdown, from the first finding of its summary on."""
    return texts_of(sb.report(*runs, out="said.md", **options))[3:]


def line_with(words, texts):
    return next(text for text in texts if words in text)
