"""The runner that follows the manual's pages: it must notice a stale page, and must not mind a busy machine."""

import re

import pytest

from tests.helpers.manual import output
from tests.helpers.manual.following import commands_in, follow
from tests.helpers.manual.page import steps_of
from tests.helpers.manual.readers import on_laptop
from tests.helpers.support import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/tutorial.md"), *sorted(ROOT.glob("docs/guides/*.md"))]
PAGE = """# A page

<!-- setup
mkdir work
-->

<!-- save: work/note.txt -->
```text
first
```

<!-- append: work/note.txt -->
```text
second
third
```

<!--
exit: 3
to: second
-->
```console
$ cd work && export GREETING=hello
$ echo "$GREETING in $PWD"
{greeting}$ cat \\
    note.txt; exit 3
{note}```

```python
lines = open("note.txt").readlines()
```

```python
len(lines)
```

```text
{count}```
"""
RECORDED = {"greeting": "hello in /home/you/work\n", "note": "first\nsecond\n...\n", "count": "3\n"}


def followed(tmp_path, text, record=False):
    (page := tmp_path / "page.md").write_text(text)
    with on_laptop() as reader:
        follow(page, reader, record)
    return page.read_text()


def test_recording_writes_the_output_into_the_page_which_then_passes(tmp_path):
    recorded = followed(tmp_path, PAGE.format(greeting="", note="stale\n", count=""), record=True)
    assert followed(tmp_path, recorded) == PAGE.format(**RECORDED)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("hello in", "goodbye in", "not printed: goodbye in"),
        ("exit: 3", "exit: 0 or 1", "exit code 3 instead of 0 or 1"),
        ("len(lines)", "len(rows)", "NameError"),
        ("```text\n3\n", "```text\nthree\n", "not printed: three"),
        ("to: second", "until: second", "not among the settings"),
        ("mkdir work", "false\nmkdir work", "exit code 1"),
    ],
)
def test_a_page_that_no_longer_holds_fails(tmp_path, old, new, said):
    with pytest.raises(AssertionError, match=said):
        followed(tmp_path, PAGE.format(**RECORDED).replace(old, new))


@pytest.mark.parametrize(
    ("shown", "printed"),
    [
        ("tp8-c4-933f6bd30d   4  7,877  -2.5%", "c12-066af34ab0 12 950 +11%"),
        ("Queued 1 job: local-abcdef", "Queued 2 jobs: local-a54253"),
        ("decode-0 on n1 was ready after 58\n  s, at 06:57:45", "decode-0 on n3 was\n  ready after 2 min, at 11:00:01"),
        ("Where the time went: queue 1 s, load 2 s.", "Where the time went: load\n  1.5 min."),
        ("first\nlast", "first\nwarning: the client was short of CPU\nlast"),
    ],
)
def test_figures_ids_times_line_breaks_and_added_warnings_are_no_difference(shown, printed):
    assert output.difference(shown, printed) is None


@pytest.mark.parametrize(
    ("shown", "printed"), [("TP8 wins", "TP4 wins"), ("a\nb", "b\na"), ("4 succeeded", "4 failed"), ("a b", "a x b")]
)
def test_other_words_or_another_order_are_a_difference(shown, printed):
    assert output.difference(shown, printed)


TABLE = """\
                     Total  TTFT p90
point         conc  tok/s        ms  Bottleneck
c2-375e79230b    2    266      27.1  decode
c8-23c680e668    8 failed

A wider terminal also shows
  interactivity.
"""


@pytest.mark.parametrize(
    ("changes", "holds"),
    [
        ({"decode": "client"}, True),
        ({"Bottleneck": "tok/s/user", "decode": "143", "A wider terminal also shows\n  interactivity.": ""}, True),
        ({"TTFT": "E2E"}, False),
        ({"failed": "750"}, False),
    ],
)
def test_a_table_may_differ_in_its_bottlenecks_but_not_in_its_metrics_or_states(changes, holds):
    printed = TABLE
    for old, new in changes.items():
        printed = printed.replace(old, new)
    assert (output.difference(TABLE, printed) is None) == holds


@pytest.mark.parametrize(("shown", "holds"), [("a\nb\nc", True), ("a\n...", True), ("a\nc", False), ("a\nb", False)])
def test_complete_output_has_gaps_only_where_it_says_so(shown, holds):
    assert (output.difference(shown, "a\nb\nc", complete=True) is None) == holds


def test_progress_that_was_erased_is_not_shown():
    stream = (
        "Queued\r\n\x1b[?25lpending\r\n  job\r\x1b[2K\x1b[1A\x1b[2Krunning\r\n\r\x1b[1A\x1b[2K\x1b[1mdone\x1b[0m\r\n"
    )
    assert output.on_screen(stream) == "Queued\ndone\n"


def test_a_message_is_wrapped_for_the_path_that_is_shown():
    printed = "Wrote\n  /a/very/long/home/file and\n  more\nNext:\n  go\n"
    assert output.with_paths(printed, {"/a/very/long/home": "~"}, 24) == "Wrote ~/file and more\nNext:\n  go\n"


@pytest.mark.parametrize("line", ["slurm-bench sumbit a.yaml", "slurm-bench rerun RUN \\\n  --wiat"])
def test_a_command_that_is_only_shown_must_still_parse(line):
    with pytest.raises(AssertionError, match="is refused"):
        commands_in(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_within_a_pages_sentences_and_tables_parse(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    spans = re.findall(r"`(slurm-bench [\w-]+ [^`\n]+)`", prose)
    assert len(commands_in("\n".join(spans))) == len([span for span in spans if "--help" not in span])


def test_every_page_that_shows_a_session_is_followed_by_a_test():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/manual/test_*.py"))
    with_sessions = [page for page in PAGES if any(step.commands for step in steps_of(page.read_text()))]
    assert [page for page in with_sessions if f'follow("{page.relative_to(ROOT)}"' not in tests] == []
