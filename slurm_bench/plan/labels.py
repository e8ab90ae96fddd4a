"""This module labels each series as an engineer would, such as `1P2D TP8`, with only what differs from the others."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from slurm_bench.contract import secret_references
from slurm_bench.contract.ids import digest_of
from slurm_bench.spec.parsing.merge import flatten
from slurm_bench.spec.workload import SERIES_AXES

_ROLES = ("workers", "prefill", "decode")
LAYOUT = tuple(f"deployment.{role}.{name}" for role in _ROLES for name in ("count", "tp", "dp", "ep", "pp"))
"""The settings that `1P2D` and `TP8` summarize."""
_SELF_EXPLANATORY = re.compile(
    r"deployment\.(model|hardware|precision|(engine|transfer|router|\w+\.moe)(\.kind)?|\w+\.image)|load\.client(\.kind)?"
)
"""The settings whose value appears in a label without the setting's name."""
_HASH = re.compile(r"(?<![0-9a-z])([0-9a-f]{7})[0-9a-f]{9,}(?![0-9a-z])")
"""A long hexadecimal hash. A label keeps its first seven digits."""
_SHORTEN_ABOVE = 20
"""If one of a setting's values is longer than this, the parts that all the values share are dropped."""
_MAX_LENGTH = 32
"""The length to which a value is truncated."""
MAX_LABEL = 40
"""The length above which a label is shortened, and then needs a key."""
_DEFAULT = "default"
"""The word for a null value, which leaves a setting to its default."""


class Label(NamedTuple):
    """The name of a series in tables and legends."""

    text: str
    full: str = ""
    """If `text` was shortened: the label with every setting's name and value. It selects the same points."""
    key: str = ""
    """If `text` was shortened: a sentence that says how to read it. Many labels may share one sentence."""


class Outline(NamedTuple):
    """The facts about a point from which its label is made."""

    variant: str | None
    swept: Mapping[str, Any]
    deployment: Mapping[str, Any]


def _parallelism(workers: Mapping[str, Any]) -> str:
    """Return a worker's parallelism in the usual shorthand, such as `TP8`, `DEP8` or `TP4PP2`."""
    tp, dp, ep, pp = (workers.get(name, 1) for name in ("tp", "dp", "ep", "pp"))
    pipeline = f"PP{pp}" if pp > 1 else ""
    if ep > 1 and (tp, dp) in ((ep, 1), (1, ep)):
        return f"{'TEP' if tp > 1 else 'DEP'}{ep}{pipeline}"
    widths = "".join(f"{name}{width}" for name, width in (("TP", tp), ("DP", dp), ("EP", ep)) if width > 1)
    return widths + pipeline or "TP1"


def describe_layout(deployment: Mapping[str, Any]) -> tuple[str, str]:
    """Return a deployment's worker counts and its parallelism, such as ("1P2D", "TP8") or ("", "2xTP4")."""
    if "prefill" not in deployment:
        workers = deployment.get("workers", {})
        count = workers.get("count", 1)
        return "", (f"{count}x" if count > 1 else "") + _parallelism(workers)
    prefill, decode = deployment["prefill"], deployment["decode"]
    splits = dict.fromkeys(map(_parallelism, (prefill, decode)))
    return f"{prefill.get('count', 1)}P{decode.get('count', 1)}D", "/".join(splits)


def is_image(path: str) -> bool:
    """Return whether the setting at this dotted path is a container image."""
    return path.endswith(".image") and ".args." not in path


def _spellings(path: str, value: Any) -> list[str]:
    """Return up to three ways to write a setting's value, with the shortest first."""
    if not isinstance(value, str):
        return [_DEFAULT if value is None else json.dumps(value, separators=(",", ":"), ensure_ascii=False)]
    full = _HASH.sub(r"\1", secret_references.PATTERN.sub(r"$\1", value))
    name = full.rstrip("/").rpartition("/")[2]
    if not is_image(path):
        return [name, full] if path.endswith(("model", "model-path", "prompts", "trace")) else [full]
    name = re.sub(r"\.(sqsh|sif)$", "", name).replace("@sha256:", "@")
    tag = re.split("[:@]", name, maxsplit=1)[-1]
    return [tag, name, full]


