"""This check finds flags that belong to another engine, or that are misspellings of a flag of the deployment's engine.

Any other flag passes, because the image may hold a release that is newer than our lists.
"""

from __future__ import annotations

import re
from functools import cache

from slurm_bench.errors import FieldError
from slurm_bench.stack.abbreviations import flag_name, spellings
from slurm_bench.stack.base import Role
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.engines.base import EngineStack
from slurm_bench.stack.routers import engine_stack

_FAMILY_WORDS = re.compile(r"\b[a-z]{1,2}p\b|\d+")
"""The words by which real flags differ from each other in one letter: dp and cp, or fp4 and fp8."""
_SHORTEST_WORD = 3


def check(role: Role) -> list[str]:
    """Raise `FieldError` for a flag that the role's engine would not know. Return warnings where that is in doubt."""
    engine = engine_stack(role.deployment)
    unchecked = set(map(flag_name, role.deployment.engine.unchecked_args))
    sent = engine.normalize_args(role.args) if engine.flag_names else {}
    names = {flag: flag_name(flag) for flag in role.args if flag in sent and not flag.startswith("-")}
    errors, warnings = [], []
    for flag, name in names.items():
        if name in unchecked or _is_known(engine, name):
            continue
        if owners := _owners(name):
            problem = (
                f"is a flag of {' and '.join(other.title for other in owners)}, and the engine is {engine.title}. "
                "Remove it, or set it to null in a variant that inherits it."
            )
            is_certain = not any(engine.may_have_adopted(role, other) for other in owners)
        elif close := _one_letter_from(engine, name):
            problem, is_certain = f'is not a flag of {engine.title}. Did you mean "{close}"?', True
        elif close := _one_word_from(engine, name):
            problem, is_certain = f'is not a known flag of {engine.title}. Did you mean "{close}"?', False
        else:
            continue
        problem += f" If your image has this flag, add `unchecked_args: [{name}]` to the engine."
        if is_certain and not engine.predates_flag_names(role):
            errors.append((flag, problem))
        else:
            warnings.append(str(FieldError(role.arg_path(flag), problem)))
    if errors:
        (flag, problem), *others = errors
        more = f" {engine.title} also lacks {', '.join(other for other, _ in others)}." if others else ""
        raise FieldError(role.arg_path(flag), problem + more)
    return warnings


@cache
def _is_known(engine: EngineStack, name: str) -> bool:
    """Return whether the name is one of the engine's flags, or the start of one where its parser accepts that."""
    if name in spellings(engine) or engine.has_extra_flag(name):
        return True
    return engine.takes_only_flags and any(known.startswith(name) for known in spellings(engine))


def _owners(name: str) -> list[EngineStack]:
    return [engine for engine in ENGINES.values() if name in spellings(engine)]


@cache
def _one_letter_from(engine: EngineStack, name: str) -> str | None:
    """Return the known flag of which `name` is a misspelling, and not a sibling as attn-cp-size is of attn-dp-size."""
    close = [known for known in sorted(spellings(engine)) if _is_one_edit(name, known)]
    return next((known for known in close if _FAMILY_WORDS.sub("", known) != _FAMILY_WORDS.sub("", name)), None)


@cache
def _one_word_from(engine: EngineStack, name: str) -> str | None:
    """Return the known flag from which `name` differs only by a shorter or longer word, as "mem" is to "memory"."""
    words = name.split("-")
    for known in sorted(spellings(engine)):
        if len(words) == len(known_words := known.split("-")):
            pairs = [sorted(pair) for pair in zip(words, known_words, strict=True) if pair[0] != pair[1]]
            if len(pairs) == 1 and len(pairs[0][0]) >= _SHORTEST_WORD and pairs[0][1].startswith(pairs[0][0]):
                return known
    return None


def _is_one_edit(first: str, second: str) -> bool:
    """Return whether two different names are equal after adding, dropping or changing a letter, or swapping two."""
    while first and first[0] == second[:1]:
        first, second = first[1:], second[1:]
    is_swap = first[:2] == second[:2][::-1] and first[2:] == second[2:]
    return is_swap or first[1:] in (second, second[1:]) or first == second[1:]
