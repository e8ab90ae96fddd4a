"""Logs and recipes that are far larger than usual, from a laptop and on the login node."""

import shutil

from slurm_bench.common import files
from tests.helpers.sandbox.rig import slurm
from tests.helpers.support import SPLIT

LINE = "{:099}\n"
LINES = 700_000
"""70 MB, which is more than a fetch brings. Reading it whole takes about 250 MB."""
PEAK = """
import hashlib, resource, subprocess
command = subprocess.Popen({argv!r}, stdout=subprocess.PIPE)
command.stdout.readline()
digest = hashlib.sha256()
while data := command.stdout.read(1 << 20):
    digest.update(data)
print(json.dumps([command.wait(), digest.hexdigest(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10]))
"""


def test_a_log_that_is_too_large_to_fetch_is_printed_whole_and_in_little_memory(laptop, login):
    laptop.cli("wait", run := laptop.submit()).ok()
    (log,) = login.home.glob("work dir/**/logs/worker-0.log")
    with log.open("w") as file:
        block = "".join(map(LINE.format, range(100_000)))
        file.writelines([block] * (LINES // 100_000))
    last = laptop.cli("logs", run, "worker", "-n", 50_000).ok().out
    assert last.partition("\n")[2] == block[len(block) // 2 :]
    for user, folder, options in ((laptop, run, ["--follow"]), (login, log.parents[3], [])):
        argv = ["slurm-bench", "logs", str(folder), "worker", "-n", "0", *options]
        code, digest, megabytes = user.python(PEAK.format(argv=argv))
        assert (code, digest) == (0, files.sha256(log))
        assert megabytes < 150, megabytes
    shutil.rmtree(log.parent)


def test_a_search_over_too_many_splits_is_refused_before_the_queue(login):
    search = {"where": "ttft_p90_ms <= 2000", "gpus": 2048}
    changes = {"deployment.prefill.tp": 1, "deployment.decode.tp": 1, "load.concurrency": None, "search": search}
    done = login.cli("submit", login.recipe(SPLIT, changes), "--cluster=site", "--rehearse")
    assert done.code == 2 and "search.gpus" in done.err and "the limit is 50,000" in done.err
    assert not slurm("squeue", "--noheader")
