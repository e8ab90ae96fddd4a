"""Act as a user of the sandbox, or as its administrator."""

import compileall
import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

from slurm_bench.spec.parsing import yamlio
from tests.helpers.support import ROOT, Done, bench, copy_source, eventually, need, program

NUMBER = os.environ.get("PYTEST_XDIST_WORKER", "").lstrip("gw0") + os.environ.get("SLURM_BENCH_SANDBOX", "")
"""Each of pytest's processes has a sandbox to itself."""
os.environ["SLURM_BENCH_SANDBOX"] = NUMBER
STATE = Path(f"/var/tmp/slurm-bench-sandbox{NUMBER}")
SOURCE = STATE / "source"
SCRIPT = ROOT / "scripts" / "sandbox"
NODES = ("n1", "n2", "n3", "n4")
HANGS_AT_4 = {
    "deployment.engine.env.SLURM_BENCH_SIMULATE": "fault=stall,at=4,once",
    "load": {"osl": 24, "concurrency": [2, 4, 3]},
}
"""The second of three points hangs, once: a job that holds still while a test does something to it."""
ENDLESS = {"load.osl": 100_000}
"""A point that runs until the test ends it, however the router spreads its requests."""
SHORT = [
    "--set=load.isl=64",
    "--set=load.osl=4",
    "--set=load.concurrency=32",
    "--set=load.requests=128",
    "--set=load.warmup=0",
    "--set=search=null",
]
"""Makes any recipe's load brief."""


@functools.cache
def publish_checkout():
    """Copy it to where the sandbox's users can read it, once in a session."""
    shutil.rmtree(SOURCE, ignore_errors=True)
    copy_source(SOURCE)
    compileall.compile_dir(SOURCE, quiet=1)
    for path in (SOURCE, *SOURCE.rglob("*")):
        path.chmod(0o755)


@functools.cache
def source_that_polls_often():
    """A copy in which `wait` pauses for 3 s at most. With 15 s, it would notice the end of each long job late."""
    shutil.rmtree(copy := STATE / "source-that-polls-often", ignore_errors=True)
    module = shutil.copytree(SOURCE, copy) / "slurm_bench/api/run.py"
    module.write_text(module.read_text().replace("(1.0, 15.0)", "(1.0, 3.0)"))
    compileall.compile_file(module, quiet=1, force=True)
    return copy


def need_sandbox():
    need(os.getuid() == 0 and Path(f"/run/netns/sbench{NUMBER}-login").exists(), "the Slurm sandbox, and root")
    need(os.environ.get("SLURM_BENCH_SLURM") != "current" or has_current_slurm(), "a sandbox with the current Slurm")
    publish_checkout()


def has_current_slurm():
    """Whether the sandbox came up with SLURM_BENCH_SLURM=current."""
    return (STATE / "current-slurm").exists()


def cancel_all_jobs():
    if jobs := slurm("squeue", "--noheader", "--format=%i").split():
        slurm("scancel", *jobs)
        eventually(lambda: not slurm("squeue", "--noheader"))


def slurm(*argv):
    return subprocess.run([SCRIPT, "on", "login", "root", *argv], capture_output=True, text=True, check=True).stdout


def pids_on(host):
    return subprocess.check_output(["ip", "netns", "pids", f"sbench{NUMBER}-{host}"], text=True).split()


def on_nodes():
    """The command lines of all that runs on the nodes, but for Slurm's own daemons and the registry."""
    found = []
    for node in NODES:
        for pid in pids_on(node):
            with contextlib.suppress(OSError):
                found.append((int(pid), Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")))
    return [
        (pid, command) for pid, command in found if command and not re.match(r"slurmd |\S*/docker-registry ", command)
    ]


def as_the_job_sees(path):
    """A path in /tmp or /dev/shm of the one running job, which the current Slurm makes private."""
    supervisor = next(pid for pid, command in on_nodes() if command.endswith("supervise "))
    return Path(f"/proc/{supervisor}/root{path}")


def assert_nothing_is_left():
    eventually(lambda: not slurm("squeue", "--noheader"))
    eventually(lambda: not on_nodes(), 20)


def submitted(run):
    """The ids of the jobs that Slurm has been given for this folder of the cluster, by Slurm's own account."""
    rows = slurm("squeue", "--noheader", "--states=all", "--format=%i %Z").splitlines()
    return sorted(row.split()[0] for row in rows if row.partition(" ")[2].startswith(f"{run}/"))


class Account:
    def __init__(self, host, user, home):
        self.host, self.user, self.home = host, user, home
        self.env = {"HOME": home, "PYTHONPATH": SOURCE}
        self.defaults = {"partition": "gpu", "hardware": "mi355x", "fabric": "none"}
        self.patience_s = 240
        self._started = []
        home.mkdir()
        self.own()

    def poll_often(self):
        self.env["PYTHONPATH"] = source_that_polls_often()

    def own(self):
        subprocess.run(["chown", "-R", f"{self.user}:", self.home], check=True)

    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        self.own()
        return path

    def program(self, name, text, folder="bin"):
        path = program(self.home / folder, name, text)
        self.own()
        return path

    def cluster(self, **settings):
        return self.write(".config/slurm-bench/clusters/site.yaml", yamlio.dump({**self.defaults, **settings}))

    def recipe(self, *changes, **fields):
        return self.write("recipe.yaml", bench(*changes, **fields).to_yaml())

    def command(self, *argv, **env):
        variables = [f"{name}={value}" for name, value in {**self.env, **env}.items()]
        # A shell that runs the tests in the background makes them ignore Ctrl-C.
        env = ["env", "--default-signal=INT", f"--chdir={self.home}", *variables]
        return [SCRIPT, "on", self.host, self.user, *env, *map(str, argv)]

    def start(self, *argv, **env):
        command = self.command(*argv, **env)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self._started.append(subprocess.Popen(command, **pipes, text=True, start_new_session=True))
        return self._started[-1]

    def run(self, *argv, **env):
        return finish(self.start(*argv, **env), self.patience_s)

    def cli(self, *argv, **env):
        return self.run("slurm-bench", *argv, **env)

    def start_python(self, code):
        python = (STATE / "laptop-bin" / "slurm-bench").resolve().with_name("python")
        return self.start(python, "-c", "import json, slurm_bench as sb\n" + code)

    def python(self, code):
        """What the code prints, as JSON."""
        return finish(self.start_python(code), self.patience_s).ok().json

    def submit(self, *changes, options=("--rehearse",), **fields):
        """Returns the run directory."""
        done = self.cli("submit", self.recipe(*changes, **fields), "--cluster=site", "--json", *options).ok()
        return Path(done.json["run"])

    def results(self, run):
        """The results, once every point has succeeded."""
        self.cli("wait", run).ok()
        return json.loads(self.cli("results", run, "--json").ok().out)

    def stop(self):
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate()


def finish(process, patience_s=240):
    out, err = process.communicate(timeout=patience_s)
    return Done(subprocess.CompletedProcess(process.args, process.returncode, out, err))
