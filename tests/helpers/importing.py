"""A minimal srt-slurm recipe, and the import of a source file as a planned deployment."""

from pathlib import Path

import yaml

import slurm_bench as sb
from tests.helpers.support import by_name

BASE = {
    "name": "source",
    "model": {"path": "org/model", "container": "org/engine:1"},
    "resources": {"gpu_type": "gb200", "prefill_workers": 1, "decode_workers": 1},
    "benchmark": {"type": "sa-bench", "isl": 64, "osl": 32, "concurrencies": "2x4"},
}


def write(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(data if isinstance(data, str) else yaml.safe_dump(data))
    return name


def imported(name, data, **options):
    done = sb.import_file(write(name, data), out="out", **options)
    assert not done.skipped
    made = sb.Cluster().plan(done.recipes[0])
    return " ".join(done.notes), made.points[0].deployment, by_name(made.jobs[0])
