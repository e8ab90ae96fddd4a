"""What the real engines sent to recorder.py, kept for the quick tests. `RECORD=1 scripts/test-engines` renews it."""

import json
import re
from pathlib import Path

from tests.helpers.support import ENVS

FOLDER = Path(__file__).with_name("recorded")
NAMES = ["vllm-nixl", "sglang-mooncake", "vllm-dp2"]


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def write(name, recording):
    """Without the pages' comments, buckets and creation times, which are most of their size."""
    bulk = re.compile(r"^(#.*|\S*_(bucket|created)[{ ].*)\n", re.MULTILINE)
    pages = {when: {name: bulk.sub("", page) for name, page in recording[when].items()} for when in ("before", "after")}
    text = json.dumps({**recording, **pages}, indent=1) + "\n"
    (FOLDER / f"{name}.json").write_text(text.replace(str(ENVS), "/envs"))


def events_of(stream):
    return [json.loads(line[5:]) for line in stream["text"].splitlines() if line.startswith("data: {")]


def answers(recording):
    """The text of each answer."""

    def text(event):
        choice = (event.get("choices") or [event])[0]
        return choice.get("text") or choice.get("delta", {}).get("content") or ""

    return {name: "".join(map(text, events_of(stream))) for name, stream in recording["streams"].items()}


def series_of(page):
    """The value of each series on a Prometheus page, summed over its labels."""
    totals = {}
    for name, value in re.findall(r"^(\w+:\w+)(?:\{.*\})? (\S+)$", page, re.MULTILINE):
        totals[name] = totals.get(name, 0) + float(value)
    return totals


def grown(recording, series, role=""):
    """By how much a counter of a role's workers grew while the questions were asked."""
    workers = [name for name in recording["after"] if name.startswith(role)]

    def total(when):
        return sum(series_of(recording[when][name]).get(series, 0) for name in workers)

    return total("after") - total("before")


def outline(stream):
    """What each event of a stream carries, with a run of alike events as one."""
    kinds = []
    for event in events_of(stream):
        choice = (event.get("choices") or [event])[0]
        delta = choice.get("delta", {})
        carried = {
            "role": delta.get("role"),
            "text": choice.get("text", delta.get("content")) is not None and not delta.get("role"),
            "ids": event.get("output_ids"),
            "finish": choice.get("finish_reason") or event.get("meta_info", {}).get("finish_reason"),
            "usage": event.get("usage"),
        }
        kind = "+".join(name for name, value in carried.items() if value)
        if kinds[-1:] != [kind]:
            kinds.append(kind)
    return [*kinds, stream["text"].split()[-1]]
