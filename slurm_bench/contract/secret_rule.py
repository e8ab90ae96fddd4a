"""This module decides what is a secret, in recipes, cluster files, imported files and the job's environment.

A value is a secret because of the name that it is given under, or because of its shape. The rule must leave ordinary
settings alone, such as `eos-token` or a line of a patched Python file, because a secret does not affect a point's id.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

Syntax = Literal["shell", "code", "text"]
"""The kind of text to search. In shell, `$NAME` is expanded. In code, an unquoted word after `token =` is a variable.
"""

SHELL_PATTERNS = (
    "*TOKEN*",
    "*SECRET*",
    "*PASSW*",
    "*PASSPHRASE",
    "*_PASS",
    "*_PWD",
    "*KEY",
    "*_PAT",
    "*CREDENTIALS",
    "*AUTHORIZATION",
)
"""Glob patterns for the names of secret variables, for shell scripts that run before any Python does."""

_CREDENTIAL = re.compile(
    r"(SECRET|PASSWORD|PASSWD|PASSPHRASE|REQUIREPASS|AUTHORIZATION|CREDENTIALS|_PAT|_PWD"
    r"|(^|_)(DB|MYSQL|PG|POSTGRES|REDIS|SMTP|PROXY|REGISTRY|DOCKER|SSH|HTTP|AUTH|USER|ADMIN|ROOT)_?(PASS|PW)"
    r"|(API|ACCESS|SECRET|PRIVATE|AUTH|ACCOUNT|LICENSE)_?KEY)$"
)
_POSSIBLE_CREDENTIAL = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY)_|(^|_)(PASS|AUTH|(?<!CACHE_)(?<!HASH_)(?<!PUBLIC_)(?<!ROUTING_)KEY)(_\d+)?$"
)
"""Names whose value is a secret only if it also looks random."""
_MODEL_TOKEN = re.compile(
    r"(^|_)([BE]O[STM]|PAD|UNK|SEP|CLS|MASK|STOP|START|BEGIN|END|NEXT|PER|SPECIAL|IMAGE|AUDIO|VIDEO"
    r"|THINK|THINKING|REASONING|CALL|PREFIX|SUFFIX|MIDDLE|DRAFT|OUTPUT|INPUT)_TOKEN$"
)
"""Names of a model's special tokens, which are not credentials."""
_SWITCHES = ("", "true", "false", "yes", "no", "on", "off", "none", "null", "auto", "empty")
_PATH = r"~?\.{0,2}/|\{\w+\}/|\S+\.(json|ya?ml|pem|txt)$"
_AUTHORIZATION_SCHEMES = ("bearer", "basic", "token")
_SHAPES = {
    "HF_TOKEN": r"hf_[A-Za-z0-9]{30,}",
    "GITHUB_TOKEN": r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}",
    "GITLAB_TOKEN": r"glpat-[\w-]{20,}",
    "NGC_API_KEY": r"nvapi-[\w-]{30,}",
    "OPENAI_API_KEY": r"sk-(?=[\w-]*\d)[\w-]{32,}",
    "SLACK_TOKEN": r"xox[abprs]-[\w-]{20,}",
    "AWS_ACCESS_KEY_ID": r"A[KS]IA[0-9A-Z]{16}\b",
    "JWT": r"eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}",
    "PRIVATE_KEY": r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]{20,8000}-----END [A-Z ]*PRIVATE KEY-----",
    "BEARER_TOKEN": r"(?<=Bearer )(?=[\w.~+/=-]*\d)[\w.~+/=-]{6,}",
}
BY_SHAPE = r"(?<![\w-])(?:{})".format("|".join(f"(?P<{name}>{shape})" for name, shape in _SHAPES.items()))
"""A pattern for tokens that have a recognizable format. The group that matches is named for their usual variable."""
_IN_A_URL = {
    "PASSWORD": r"://[^\s/:@'\"<>]*:([^\s/'\"<>${][^\s/'\"<>]*)@",
    "TOKEN": r"://((?=[\w-]*\d)[\w-]{20,})@",
    "SIGNATURE": r"(?i)[?&](?:sig|(?:x-amz-|x-goog-)?signature)=([\w%+/=-]{6,})",
}
_POSITIONS = (
    ("PASSWORD", r"\bcurl\b[^\n|;&]{0,400}?\s(?:-u|--user)[ \t=]*['\"]?[^\s:'\"]+:", ""),
    ("PASSWORD", r"\b(?:login\b[^\n|;&]{0,400}?|sshpass)[ \t]-p[ \t]+", ""),
    (
        "PASSWORD",
        r"\b(?:echo(?:[ \t]+-n)?|printf(?:[ \t]+['\"]?%s['\"]?)?)[ \t]+",
        r"[ \t]*\|[^\n|;&]*--password-stdin",
    ),
    ("PASSWORD", r"(?m)(?:^[ \t]*|\blogin[ \t]+\S+[ \t]+)(?:password|requirepass)[ \t]+(?![=:])", r"[ \t\r]*(?:\n|$)"),
    ("WANDB_API_KEY", r"\bwandb[ \t]+login[ \t]+(?:--relogin[ \t]+)?(?!-)", ""),
    ("AUTHORIZATION", r"(?i)\bAuthorization['\"]?[:=][ \t]*['\"]?(?:Basic|Token)[ \t]+", ""),
)
"""Where well-known commands and files, such as .netrc, take a secret: its name, and the patterns before and after it.
"""
_ASSIGNMENT = (
    r"(?P<indent>(?<![^\n])[ \t]*)?"
    r"(?<![\w-])(?:--(?P<flag>[A-Za-z][\w.-]{0,80})[ \t]+(?!-)|-{0,2}(?P<name>[A-Za-z_][\w.-]{0,80})[\"']?\]?"
    r"(?P<sign>=|[ \t]*:[ \t]*(?=[\"'])|:[ \t]+|[ \t]+=[ \t]+))"
)
_VALUE = r"\"((?:[^\"\\\n]|\\.)+)\"|'([^'\n]+)'|([^\s'\"`;&|(),<>{}\[\]\\]+)(?![^\s'\"`;&|),>}\]\\])"
_REST_OF_LINE = r"([^\s'\"{\[|>&*!#<]\S*(?:[ \t]+[^\s#]\S*)*)"
_SHORTEST_IN_TEXT = 6
"""The minimum length of a value that counts as a secret inside a longer text."""


