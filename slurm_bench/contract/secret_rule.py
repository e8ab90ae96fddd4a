"""The one rule that says what a secret is, for recipes, cluster files, imported files and the job's environment.

A value is a secret because of the name that it is given under, or because of its own shape. The rule must also leave
ordinary settings alone, such as `eos-token` or a line of a patched Python file, because a secret is in no point id.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

SHELL_PATTERNS = ("*TOKEN*", "*SECRET*", "*PASSW*", "*PASSPHRASE", "*KEY", "*_PAT", "*CREDENTIALS", "*AUTHORIZATION")
"""For shell scripts that run before any Python does. These match the variables that the rule calls secrets."""

_CREDENTIAL = re.compile(
    r"(SECRET|PASSWORD|PASSWD|PASSPHRASE|REQUIREPASS|AUTHORIZATION|CREDENTIALS|_PAT"
    r"|(API|ACCESS|SECRET|PRIVATE|AUTH|ACCOUNT|LICENSE)_?KEY)$"
)
_PERHAPS_A_CREDENTIAL = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASS|KEY|AUTH)(_|$)")
_MODEL_TOKEN = re.compile(
    r"(^|_)([BE]O[STM]|PAD|UNK|SEP|CLS|MASK|STOP|START|BEGIN|END|NEXT|PER|SPECIAL|IMAGE|AUDIO|VIDEO"
    r"|THINK|THINKING|REASONING|CALL|PREFIX|SUFFIX|MIDDLE|DRAFT|OUTPUT|INPUT)_TOKEN$"
)
_SWITCHES = ("", "true", "false", "yes", "no", "on", "off", "none", "null", "auto", "empty")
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
"""The tokens whose issuers give them a recognizable form. The group that matches is named for their usual variable."""
_URL_PASSWORD = r"://[^\s/:@'\"<>]*:(?P<value>[^\s/'\"<>${][^\s/'\"<>]*)@"
_ASSIGNMENT = (
    r"(?<![\w-])(?:--(?P<flag>[A-Za-z][\w.-]{0,80})[ \t]+(?!-)|-{0,2}(?P<name>[A-Za-z_][\w.-]{0,80})[\"']?\]?"
    r"(?P<sign>=|[ \t]*:[ \t]*(?=[\"'])|:[ \t]+|[ \t]+=[ \t]+))"
)
_VALUE = r"\"((?:[^\"\\\n]|\\.)+)\"|'([^'\n]+)'|([^\s'\"`;&|(),<>{}\[\]\\]+)(?![^\s'\"`;&|),>}\]\\])"
_SHORTEST_IN_TEXT = 6


class Found(NamedTuple):
    """A secret inside a text, and the name of the variable that would hold it."""

    start: int
    end: int
    name: str


def variable_for(name: str) -> str:
    """Spell a flag, key or dotted path as a variable: `args.hf-token` and `hfToken` both give `HF_TOKEN`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2])
    return re.sub(r"[^A-Z0-9]+", "_", words.upper()).lstrip("_0123456789").rstrip("_")


def looks_random(value: str) -> bool:
    """True for 16 or more characters of one word, with both letters and digits."""
    return bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-][\w+/=-]{15,}", value))


def names_a_secret(name: str) -> bool:
    """True if the name alone says that it holds a credential."""
    variable = variable_for(name)
    if variable.endswith("TOKEN"):
        return not _MODEL_TOKEN.search(variable)
    return bool(_CREDENTIAL.search(variable))


def is_secret(name: str, value: str) -> bool:
    """True if all of `value` is a secret, given that a variable, flag or key called `name` holds it."""
    variable = variable_for(name)
    if not names_a_secret(variable):
        return bool(_PERHAPS_A_CREDENTIAL.search(variable)) and looks_random(value)
    if value.lower() in _SWITCHES or re.fullmatch(r"-?\d{1,5}(\.\d+)?|<.*>|\[.*\]", value) or "<<" in value:
        return False
    is_a_path = re.match(r"~?\.{0,2}/|\{\w+\}/", value) and not re.search("SECRET|PASSW", variable)
    return not (is_a_path or value.startswith("${{") or (variable.endswith("TOKEN") and value.isdigit()))


def _assigned(text: str, is_source_code: bool) -> Iterator[Found]:
    value_at = re.compile(_VALUE).match
    for assignment in re.finditer(_ASSIGNMENT, text):
        name = assignment["flag"] or assignment["name"]
        if not (found := value_at(text, assignment.end())):
            continue
        group = found.lastindex or 0
        value, is_quoted = found[group], group < 3
        is_expanded = group != 2 and re.search(r"^\$|\$[({]|`", value)
        is_an_expression = not is_quoted and is_source_code and not looks_random(value)
        if len(value) < _SHORTEST_IN_TEXT or is_expanded or is_an_expression or value.lower() == "bearer":
            continue
        if is_secret(name, value):
            yield Found(*found.span(group), variable_for(name))


def find_in_text(text: str, name: str = "", is_source_code: bool = False) -> list[Found]:
    """Find the secrets in a shell line, a URL or a file, in order. `name` is the setting that holds the text.

    In source code an unquoted word after `token =` is a variable, and is left alone.
    """
    candidates = [*_assigned(text, is_source_code)]
    candidates += [Found(*found.span(), found.lastgroup or "") for found in re.finditer(BY_SHAPE, text)]
    of_url = f"{variable_for(name) or 'URL'}_PASSWORD"
    candidates += [Found(*found.span("value"), of_url) for found in re.finditer(_URL_PASSWORD, text)]
    kept: list[Found] = []
    for found in sorted(candidates, key=lambda found: (found.start, -found.end)):
        if not kept or found.start >= kept[-1].end:
            kept.append(found)
    return kept
