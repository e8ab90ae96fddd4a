"""Configure Sphinx to build the manual's site from the same plain Markdown that is read in the repository."""

import re
import runpy
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util import logging

project = "slurm-bench"
release = runpy.run_path(str(Path(__file__).parents[2] / "slurm_bench/version.py"))["VERSION"]

extensions = ["myst_parser"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs", "docs/**"]
exclude_patterns = ["docs/runs"]
source_suffix = {".md": "markdown"}
myst_heading_anchors = 6
smartquotes = False  # It would turn the dashes of --flag into one.
highlight_language = "text"
suppress_warnings = ["misc.highlighting_failure"]  # Examples may hold placeholders, such as "..." in JSON.

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = html_show_sphinx = html_copy_source = html_use_index = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]

_LINK_TO_PAGE = re.compile(r"\[([^]]+)\]\(([^):#]+)\.md\)")


def _navigation(index: str) -> str:
    """Return hidden tables of contents for the index: one for each heading, with the pages linked below it."""
    trees = []
    listed = {"../README"}
    for section in re.split(r"^## ", index, flags=re.MULTILINE)[1:]:
        entries = []
        for title, page in _LINK_TO_PAGE.findall(section):
            if page not in listed:
                listed.add(page)
                entries.append(f"{' '.join(title.replace('`', '').split())} <{page}>")
        if entries:
            caption = section.partition("\n")[0]
            trees.append("\n".join(["```{toctree}", ":hidden:", f":caption: {caption}", "", *entries, "```"]))
    return "\n\n".join(trees)


def _add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    if page == root_doc:
        source[0] += f"\n\n{_navigation(source[0])}\n"
    elif page == "README":
        app.env.metadata[page]["orphan"] = True


def _check_other_links(app: Sphinx, document: nodes.document) -> None:
    """Report the links that lead to no file and to no heading, and show a link to a folder as plain text.

    Sphinx would also resolve names of its own, such as `#search` or a page without `.md`, which a repository does not.
    """
    folder = Path(app.env.doc2path(app.env.docname)).parent
    for link in list(document.findall(addnodes.pending_xref)):
        if link["refdomain"] is None:
            if not (folder / link["reftarget"]).is_dir():
                logging.getLogger(__name__).warning("broken link: %s", link["reftarget"], location=link)
            link.replace_self(link[0].children)


def _write_entry_page(app: Sphinx, error: Exception | None) -> None:
    """Lead from the site's root to the manual's index. The site keeps the repository's folders."""
    if error is None:
        redirect = f'<!doctype html><meta http-equiv="refresh" content="0; url={root_doc}.html">\n'
        Path(app.outdir, "index.html").write_text(redirect)


def setup(app: Sphinx) -> None:
    app.connect("source-read", _add_navigation)
    app.connect("doctree-read", _check_other_links)
    app.connect("build-finished", _write_entry_page)
