"""A point's id is made from what it measures, wherever the point is made."""

import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, Optional

HASH_LENGTH = 10
WAVES = 10
"""The requests of a load that names no length, for each stream."""
LEAST_AT_A_RATE = 100
"""The fewest requests of a load that gives a rate and no length."""
_TRACE_WARMUP, _RATE_WARMUP = 16, 4


def digest_of(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def slug(name: str, limit: int = 40) -> str:
    """A name that is safe as a file name, a job name and a shell word."""
    name = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:limit].rstrip("-.") or "bench"


def concurrency_of(load: Mapping[str, Any]) -> int:
    """Return the concurrency of a stored load, which holds it as a list of one, and leaves the default out."""
    concurrency: int = load.get("concurrency", [1])[0]
    return concurrency


def _is_steady_rate(load: dict[str, Any]) -> bool:
    return "rate" in load and load.get("window") == "steady"


def default_requests(load: dict[str, Any]) -> Optional[int]:
    """The measured requests of a stored load that gives no number. None where time or latency decides."""
    if "duration" in load or "trace" in load or _is_steady_rate(load):
        return None
    turns = load.get("turns", 1)
    requests: int = math.ceil(WAVES / turns) * turns * concurrency_of(load)
    return requests


def default_warmup(load: dict[str, Any]) -> int:
    """The least warm-up of a stored load that gives no number. At a rate, a steady load decides the rest itself."""
    concurrency = concurrency_of(load)
    if "trace" in load:
        return _TRACE_WARMUP
    if _is_steady_rate(load):
        return min(concurrency, _RATE_WARMUP)
    return concurrency


def whole_sizes_at(rate: float) -> dict[str, int]:
    """The length of a whole load that gives only its rate: a minute of arrivals, and at least 100 requests."""
    return {"requests": max(LEAST_AT_A_RATE, math.ceil(60 * rate)), "warmup": _RATE_WARMUP}


def sizes_of(load: dict[str, Any]) -> tuple[Optional[int], int]:
    """The measured requests and the warm-up requests of a stored load."""
    return load.get("requests", default_requests(load)), load.get("warmup", default_warmup(load))


def point_digest(servers: str, load: dict[str, Any], requests: Optional[int], warmup: int) -> str:
    """`servers` is the deployment's digest, and `load` is as a recipe holds it, without its defaults."""
    counted = {**load, "requests": requests, "warmup": warmup}
    for name in ("prompts", "trace"):  # The content counts, by its hash, and not where the file lies.
        counted.pop(name, None)
    return digest_of([servers, counted])


def salt_of(load: dict[str, Any], requests: Optional[int], warmup: int) -> str:
    """What the prompts are drawn from. A search's point learns its length as it runs, so it has a salt of its own."""
    concurrency = concurrency_of(load)
    if "salt" in load:
        return digest_of([load["salt"], concurrency])[:12]
    sizes = {"concurrency": concurrency, "requests": requests, "warmup": warmup}
    placeless = {name: value for name, value in load.items() if name != "trace"} | {"prompts": None}
    return digest_of([placeless, sizes])[:12]


def search_id(series: str, digest: str) -> str:
    return f"{slug(series)}-search-{digest[:HASH_LENGTH]}"


def point_id(series: str, concurrency: int, digest: str) -> str:
    return f"{slug(series)}-c{concurrency}-{digest[:HASH_LENGTH]}"
