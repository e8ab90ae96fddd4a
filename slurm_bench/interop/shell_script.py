"""Read the commands of a shell script and expand the variables that it sets. Nothing in the script is executed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from slurm_bench.errors import InputError

_MAX_WORD_LENGTH = 100_000
"""A word that expands to more characters than this is treated as unknown."""
_DOLLAR = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`|\$\{[^{}]*\}|\$[A-Za-z_]\w*|\$[\d@*#?]"
"""Matches a command substitution or a parameter expansion."""
_PIECE = re.compile(rf"""'[^']*'|"(?:[^"\\]|\\.)*"|{_DOLLAR}|\\.|[^\s'"\\;&|<>()`$]+|\$""", re.DOTALL)
"""Matches one piece of a word: a quoted string, an expansion, an escape, or a run of plain characters."""
_TOKEN = re.compile(
    r"(?P<skip>[^\S\n]+|\\[^\S\n]*\n|#.*)"
    r"""|(?P<here><<-?\s*['"]?(?P<mark>\w+)['"]?)"""
    r"|(?P<redirect>(?:\d|&)?(?:>>?|<+)&?)"
    r"|(?P<end>[\n;&|()])"
)
"""Matches what lies between words: space or a comment, a here-document, a redirection, or a command's end."""
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_KEYWORDS = ("if", "then", "else", "elif", "do", "{", "!")
UNKNOWN = "\U000f0001"
"""A private-use character that marks a word whose value only running the script would show."""


@dataclass(frozen=True)
class Command:
    words: list[str]
    env: dict[str, str]
    """The variables that the script exports to the command, or assigns in front of it."""


def _split_commands(text: str, name: str) -> Iterator[list[list[str]]]:
    """Yield the words of each command. A word is a list of pieces that still have their quotes.

    Redirections and here-documents are skipped. `name` is the file that an error names.
    """
    words: list[list[str]] = []
    at, is_redirect_target, here_mark = 0, False, None
    while at < len(text):
        if token := _TOKEN.match(text, at):
            at, here_mark = token.end(), token["mark"] or here_mark
            is_redirect_target = bool(token["redirect"]) or (is_redirect_target and bool(token["skip"]))
            if token["end"] and words:
                yield words
                words = []
            if token["end"] == "\n" and here_mark:
                closing = re.compile(rf"^\s*{here_mark}$", re.MULTILINE).search(text, at)
                at, here_mark = closing.end() if closing else len(text), None
            continue
        pieces = []
        while piece := _PIECE.match(text, at):
            pieces.append(piece[0])
            at = piece.end()
        if not pieces:
            raise InputError(f"{name}:{text.count(chr(10), 0, at) + 1}: a quote that opens here is never closed.")
        words += [] if is_redirect_target else [pieces]
        is_redirect_target = False
    yield words


class _Shell:
    """Tracks a script's variables from one command to the next."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}
        self._exported: dict[str, None] = {}

    def _substitute(self, dollar: str) -> str:
        """Return the value of an expansion such as `$X` or `${X:-default}`, or else mark it as unknown."""
        variable = re.fullmatch(r"\$\{?(\w+)(?::?[-=](.*))?\}?", dollar.removesuffix("}"), re.DOTALL)
        if variable and variable[1] in self._values:
            return self._values[variable[1]]
        if variable and variable[2] is not None:
            return self._expand_variables(variable[2].strip("\"'"))
        return UNKNOWN + dollar

    def _expand_variables(self, text: str) -> str:
        """Expand variables and escapes, as the shell does between double quotes."""

        def fill(match: re.Match[str]) -> str:
            return match[0][1].strip("\n") if match[0][0] == "\\" else self._substitute(match[0])

        return re.sub(rf'\\["\\$`\n]|{_DOLLAR}', fill, text)

    def _unquote(self, piece: str) -> str:
        if piece[0] == "'":
            return piece[1:-1]
        if piece[0] == '"':
            return self._expand_variables(piece[1:-1])
        return piece[1].strip("\n") if piece[0] == "\\" else self._expand_variables(piece)

    def _expand_word(self, pieces: list[str]) -> list[str]:
        """Return the words that one word expands to. An unquoted variable may give several."""
        word = "".join(map(self._unquote, pieces))
        if len(word) > _MAX_WORD_LENGTH:
            return [UNKNOWN + word[:40]]
        return word.split() if len(pieces) == 1 and pieces[0][0] == "$" and UNKNOWN not in word else [word]

    def read(self, pieces: list[list[str]]) -> Command | None:
        """Process one command and return it expanded, or None if it only sets variables."""
        words = [word for word_pieces in pieces for word in self._expand_word(word_pieces)]
        while words and words[0] in _KEYWORDS:
            del words[0]
        if words[:1] == ["for"]:
            self._values.pop("".join(words[1:2]), None)
        if words[:1] == ["export"]:
            self._exported |= dict.fromkeys(word.partition("=")[0] for word in words[1:])
            words = [word for word in words if "=" in word]
        assignments = {}
        while words and (assigned := _ASSIGNMENT.fullmatch(words[0])):
            assignments[assigned[1]] = assigned[2]
            del words[0]
        if not words:
            self._values |= assignments
            return None
        exported = {name: self._values[name] for name in self._exported if name in self._values}
        return Command(words, exported | assignments)


def read_commands(text: str, name: str) -> list[Command]:
    """Return a script's commands. Every branch is read, and each loop is read once."""
    shell = _Shell()
    return list(filter(None, map(shell.read, _split_commands(text, name))))
