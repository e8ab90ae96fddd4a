"""Docker and podman."""

from __future__ import annotations

from collections.abc import Iterable

from slurm_bench.contract import placeholders
from slurm_bench.contract.placeholders import gpu_ids
from slurm_bench.contract.processes import AttachCommands, Image, Teardown, Wrapper
from slurm_bench.stack.runtimes.base import HF_HOME, Container, RuntimeStack, reference

# A container belongs to the daemon, so scancel does not end it. This shell ends it when its standard input
# closes, which happens however the job dies.
_UNTIL_STDIN_CLOSES = 'exec 3<&0; "$@" </dev/null & p=$!; { cat <&3; kill -9 $p; } >/dev/null 2>&1 & wait $p'
_GIVE_BACK = 'chown -hR "$(stat -c %u:%g "$1")" "$@"'
"""The first folder is the user's, whichever id that has in a container."""
_MENDING_PODMAN = 'case $("$@" 2>&1) in *"podman system migrate"*) podman system migrate && "$@";; esac'
"""Once Slurm has killed all its processes, podman refuses every command on the node until it is told this one."""


class DockerStack(RuntimeStack):
    program: str = "docker"
    registry: str | None = None

    @property
    def command(self) -> list[str]:
        return ["sudo", "-n", self.program] if self.sudo else [self.program]

    @property
    def leaves_the_job(self) -> bool:
        """Root starts the container, outside the job's cgroup and with none of the user's rights."""
        return True

    def prepare(self, image: str) -> Image:
        name = reference(image, self.registry)
        return Image(image, fetch=[*self.command, "pull", name], store=self.command, reference=name)

    def gpu_view(self, vendor: str) -> str | None:
        return "contained" if vendor == "amd" else None

    def identity(self, container: Container) -> list[str]:
        user = "0:0" if container.root else f"{placeholders.UID}:{placeholders.GID}"
        return ["--user", user, "--group-add", placeholders.GROUPS]  # --user drops the groups.

    def amd(self) -> list[str]:
        # The render group has another number in every image, so the device's own is added.
        groups = ["--group-add", "video", "--group-add", placeholders.KFD_GROUP]
        return ["--device", "/dev/kfd", "--device", placeholders.RENDER_NODES, *groups]

    def nvidia(self, gpus: tuple[int, ...]) -> list[str]:
        # The value is CSV, so a list of devices needs its own quotes.
        return ["--gpus", f'"device={gpu_ids(gpus, "physical")}"']

    def limits(self) -> list[str]:
        ulimits = ["--ulimit", "memlock=-1", "--ulimit", "stack=67108864", "--ulimit", "nofile=1048576"]
        return [*ulimits, "--cpuset-cpus", placeholders.CPUS]

    def removal(self, name: str) -> list[str]:
        return [*self.command, "rm", "--force", name]

    def _devices(self, container: Container) -> list[str]:
        if not container.gpus:
            return []
        argv = ["--cap-add", "SYS_PTRACE", "--cap-add", "IPC_LOCK", "--security-opt", "seccomp=unconfined"]
        argv += ["--device", placeholders.INFINIBAND]
        if container.vendor == "amd":
            argv += self.amd()
        elif container.vendor == "nvidia":
            argv += [*self.nvidia(container.gpus), "--device", placeholders.IMEX]
        return argv

    def _variables(self, container: Container) -> list[str]:
        # The image has no account for the user's id, and Python asks for a name and a home.
        own = {"HOME": placeholders.CONTAINER_HOME, "USER": placeholders.USER}
        given = [f"{name}={value}" for name, value in own.items() if name not in container.variables]
        if self.sudo:  # It empties the environment, and logs what it is told to keep.
            return [*_each("--env", given), "--env-file", placeholders.ENV_FILE]
        return _each("--env", [*given, *container.variables])

    def wrap(self, container: Container) -> tuple[list[Wrapper], AttachCommands]:
        name = f"slurm-bench-{placeholders.JOB_ID}-{container.name}"
        shell = ["--entrypoint", "/bin/sh", reference(container.image, self.registry), "-c"]
        argv = [*self.command, "run", "--rm", "--interactive", "--init", "--name", name]
        argv += ["--network", "host", "--ipc", "host", *self.identity(container), *self.limits()]
        argv += [*self._devices(container), *_each("--volume", container.mounts), *self._variables(container)]
        teardown = Teardown(
            remove=self.removal(name),
            list_remaining=[*self.command, "ps", "--all", "--quiet", "--filter", f"name=^{name}$"],
            finalize=self._giving_back(container, shell) if container.root and self.leaves_the_job else [],
        )
        launcher = [*argv, *container.extra, *shell, _UNTIL_STDIN_CLOSES, "sh"]
        return [Wrapper("container", launcher, teardown=teardown)], AttachCommands(
            join_running=[*self.command, "exec", "--interactive", "--tty", name],
            # The new container takes the worker's name, so that the worker's teardown removes it too.
            start_new=[*argv, *container.extra, "--tty", *shell, 'exec "$@"', "sh"],
            terminal_flag="--tty",
            remove_stale=[*self.command, "rm", name],
        )

    def _giving_back(self, container: Container, shell: list[str]) -> list[str]:
        """What root wrote into the run and the cache becomes the user's."""
        run = [*self.command, "run", "--rm", "--network", "host", "--user", "0:0"]
        run += [*_each("--volume", container.mounts), *container.extra]
        return [*run, *shell, _GIVE_BACK, "sh", placeholders.OUT, placeholders.CONTAINER_HOME, HF_HOME]


class PodmanStack(DockerStack):
    """Without sudo it has no daemon: the container stays in the job, and its root is the user."""

    program = "podman"
    registry = "docker.io"  # With a short name it would stop to ask which registry is meant.

    @property
    def leaves_the_job(self) -> bool:
        return self.sudo

    def gpu_view(self, vendor: str) -> str | None:
        if not self.sudo:
            return "visible"
        return "contained" if vendor == "amd" else "physical"

    def identity(self, container: Container) -> list[str]:
        # So the whole image is writable, and what is written outside it is the user's.
        return super().identity(container) if self.sudo else ["--user", "0:0", "--group-add", "keep-groups"]

    def amd(self) -> list[str]:
        # keep-groups holds the user's groups, and allows no other.
        return super().amd() if self.sudo else ["--device", "/dev/kfd", "--device", "/dev/dri"]

    def nvidia(self, gpus: tuple[int, ...]) -> list[str]:
        return ["--device", "nvidia.com/gpu=all"]

    def limits(self) -> list[str]:
        return ["--ulimit", "host"]  # Without root it cannot raise them.

    def removal(self, name: str) -> list[str]:
        remove = [*self.command, "rm", "--force", "--time", "0", name]  # Or it would ask first, and wait 10 s.
        return remove if self.sudo else ["sh", "-c", _MENDING_PODMAN, "sh", *remove]


def _each(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]