def _without_common_parts(texts: Sequence[str]) -> list[str]:
    parts = [re.split(r"[-_+]", text) for text in texts]
    common = set(parts[0]).intersection(*parts)
    shorter = ["-".join(part for part in text_parts if part not in common) for text_parts in parts]
    return shorter if all(shorter) and len(set(shorter)) == len(texts) else list(texts)


def shortened(path: str, values: Sequence[Any]) -> list[str]:
    """Return a setting's distinct values, each shortened as far as it stays distinct from the others."""
    spellings = [_spellings(path, value) for value in values]
    candidates = ([forms[min(index, len(forms) - 1)] for forms in spellings] for index in range(3))
    texts = next((texts for texts in candidates if len(set(texts)) == len(texts)), [forms[0] for forms in spellings])
    if max(map(len, texts)) > _SHORTEN_ABOVE and not any(text.startswith("$") for text in texts):
        texts = _without_common_parts(texts)
    return [text if len(text) <= _MAX_LENGTH else f"{text[: _MAX_LENGTH - 3]}..." for text in texts]


def _setting_name(path: str, among: Collection[str]) -> str:
    """Return the last part of a setting's path, with its role or section where `among` makes it ambiguous."""
    steps = path.split(".")
    if steps[1:2] in (["prefill"], ["decode"]) or steps[1:] in (["router", "count"], ["workers", "count"]):
        return f"{steps[1]}.{steps[-1]}"
    is_ambiguous = sum(other.rpartition(".")[2] == steps[-1] for other in among) > 1
    return ".".join(steps[-2:]) if is_ambiguous else steps[-1]


def _word(path: str, text: str, among: Collection[str]) -> str:
    """Return `name=value`, or only the value if that explains itself."""
    is_plain = _SELF_EXPLANATORY.fullmatch(path) and text != _DEFAULT
    return text if is_plain else f"{_setting_name(path, among)}={text}"


def words(settings: Mapping[str, Any]) -> list[str]:
    """Return the label words for settings that are not part of a sweep, such as those that a rerun changed."""
    return [_word(path, shortened(path, [value])[0], settings) for path, value in settings.items()]


def with_changes(label: Label, changes: Sequence[str]) -> Label:
    """Return the label of the series that a rerun made by changing these settings, which are given as `words`."""
    if not changes:
        return label
    text, full = " ".join([label.text, *changes]), " ".join([label.full or label.text, *changes])
    if len(text) <= MAX_LABEL or len(changes) == 1:
        return Label(text, full if label.full else "", label.key)
    mark = f"set-{digest_of(sorted(changes))[:6]}"
    return Label(f"{label.text} {mark}", full, f"{label.key}\n{mark} means {' '.join(changes)}.".lstrip())


def key_lines(keys: Iterable[str]) -> list[str]:
    """Return the distinct sentences of these labels' keys."""
    return list(dict.fromkeys(line for key in dict.fromkeys(keys) for line in key.splitlines()))


def _swept_texts(sweeps: Sequence[Mapping[str, Any]], paths: Iterable[str]) -> list[dict[str, str]]:
    """Return, for each series, the shortened values of the swept settings in which the series differ, by path."""
    by_series: list[dict[str, str]] = [{} for _ in sweeps]
    for path in paths:
        values = {repr(swept[path]): swept[path] for swept in sweeps if path in swept}
        if len(values) == 1 and all(path in swept for swept in sweeps):
            continue
        texts = dict(zip(values, shortened(path, list(values.values())), strict=True))
        for series_texts, swept in zip(by_series, sweeps, strict=True):
            if path in swept:
                series_texts[path] = texts[repr(swept[path])]
    return by_series


