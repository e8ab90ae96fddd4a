"""Turn what a command printed into what a page shows, and compare the two without figures, ids and times."""

import re
import textwrap
from typing import get_args

from slurm_bench.contract.evidence import Bottleneck

GAP = "..."
_FIGURE = re.compile(
    r"(?:[\w.-]+-)?\bc\d+-[0-9a-f]{10}\b"  # A point's id, which a table shortens if its figures are wide.
    r"|\b(?=[a-f]*\d)[0-9a-f]{6,}\b|(?<=local-)[0-9a-f]{6}\b"  # Hashes.
    r"|\bn[1-4]\b|\bn\[[\d,-]+\]"  # The nodes that Slurm chose.
    r"|(?<![A-Za-z\d])[-+]?\d+(?:[,.:T]\d+)*|[▁-█]+"
)
_SERIES_OF_A_SHORT_ID = re.compile(r"^(c\d+-[0-9a-f]{10}(?: \*)?) \([^)]*\)(?=:| and | \(and )")
_DISPENSABLE_HEADINGS = {"Bottleneck", "Interact.", "tok/s/user"}
_MAY_BE_ABSENT = re.compile(r"A wider terminal [^.]*\.|(?:(?<= went:)|(?<= went,))(?s:.*?)\.$", re.MULTILINE)
"""The note on a table's dropped columns, and the phases of a job, of which the short ones are left out."""
_MEASURED_CELL = re.compile("|".join([r"[\d,.-]+", *get_args(Bottleneck)]))
_UNIT = re.compile(r"(?:ms|s|min|h|seconds?|minutes?|B|[KMG]i?B)\b")


def on_screen(stream):
    """Return what is left on a terminal after this output, without the live progress that was erased again."""
    lines, row = [""], 0
    for piece in re.split(r"(\x1b\[[\d;?]*[A-Za-z]|\n)", stream.replace("\r", "")):
        if piece == "\n":
            row += 1
            lines += [""] * (row + 1 - len(lines))
        elif piece == "\x1b[1A":
            row -= 1
        elif piece == "\x1b[2K":
            lines[row] = ""
        elif not piece.startswith("\x1b"):
            lines[row] += piece
    return _as_text("\n".join(line.rstrip() for line in lines).strip("\n").splitlines())


def _as_text(lines):
    return "".join(f"{line}\n" for line in lines)


def with_paths(text, paths, columns):
    """Replace this machine's paths, and wrap the messages that hold one as the shorter path would have been wrapped."""
    lines = []
    for message in _messages(text, columns):
        whole = short = " ".join([message[0], *map(str.lstrip, message[1:])])
        for real in sorted(paths, key=len, reverse=True):
            short = short.replace(real, paths[real])
        if short == whole:
            lines += message
        elif len(message) == 1:
            lines.append(short)
        else:
            wrapping = {"break_long_words": False, "break_on_hyphens": False}
            lines += textwrap.wrap(short, columns, subsequent_indent=" " * _indent(message[1]), **wrapping)
    return _as_text(lines)


def _indent(line):
    return len(line) - len(line.lstrip())


def _messages(text, columns):
    """Group the lines that are one wrapped message: the later ones are indented, and would not have fitted above."""
    messages = []
    for line in text.splitlines():
        above = messages[-1] if messages else [""]
        is_indented = line.strip() and above[0] and _indent(line) == _indent(above[0]) + 2
        if is_indented and len(f"{above[-1]} {line.split()[0]}") > columns and not line.startswith("  slurm-bench "):
            above.append(line)
        else:
            messages.append([line])
    return messages


def excerpt(text, settings):
    """Return the part of the output that the block's settings ask for."""
    if settings.get("output") == "none":
        return ""
    lines = text.splitlines()

    def matching(name):
        return [at for at, line in enumerate(lines) if name in settings and re.search(settings[name], line)]

    first = min(matching("from"), default=0)
    last = min((at for at in matching("to") if at >= first), default=len(lines))
    hidden, kept = matching("hide"), []
    for at, line in enumerate(lines):
        if first <= at <= last and at not in hidden:
            kept.append(line)
        elif kept[-1:] != [GAP]:
            kept.append(GAP)
    return _as_text(kept)


def _without_the_bottleneck(text):
    """Return the text's lines, with each table of results reduced to what does not depend on its bottlenecks.

    Noise can change a bottleneck. Its column may then go, and a full table drops other columns to make room for it.
    """
    lines, in_table = _MAY_BE_ABSENT.sub(lambda note: "\n" * note[0].count("\n"), text + "\n").splitlines(), False
    for at, line in enumerate(lines):
        if line.startswith("point ") and " conc " in line and "tok/s" in line:
            first, in_table = at, True
            while first and lines[first - 1].startswith(" " * 8):
                first -= 1
            headings = set(" ".join(lines[first : at + 1]).split()) - _DISPENSABLE_HEADINGS
            lines[first : at + 1] = [*[""] * (at - first), " ".join(sorted(headings))]
        elif in_table := in_table and bool(line):
            name, *cells = line.split()
            lines[at] = " ".join([name, *(cell for cell in cells if not _MEASURED_CELL.fullmatch(cell))])
    return lines


def _words_by_line(text):
    """Return each line's words. A figure becomes `#`, and the word after it loses its unit of time or its plural."""
    lines, follows_figure = [], False
    for line in _without_the_bottleneck(text):
        lines.append([])
        for word in _FIGURE.sub("#", _SERIES_OF_A_SHORT_ID.sub(r"\1", line)).split():
            if follows_figure:
                word = re.sub(r"(?<=\w)s\b", "", "unit" if _UNIT.match(word) else word)
            follows_figure = word.endswith("#")
            lines[-1].append(word)
    return [" ".join(words) for words in lines]


def difference(shown, printed, varies=None, complete=False):
    """Say how the shown output differs from the printed one, or return None. Line breaks and spacing do not count.

    Every shown line must have been printed, in that order. A busy machine adds warnings to whatever was measured, so
    other lines may stand between them. With `complete`, they may do so only where the page has `...`.
    """
    rest = " " + " ".join(filter(None, _words_by_line(printed))) + " "
    may_skip = not complete
    for line, words in zip(shown.splitlines(), _words_by_line(shown), strict=False):
        if line == GAP or (varies and re.search(varies, line)):
            may_skip = True
        elif words:
            skipped, found, after = rest.partition(f" {words} ")
            if not found:
                return f"This line was not printed: {line}"
            if skipped and not may_skip:
                return f"The page leaves out:{skipped}"
            rest, may_skip = " " + after, not complete
    return f"The page leaves out:{rest}" if rest.strip() and not may_skip else None
