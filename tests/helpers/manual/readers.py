"""The machines on which a page is followed: a laptop alone, or the sandbox's laptop with its cluster."""

import contextlib
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers.manual import output
from tests.helpers.sandbox import rig
from tests.helpers.support import ROOT, processes_in

COLUMNS = 80
PATIENCE_S = 600
TERMINAL = {"TERM": "xterm", "COLUMNS": str(COLUMNS), "LINES": "50", "LANG": "C.UTF-8", "HF_HUB_OFFLINE": "1"}
TOOLS = ("cat", "chmod", "cp", "cut", "date", "git", "grep", "head", "ln", "mkdir", "rm", "sed", "tail", "touch", "wc")
"""The programs that a page may use on the sandbox's laptop, besides those that it has."""
_KEEPING_STATE = """
[ ! -e ~/.shell-state ] || . ~/.shell-state
trap '{ export -p; printf "cd %q\\n" "$PWD"; } >~/.shell-state' EXIT
"""
_THIS_HOST = re.compile(rf"(\bon\s+)(?:{re.escape(socket.gethostname())}|{socket.gethostname().partition('.')[0]})\b")
_CELLS = Path(__file__).with_name("cells.py").read_text()


class Reader:
    """Someone with a terminal and a Python, who starts in an empty home folder."""

    def __init__(self, home, launcher, paths):
        self.home, self._launcher, self._paths = home, launcher, {**paths, str(home): "/home/you"}
        self._started, self._interpreter = [], None

    def _start(self, script, **streams):
        command = [*self._launcher, "bash", "-c", _KEEPING_STATE + script]
        self._started.append(subprocess.Popen(command, start_new_session=True, **streams))
        return self._started[-1]

    def _shown(self, text):
        text = _THIS_HOST.sub(r"\1laptop", output.on_screen(text))
        return output.with_paths(text, self._paths, COLUMNS)

    def type(self, script):
        """Run shell lines in a terminal. Return the exit code, and what is left on the screen."""
        ours, theirs = os.openpty()
        process = self._start(script, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs)
        os.close(theirs)
        stream = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while select.select([terminal], [], [], PATIENCE_S)[0] and (chunk := terminal.read(65536)):
                stream += chunk
        return process.wait(PATIENCE_S), self._shown(stream.decode(errors="replace"))

    def save(self, path, text, append=False):
        """Write a file, at a path as the reader's shell understands it."""
        script = f'file={path}; [[ $file != */* ]] || mkdir -p "${{file%/*}}"; cat {">>" if append else ">"}"$file"'
        process = self._start(script, stdin=subprocess.PIPE, text=True)
        process.communicate(text, PATIENCE_S)
        assert process.returncode == 0, f"{path} could not be written"

    def python(self, source):
        """Run a block in the page's interpreter. Return its traceback or None, and what it printed."""
        if not self._interpreter:
            self.save("~/.cells.py", _CELLS)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._interpreter = self._start(f"exec {sys.executable} ~/.cells.py", **pipes)
        print(json.dumps(source), file=self._interpreter.stdin, flush=True)
        assert select.select([self._interpreter.stdout], [], [], PATIENCE_S)[0], "the block did not end"
        outcome = json.loads(self._interpreter.stdout.readline())
        return outcome["error"], self._shown(outcome["printed"])

    def stop(self):
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate()


def _variables(values):
    return [f"{name}={value}" for name, value in values.items()]


@contextlib.contextmanager
def on_laptop():
    """A reader who has no cluster but `local`."""
    with tempfile.TemporaryDirectory(
        prefix="", ignore_cleanup_errors=True
    ) as folder:  # A short path wraps fewer lines.
        home = Path(folder).resolve()
        path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        variables = _variables({**TERMINAL, "HOME": home, "USER": "you", "PATH": path, "PYTHONPATH": ROOT})
        reader = Reader(home, ["env", "-i", f"--chdir={home}", *variables], {str(ROOT): "/home/you/slurm-bench"})
        try:
            yield reader
        finally:
            reader.stop()
            for pid, _ in processes_in(home):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)


@contextlib.contextmanager
def on_cluster(cluster_file=True):
    """A reader on the sandbox's laptop, from which `ssh mi355x-login` reaches a real Slurm with 4 nodes of 8 GPUs.

    With `cluster_file`, that cluster is already set up as `mi355x`. `$SHARED` is a folder on its shared disk.
    """
    rig.need_sandbox()
    name = os.urandom(2).hex()
    login = rig.Account("login", "sbench", rig.STATE / "home/sbench" / name)
    laptop = rig.Account("laptop", "sbench-laptop", rig.STATE / "home/sbench-laptop" / name)
    shutil.copytree(laptop.home.parent / ".ssh", laptop.home / ".ssh")
    (tools := laptop.home / ".tools").mkdir()
    for tool in TOOLS:
        (tools / tool).symlink_to(f"/usr/bin/{tool}")
    laptop.write(".ssh/config", "Host mi355x-login\n  HostName login\n  User sbench\n")
    if cluster_file:
        site = {"ssh": {"host": "mi355x-login"}, "workdir": f"{login.home}/slurm-bench", **laptop.defaults}
        site |= {"nodes": 4, "exclusive": True}
        laptop.write(".config/slurm-bench/clusters/mi355x.yaml", json.dumps(site))
    laptop.poll_often()
    launcher = laptop.command(**TERMINAL, PATH=f"{rig.STATE}/laptop-bin:{tools}", SHARED=login.home)
    paths = {str(login.home): "/shared/you", str(login.home.parent): "/home/you"}
    reader = Reader(laptop.home, launcher, paths | {str(laptop.env["PYTHONPATH"]): "/home/you/slurm-bench"})
    try:
        yield reader
    finally:
        reader.stop()
        rig.cancel_all_jobs()