class SecretSpan(NamedTuple):
    """The span of a secret inside a text, and the name of the variable that would hold the secret."""

    start: int
    end: int
    name: str


def variable_for(name: str) -> str:
    """Spell a flag, key or dotted path as a variable: `args.hf-token` and `hfToken` both give `HF_TOKEN`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2])
    return re.sub(r"[^A-Z0-9]+", "_", words.upper()).lstrip("_0123456789").rstrip("_")


def _looks_random(value: str) -> bool:
    """Return True for one word of 16 or more letters and digits, unless all its parts are short or readable.

    A name such as `qwen3-8b-fp8-tp8` has only short parts.
    """
    is_one_word = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-][\w+/=-]{15,}", value)
    return bool(is_one_word) and not all(map(_is_readable, re.findall(r"[A-Za-z0-9]+", value)))


def _is_readable(part: str) -> bool:
    return len(part) < 12 or bool(re.fullmatch(r"[a-z]+|[A-Z]+|([A-Z][a-z]{2,})+", part))


def names_a_secret(name: str) -> bool:
    """Return whether the name alone shows that its value is a credential."""
    variable = variable_for(name)
    if variable.endswith("TOKEN"):
        return not _MODEL_TOKEN.search(variable)
    return bool(_CREDENTIAL.search(variable))


def is_secret(name: str, value: str) -> bool:
    """Return whether all of `value` is a secret, given that a variable, flag or key called `name` holds it."""
    variable = variable_for(name)
    if not names_a_secret(variable):
        return bool(_POSSIBLE_CREDENTIAL.search(variable)) and _looks_random(value)
    if value.lower() in _SWITCHES or re.fullmatch(r"-?\d{1,5}(\.\d+)?|<.*>|\[.*\]", value) or "<<" in value:
        return False
    is_a_path = re.match(_PATH, value) and not re.search("SECRET|PASSW", variable)
    return not (is_a_path or value.startswith("${{") or (variable.endswith("TOKEN") and value.isdigit()))


def _is_computed(value: str, quote: str, syntax: Syntax) -> bool:
    """Return whether a shell or a template would expand the value, so that the text itself is not the secret."""
    if quote == "'":
        return False
    return bool(re.search(r"(?<!\\)[$`]" if syntax == "shell" else r"^\$|\$[({]|`", value))


def _value_span(text: str, start: int, syntax: Syntax, ends_with_line: bool = False) -> tuple[int, int] | None:
    """Return the span, without quotes, of the literal value that begins at `start`, or None if there is none."""
    match = re.compile(_REST_OF_LINE).match(text, start) if ends_with_line else None
    if not (match := match or re.compile(_VALUE).match(text, start)):
        return None
    group = match.lastindex or 0
    value, quote = match[group], text[start : match.start(group)]
    is_an_expression = syntax == "code" and not quote and not _looks_random(value)
    if len(value) < _SHORTEST_IN_TEXT or is_an_expression or _is_computed(value, quote, syntax):
        return None
    return match.span(group)


def _find_in_assignments(text: str, syntax: Syntax) -> Iterator[SecretSpan]:
    for assignment in re.finditer(_ASSIGNMENT, text):
        name = assignment["flag"] or assignment["name"]
        # In YAML and INI files a password may have spaces, and needs no quotes.
        is_config_line = syntax == "text" and assignment["indent"] is not None and assignment["sign"] not in (None, "=")
        if not (span := _value_span(text, assignment.end(), syntax, ends_with_line=is_config_line)):
            continue
        value = text[span[0] : span[1]]
        if value.partition(" ")[0].lower() not in _AUTHORIZATION_SCHEMES and is_secret(name, value):
            yield SecretSpan(*span, variable_for(name))


def _find_by_position(text: str, syntax: Syntax) -> Iterator[SecretSpan]:
    for name, before, after in _POSITIONS:
        for prefix in re.finditer(before, text):
            span = _value_span(text, prefix.end(), syntax)
            if span and "<<" not in text[span[0] : span[1]] and re.compile(f"['\"]?{after}").match(text, span[1]):
                yield SecretSpan(*span, name)


def find_in_text(text: str, name: str = "", syntax: Syntax = "text") -> list[SecretSpan]:
    """Find the secrets in a shell line, a URL or a file, in order. `name` is the setting that holds the text."""
    candidates = [*_find_in_assignments(text, syntax), *_find_by_position(text, syntax)]
    candidates += [SecretSpan(*match.span(), match.lastgroup or "") for match in re.finditer(BY_SHAPE, text)]
    holder = variable_for(name) or "URL"
    for part, pattern in _IN_A_URL.items():
        candidates += [SecretSpan(*match.span(1), f"{holder}_{part}") for match in re.finditer(pattern, text)]
    kept: list[SecretSpan] = []
    for secret in sorted(candidates, key=lambda secret: (secret.start, -secret.end)):
        if not kept or secret.start >= kept[-1].end:
            kept.append(secret)
    return kept