def _within_limit(
    full: Sequence[str], stems: Sequence[str], texts: Sequence[Mapping[str, str]], among: Collection[str]
) -> list[Label]:
    """Return the series' labels. If any of the `full` ones is too long, the swept settings of all are shortened.

    First the settings' names move to the key, which leaves values such as `128/0.9/fp8`. If these are still too long,
    each combination of values gets a number, such as `cfg3`. `stems` are the labels without the swept settings.
    """
    paths = list(dict.fromkeys(path for series_texts in texts for path in series_texts))
    if len(paths) < 2 or max(map(len, full)) <= MAX_LABEL:
        return [Label(text) for text in full]
    values = ["/".join(series_texts.get(path, "-") for path in paths) for series_texts in texts]
    short = _number_duplicates(f"{stem} {text}".lstrip() for stem, text in zip(stems, values, strict=True))
    if max(map(len, short)) <= MAX_LABEL:
        key = f"Each series is named by its {' / '.join(_setting_name(path, among) for path in paths)}."
        return [Label(text, long, key) for text, long in zip(short, full, strict=True)]
    meanings = [" ".join(_word(path, text, among) for path, text in series_texts.items()) for series_texts in texts]
    names = {meaning: f"cfg{number}" for number, meaning in enumerate(dict.fromkeys(meanings), 1)}
    short = _number_duplicates(f"{stem} {names[text]}".lstrip() for stem, text in zip(stems, meanings, strict=True))
    keys = [f"{names[meaning]} means {meaning or 'none of the swept settings'}." for meaning in meanings]
    return list(map(Label, short, full, keys))


def _unless_in_variant(word: str, variant: str | None) -> str:
    """Return the word, or nothing if the variant's name already has it. A variant `dep8-mtp` needs no `DEP8`."""
    named = re.findall(r"[a-z]+\d+|\d+p\d+d", (variant or "").lower())
    return "" if any(part in named for part in re.findall(r"[a-z]+\d+$|\d+p\d+d", word.lower())) else word


def _number_duplicates(labels: Iterable[str]) -> list[str]:
    seen: Counter[str] = Counter()
    numbered = []
    for label in labels:
        seen[label] += 1
        numbered.append(label if seen[label] == 1 else f"{label} #{seen[label]}")
    return numbered


class _Series(NamedTuple):
    variant: str | None
    counts: str
    split: str
    swept: str


def assign_labels(outlines: Sequence[Outline]) -> list[Label]:
    """Return a label for each outline. Points of one series share their label, and no two series do."""
    sweeps: dict[_Series, dict[str, Any]] = {}
    keys = []
    for outline in outlines:
        swept = {path: value for path, value in flatten(outline.swept).items() if path not in SERIES_AXES}
        keys.append(_Series(outline.variant, *describe_layout(outline.deployment), repr(swept)))
        sweeps.setdefault(keys[-1], swept)
    counts_differ = len({series.counts for series in sweeps}) > 1
    splits_differ = len({series.split for series in sweeps}) > 1
    paths = dict.fromkeys(path for swept in sweeps.values() for path in swept if path not in LAYOUT)
    texts = _swept_texts(list(sweeps.values()), paths)
    stems, full = [], []
    for series, series_texts in zip(sweeps, texts, strict=True):
        counts = _unless_in_variant(series.counts, series.variant) if counts_differ else ""
        split = _unless_in_variant(series.split, series.variant) if splits_differ else ""
        stems.append(" ".join(filter(None, [counts, series.variant, split])))
        label = " ".join([stems[-1], *(_word(path, text, paths) for path, text in series_texts.items())]).lstrip()
        full.append(label or f"{series.counts} {series.split}".strip())
    by_series = dict(zip(sweeps, _within_limit(_number_duplicates(full), stems, texts, paths), strict=True))
    return [by_series[key] for key in keys]
