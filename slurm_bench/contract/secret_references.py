"""This module handles `<<secret:NAME>>`, the reference that replaces a secret in recipes, plans and records.

The secret's value reaches a job only in an environment variable, which is called its carrier.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Mapping

from slurm_bench.contract.environment import KEY_VARIABLE
from slurm_bench.contract.placeholders import API_KEY

PATTERN = re.compile(r"<<secret:([A-Za-z_][A-Za-z0-9_]*)>>")
CARRIER_PREFIX = "BENCH_SECRET_"
"""The prefix keeps a secret from replacing a variable of the same name in processes that did not ask for it."""
_WITH_API_KEY = re.compile(f"{PATTERN.pattern}|{API_KEY}")
_SHELL_TOKEN = re.compile(rf"{_WITH_API_KEY.pattern}|(?<!<)<<(?!<)|\$\(|(?<!\S)#|[\\'\"()]")
_HERE_DOCUMENT = re.compile(r"<<-?[ \t]*(['\"]?)(\w+)\1[^\n]*\n.*?^\t*\2$", re.DOTALL | re.MULTILINE)
_EXPANSION_BY_QUOTE = {'"': "{}", "'": "'\"{}\"'"}
"""How to spell a variable's expansion inside each kind of shell quote."""


def reference(name: str) -> str:
    return f"<<secret:{name}>>"


def names_in(text: str) -> list[str]:
    """Return the names of the secrets that the text refers to, each once."""
    return list(dict.fromkeys(PATTERN.findall(text)))


def carriers(values: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that carry these secrets to a job. `values` is keyed by the secrets' names."""
    return {CARRIER_PREFIX + name: value for name, value in values.items()}


def _carrier_name(match: re.Match[str]) -> str:
    """Return the name of the variable that carries the matched secret or API key."""
    return CARRIER_PREFIX + match[1] if match[1] else KEY_VARIABLE


def carriers_for(texts: Iterable[str]) -> dict[str, str]:
    """Return the variables that a process needs to fill in these texts itself. The values are still references."""
    return {_carrier_name(match): match[0] for text in texts for match in _WITH_API_KEY.finditer(text)}


def has_reference(text: str) -> bool:
    """Return whether the text refers to a secret, or to the run's API key."""
    return bool(_WITH_API_KEY.search(text))


def is_json_object(text: str) -> bool:
    try:
        return text.lstrip().startswith("{") and bool(json.loads(text))
    except (ValueError, RecursionError):
        return False


def fill(text: str, env: Mapping[str, str]) -> str:
    """Replace each reference with its value from the job's variables. Inside a JSON object the value is escaped."""
    if not has_reference(text):
        return text
    escapes = is_json_object(text)

    def secret_value(match: re.Match[str]) -> str:
        value = env.get(_carrier_name(match), "")
        return json.dumps(value, ensure_ascii=False)[1:-1] if escapes else value

    return _WITH_API_KEY.sub(secret_value, text)


def fill_variables(variables: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables with the references in their values replaced, as by `fill`."""
    return {name: fill(value, env) for name, value in variables.items()}


def shell_word(text: str) -> str:
    """Quote the text as one word, in which the shell reads each secret from its variable."""
    return _WITH_API_KEY.sub(lambda match: f"'\"${{{_carrier_name(match)}-}}\"'", shlex.quote(text))


def shell_script(script: str) -> str:
    """Quote shell code as one word for `eval`. The code reads each secret from its variable, so a value stays text.

    A here-document may not expand variables, so there the value itself is inserted, where the shell does not parse it.
    """
    parts, copied = [], 0
    open_quotes = [""]
    """The quotes and command substitutions that are open, the innermost last."""
    while token := _SHELL_TOKEN.search(script, copied):
        text, end = token[0], token.end()
        is_code = open_quotes[-1] not in ("'", '"')
        if match := _WITH_API_KEY.fullmatch(text):
            text = _EXPANSION_BY_QUOTE.get(open_quotes[-1], '"{}"').format(f"${{{_carrier_name(match)}-}}")
        elif text.startswith("<<") and is_code and (body := _HERE_DOCUMENT.match(script, token.start())):
            text, end = body[0], body.end()
        elif text == "#" and is_code:
            end = (script + "\n").index("\n", end)
            text = _WITH_API_KEY.sub("", script[token.start() : end])
        elif text == open_quotes[-1]:
            open_quotes.pop()
        elif text == "\\" and open_quotes[-1] != "'":
            text, end = script[token.start() : end + 1], end + 1
        elif (is_code and text in ("'", '"', "(")) or (text == "$(" and open_quotes[-1] != "'"):
            open_quotes.append(")" if "(" in text else text)
        parts += [script[copied : token.start()], text]
        copied = end
    return shell_word("".join([*parts, script[copied:]]))
