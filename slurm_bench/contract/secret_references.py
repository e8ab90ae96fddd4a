"""`<<secret:NAME>>` stands for a secret in recipes, plans and records. The value travels as a variable of the job."""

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


def reference(name: str) -> str:
    return f"<<secret:{name}>>"


def names_in(text: str) -> list[str]:
    return list(dict.fromkeys(PATTERN.findall(text)))


def carriers(values: Mapping[str, str]) -> dict[str, str]:
    """The variables in which these secrets, given by name, reach a job."""
    return {CARRIER_PREFIX + name: value for name, value in values.items()}


def _carrier_of(found: re.Match[str]) -> str:
    return CARRIER_PREFIX + found[1] if found[1] else KEY_VARIABLE


def carriers_for(texts: Iterable[str]) -> dict[str, str]:
    """The variables that a process needs to fill in these texts by itself. Their values are still references."""
    return {_carrier_of(found): found[0] for text in texts for found in _WITH_API_KEY.finditer(text)}


def is_in(text: str) -> bool:
    """True if the text refers to a secret, or to the run's API key."""
    return bool(_WITH_API_KEY.search(text))


def is_json_object(text: str) -> bool:
    try:
        return text.lstrip().startswith("{") and bool(json.loads(text))
    except (ValueError, RecursionError):
        return False


def fill(text: str, env: Mapping[str, str]) -> str:
    """Put in each secret and the API key from the job's variables. Inside a JSON object the value is escaped."""
    if not is_in(text):
        return text
    escapes = is_json_object(text)

    def value_of(found: re.Match[str]) -> str:
        value = env.get(_carrier_of(found), "")
        return json.dumps(value, ensure_ascii=False)[1:-1] if escapes else value

    return _WITH_API_KEY.sub(value_of, text)


def filled(variables: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    return {name: fill(value, env) for name, value in variables.items()}


def shell_word(text: str) -> str:
    """Quote the text as one word, in which the shell reads each secret from its variable."""
    return _WITH_API_KEY.sub(lambda found: f"'\"${{{_carrier_of(found)}-}}\"'", shlex.quote(text))
