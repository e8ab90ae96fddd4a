"""Containers on the sandbox: a real registry, small images, each runtime's settings, and an engine that reports."""

import contextlib
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import tarfile
import time
from pathlib import Path

from tests.helpers.sandbox.rig import NODES, SOURCE, STATE, Account, on_nodes
from tests.helpers.support import eventually, need, tool

IMAGE = "localhost:5000/org/engine:latest"
ROOTS_OWN = {
    "opt/packages/aiter/__init__.py": "",
    "opt/packages/aiter/jit/prebuilt.so": "",
    "opt/packages/flashinfer_cubin/__init__.py": "",
    "opt/packages/flashinfer_cubin/cubins/shipped/a.cubin": "",
    "tmp/aiter_configs/tuned.csv": "",
    "etc/passwd": "root:x:0:0::/root:/bin/sh\n",
    "etc/group": "root:x:0:\n",
}
"""As in the engines' images."""


def _layer(build):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:

        def add(name, kind, mode, text="", link=""):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.size, entry.linkname = kind, mode, len(text), link
            tar.addfile(entry, io.BytesIO(text.encode()))

        parents = {"/".join(name.split("/")[:n]) for name in ROOTS_OWN for n in range(1, name.count("/") + 1)}
        for folder in sorted({"usr", "proc", "sys", "dev", "var", "var/tmp", *parents}):
            add(folder, tarfile.DIRTYPE, 0o1777 if folder == "tmp" else 0o755)
        for link in ("bin", "lib", "lib64"):
            add(link, tarfile.SYMTYPE, 0o777, link=f"usr/{link}")
        for name, text in {**ROOTS_OWN, "build": build}.items():
            add(name, tarfile.REGTYPE, 0o644, text)
    return buffer.getvalue()


class Registry:
    """At localhost:5000 of the login host and of each node, over one store."""

    def __init__(self):
        program = tool("registry/usr/bin/docker-registry")
        folder = STATE / "registry"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        self._hosts = {host: Account(host, "root", folder / host) for host in ("login", *NODES)}
        for host in self._hosts.values():
            config = {"version": 0.1, "storage": {"filesystem": {"rootdirectory": str(folder / "store")}}}
            host.write("config.yml", json.dumps(config | {"http": {"addr": "127.0.0.1:5000"}}))
            host.start("sh", "-c", f"exec {program} serve config.yml >log 2>&1")
        eventually(lambda: all("listening" in self._log(host) for host in self._hosts))

    def _log(self, host):
        log = self._hosts[host].home / "log"
        return log.read_text() if log.exists() else ""

    def pulls(self):
        """How many blobs each host has downloaded."""
        return {host: self._log(host).count('"GET /v2/org/engine/blobs/') for host in self._hosts}

    def push(self):
        """Moves the tag to a new image. Returns what its file /build says, and its digest."""
        build = str(time.time_ns())
        layer = _layer(build)
        machine = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
        config = {
            "architecture": machine,
            "os": "linux",
            "config": {"Env": ["PATH=/usr/bin", "PYTHONPATH=/opt/packages"]},
            "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{_OCI}.manifest.v1+json",
            "config": self._blob(json.dumps(config).encode(), "config.v1+json"),
            "layers": [self._blob(gzip.compress(layer), "layer.v1.tar+gzip")],
        }
        content = json.dumps(manifest).encode()
        self._upload(content, "manifest")
        return build, _digest(content)

    def _blob(self, content, kind):
        self._upload(content, _digest(content))
        return {"mediaType": f"{_OCI}.{kind}", "digest": _digest(content), "size": len(content)}

    def _upload(self, content, digest):
        host = self._hosts["login"]
        (host.home / "upload").write_bytes(content)
        host.run("/usr/bin/python3", "-c", _UPLOAD, digest).ok()

    def stop(self):
        for host in self._hosts.values():
            host.stop()


_OCI = "application/vnd.oci.image"
_UPLOAD = f"""
import sys, urllib.request as web
url, kind = "http://127.0.0.1:5000/v2/org/engine/manifests/latest", "{_OCI}.manifest.v1+json"
if sys.argv[1] != "manifest":
    begun = web.urlopen(url.replace("manifests/latest", "blobs/uploads/"), b"")
    url, kind = begun.headers["Location"] + "&digest=" + sys.argv[1], "application/octet-stream"
web.urlopen(web.Request(url, open("upload", "rb").read(), {{"Content-Type": kind}}, method="PUT"))
"""


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


