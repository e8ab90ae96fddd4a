"""The site's configuration builds plain Markdown, and fails on any link that would be broken in the repository."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.helpers.support import ROOT, tool

pytestmark = pytest.mark.needs("sphinx")
INDEX = "# Manual\n\n## Topics\n\n- [The `load` section](topics/loads.md)\n- [Changes](../CHANGELOG.md)\n"
GOOD_LINKS = ["#the-clients-api", "../../CHANGELOG.md#unreleased", "../sweep.ipynb", "../../source", "../../README.md"]
BAD_LINKS = ["gone.md", "#gone", "../../CHANGELOG.md#gone", "../gone.ipynb", "../../gone/", "#search", "../index"]


def build(links, **more_pages):
    files = {
        "README.md": "# Read me\n",
        "CHANGELOG.md": "# Changelog\n\n## Unreleased\n",
        "source/main.py": "",
        "docs/sweep.ipynb": "{}",
        "docs/index.md": INDEX,
        "docs/topics/loads.md": "# Loads\n\n## The client's `api`\n\n" + "".join(f"[a]({link})\n\n" for link in links),
        **{f"docs/{name}.md": text for name, text in more_pages.items()},
    }
    for name, text in files.items():
        (path := Path("checkout", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    argv = [tool("dev/bin/sphinx-build"), "-qW", "--keep-going", "-c", ROOT / "scripts/site", "checkout", "site"]
    return subprocess.run(argv, capture_output=True, text=True)


def test_a_sound_manual_builds_with_the_navigation_of_its_index():
    done = build(GOOD_LINKS)
    assert (done.returncode, done.stderr) == (0, "")
    sidebar = re.findall(r'class="toctree-l1.*?>([^<]+)</a>', Path("site/CHANGELOG.html").read_text())
    assert sidebar == ["The load section", "Changes"]
    assert list(Path("site").rglob("sweep.ipynb"))


def test_each_broken_link_and_each_unlisted_page_fails_the_build():
    done = build(BAD_LINKS, unlisted="# Unlisted\n")
    assert done.returncode == 1
    assert len(set(re.findall(r"loads\.md:(\d+): WARNING", done.stderr))) == len(BAD_LINKS)
    assert "unlisted.md" in done.stderr