ENGINE = """#!/usr/bin/python3
import fcntl, importlib.util, json, os, signal, sys, time
from pathlib import Path
home, host, port, source = sys.argv[1:]
signal.signal(signal.SIGTERM, signal.SIG_IGN)

def succeeds(action):
    try:
        action()
    except OSError:
        return False
    return True

def in_package(name):
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec else Path("/no-such-package")

gpu = open(f"{home}/gpu-{os.environ.get('ROLE')}-{host}", "a")
kernel, build = Path.home() / ".triton/kernel", Path("/build")
aiter = Path(os.environ.get("AITER_JIT_DIR", "/no-such-folder"))
cubins = in_package("flashinfer_cubin") / "cubins/shipped"
seen = {
    "env": dict(os.environ),
    "has_tmpdir": os.access(os.environ.get("TMPDIR", ""), os.W_OK),
    "uid": os.getuid(),
    "pid_namespace": os.readlink("/proc/self/ns/pid"),
    "alone": succeeds(lambda: fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)),
    "build": build.read_text() if build.exists() else None,
    "warm": kernel.exists(),
    "stale_lock": (aiter / "build/lock_module").exists(),
    "prebuilt": (aiter / "prebuilt.so").exists() and (cubins / "a.cubin").exists(),
    "writes": {
        "aiter": succeeds(lambda: ((aiter / "build").mkdir(exist_ok=True), (aiter / "build/lock_module").touch())),
        "flashinfer": succeeds((cubins / "new").touch),
        "configs": succeeds(Path("/tmp/aiter_configs/merged.csv").touch),
        "image": succeeds(Path("/opt/packages/new").touch),
    },
}
kernel.parent.mkdir(exist_ok=True)
kernel.touch()
Path(home, f"seen-{time.time_ns()}").write_text(json.dumps(seen))
if not os.fork():  # A helper that leaves its parent and its session, and keeps the GPU.
    os.setsid()
    if not os.fork():
        time.sleep(600)
    os._exit(0)
sys.path.insert(0, source)
from slurm_bench.node.simulator.server import main
main([json.dumps(dict(engine="custom", role="worker", gpus=1, host=host, port=port, user_flags=[]))])
"""

SRUN = """#!/usr/bin/python3
import os, sys
print(*sys.argv[1:], file=open(os.path.dirname(sys.argv[0]) + "/srun-calls", "a"))
if sys.argv[1:] == ["--help"]:
    sys.exit(print("--container-image"))
if any(word.startswith("--container-image") for word in sys.argv):
    os.makedirs(os.environ.get("XDG_RUNTIME_DIR", "/run") + "/enroot", exist_ok=True)
os.execv("/usr/bin/srun", [word for word in sys.argv if not word.startswith(("--container-", "--no-container-"))])
"""
ENROOT = """
mkdir -p "${XDG_RUNTIME_DIR:-/run}/enroot" || exit
[ "$1" != info ] || exit
if [ "$1" = exec ]; then kill -0 "$2" && shift 2 && exec "$@"; exit 1; fi
echo "$6 gpus=$SLURM_GPUS_ON_NODE" >>"$HOME/imports"
case $6 in *missing*) echo "[ERROR] URL https://registry/missing returned error code: 404" >&2; exit 1; esac
echo "$6" >"$5"
"""


def seen(user):
    """What each start of the engine found, in order."""
    return [json.loads(path.read_text()) for path in sorted(user.home.glob("seen-*"))]


def engine(user, **env):
    command = [str(user.program("engine", ENGINE)), str(user.home), "{host}", "{port}", str(SOURCE)]
    return {"deployment.engine": {"kind": "custom", "command": command, "image": IMAGE, "env": env}}


def _podman(user, owner):
    """Each node has a store of its own, which is new for each test."""
    need(shutil.which("podman") and shutil.which("newuidmap"), "podman")
    local = STATE / "local" / user.home.name[-4:]  # podman takes no runroot of over 50 characters.
    subprocess.run(["install", "-d", "-o", user.user, local], check=True)  # The login node's.
    for node in NODES:
        subprocess.run(["install", "-d", "-o", user.user, STATE / "disks" / node / local.name], check=True)
    settings = f"""
        [containers]
        cgroups = "disabled"
        default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
        [engine]
        cgroup_manager = "cgroupfs"
        events_logger = "file"
        runtime = "crun"
        tmp_dir = "{local}/{owner}-tmp"
    """
    storage = f"""
        [storage]
        driver = "vfs"
        graphroot = "{local}/{owner}-store"
        rootless_storage_path = "{local}/{owner}-store"
        runroot = "{local}/{owner}-run"
    """
    registries = '[[registry]]\nlocation = "localhost:5000"\ninsecure = true\n'
    return {
        "XDG_RUNTIME_DIR": str(local),
        "CONTAINERS_CONF": str(user.write("containers.conf", settings)),
        "CONTAINERS_STORAGE_CONF": str(user.write("storage.conf", storage)),
        "CONTAINERS_REGISTRIES_CONF": str(user.write("registries.conf", registries)),
    }


class Docker:
    """Debian's Docker daemon on one node, with its own socket, store and /run. It changes no network setting."""

    NODE = "n2"

    def __init__(self):
        folder = STATE / "docker"
        shutil.rmtree(folder, ignore_errors=True)
        self._root = Account(self.NODE, "root", folder)
        self.client = f"{tool('docker.io/usr/bin/docker')} --host unix://{folder}/socket"
        config = {
            "hosts": [f"unix://{folder}/socket"],
            "group": "sbench",
            "data-root": f"{folder}/store",
            "deprecated-key-path": f"{folder}/key.json",
            "storage-driver": "vfs",
            "cgroup-parent": f"/{STATE.name}-docker",
            "init-path": str(tool("tini/usr/bin/tini-static")),
            "oom-score-adjust": 0,
            "bridge": "none",
            **dict.fromkeys(("iptables", "ip-forward", "ip-masq", "userland-proxy"), False),
        }
        self._root.write("daemon.json", json.dumps(config))
        path = f"{tool('containerd/usr/bin')}:{tool('runc/usr/sbin')}:/usr/sbin:/usr/bin"
        daemon = f"{tool('docker.io/usr/sbin/dockerd')} --config-file daemon.json"
        self._daemon = self._root.start("sh", "-c", f"mount -t tmpfs run /run && exec {daemon} >log 2>&1", PATH=path)
        eventually(lambda: self._daemon.poll() is not None or not self.run("info").code)
        assert self._daemon.poll() is None, (folder / "log").read_text()

    def run(self, *argv):
        return self._root.run(*self.client.split(), *argv)

    def _own_processes(self):
        return [found for found in on_nodes() if re.match(r"(\S*/)?(dockerd|containerd) ", found[1])]

    def leftovers(self):
        """The containers, and the processes on the nodes that are not the daemon's own."""
        return self.run("ps", "--all", "--quiet").ok().out.split() + sorted({*on_nodes()} - {*self._own_processes()})

    def stop(self):
        os.killpg(self._daemon.pid, signal.SIGTERM)
        self._daemon.communicate()
        eventually(lambda: not self._own_processes())
        for group in Path("/sys/fs/cgroup").glob(f"*/{STATE.name}-docker"):
            with contextlib.suppress(OSError):
                group.rmdir()


def allow_sudo(program):
    kept = "CONTAINERS_CONF CONTAINERS_STORAGE_CONF CONTAINERS_REGISTRIES_CONF"
    rule = STATE / "sudoers.d/test"
    rule.write_text(f'Defaults:sbench env_keep += "{kept}", !secure_path\nsbench ALL=(root) NOPASSWD: {program}\n')
    rule.chmod(0o440)


def use(user, runtime, **settings):
    """Give the user a cluster with that runtime. `sudo-podman` is podman under sudo."""
    settings = {"memory_gb_per_gpu": 1, "mounts": ["/usr:/usr:ro", str(SOURCE), str(user.home)], **settings}
    path = f"{user.home}/bin:/usr/bin:/bin"
    if runtime.endswith("podman"):
        settings = {"sudo": runtime == "sudo-podman", **settings}
        user.env |= _podman(user, "root" if settings["sudo"] else "user")
    if runtime.endswith(("podman", "docker")):  # They would look for the vendors' own devices.
        settings |= {"hardware": "plain", "hardware_types": {"plain": {"vendor": "none", "gpus_per_node": 8}}}
    if runtime == "pyxis":
        user.program("srun", SRUN)
        user.program("enroot", ENROOT)
    if runtime == "apptainer":
        user.env["APPTAINER_NOHTTPS"] = "true"
        settings["runtime_args"] = ["--unsquash"]  # /dev/fuse may be closed to users.
        path = f"{tool('apptainer/bin/apptainer').parent}:{path}"
    user.env["PATH"] = f"{path}:{tool('dev/bin')}"
    user.cluster(runtime=runtime.removeprefix("sudo-"), **settings)


def submit(user, *changes, env=(), **fields):
    return user.submit(engine(user, **dict(env)), {"deployment.hardware": None}, *changes, options=(), **fields)


def containers_left(user, nodes):
    """As podman itself lists them, on each node."""
    if "CONTAINERS_CONF" not in user.env:
        return ""
    sudo = ["sudo", "-n"] if "root-store" in (user.home / "storage.conf").read_text() else []
    return "".join(user.run("srun", "-w", node, *sudo, "podman", "ps", "--all", "--quiet").ok().out for node in nodes)
