"""This module runs a process in a Docker or podman container."""

from __future__ import annotations

from collections.abc import Iterable

from slurm_bench.contract import placeholders
from slurm_bench.contract.processes import AttachCommands, Image, Teardown, Wrapper
from slurm_bench.stack.runtimes.base import HF_HOME, Container, RuntimeStack, reference

# A container belongs to the daemon, so scancel does not end it. This shell ends it when its standard input
# closes, which happens however the job dies.
_UNTIL_STDIN_CLOSES = (
    'exec 3<&0; "$@" </dev/null & p=$!; { cat <&3; kill -9 -$$ || kill -9 $p; } >/dev/null 2>&1 & wait $p'
)
# In the node's PID namespace, a container may be gone while its killed processes still free their GPU memory. They
# are found by their session, whose id the container writes to the file `$0`. The id is 1 if `runtime_args` have
# given the container a namespace of its own.
_RECORD_SESSION = '{ read -r _ _ _ _ _ s _ </proc/$$/stat; [ "$s" -le 1 ] || echo "$s" >"$0"; } 2>/dev/null; '
_LIST_WITH_SESSION = '"$@" | grep . || [ ! -s "$0" ] || ps -L -o stat= -s "$(cat "$0")" | grep -v ^Z || rm -f "$0"'
"""A script that prints the container's id, or once the container is gone, the state of each thread that is left."""
_CHOWN_TO_USER = 'chown -hR "$(stat -c %u:%g "$1")" "$@"'
"""A script that gives folders to the owner of the first one. That is the user, whatever their id in the container."""
_RETRY_AFTER_MIGRATE = 'case $("$@" 2>&1) in *"podman system migrate"*) podman system migrate && "$@";; esac'
"""Once Slurm has killed all of podman's processes, podman refuses every command until `system migrate` has run."""


class DockerStack(RuntimeStack):
    program: str = "docker"
    default_registry: str | None = None
    has_daemon = True

    @property
    def command(self) -> list[str]:
        return ["sudo", "-n", self.program] if self.sudo else [self.program]

    def prepare(self, image: str) -> Image:
        name = reference(image, self.default_registry)
        return Image(image, fetch=[*self.command, "pull", name], store=self.command, reference=name)

    def gpu_view(self, vendor: str) -> str:
        return "contained"

    def process_flags(self, container: Container) -> list[str]:
        return ["--init", "--pid", "host"] if container.shares_pids else ["--init"]

    def user_flags(self, container: Container) -> list[str]:
        user = "0:0" if container.root else f"{placeholders.UID}:{placeholders.GID}"
        return ["--user", user, "--group-add", placeholders.GROUPS]  # --user drops the groups.

    def amd_flags(self) -> list[str]:
        # The render group has another number in every image, so the group of /dev/kfd is added by number.
        groups = ["--group-add", "video", "--group-add", placeholders.KFD_GROUP]
        return ["--device", "/dev/kfd", "--device", placeholders.RENDER_NODES, *groups]

    def nvidia_flags(self) -> list[str]:
        # CUDA IPC needs the other workers' GPUs too. The value is CSV, so a list of devices needs its own quotes.
        return ["--gpus", f'"device={placeholders.NVIDIA_DEVICES}"']

    def limit_flags(self) -> list[str]:
        ulimits = ["--ulimit", "memlock=-1", "--ulimit", "stack=67108864", "--ulimit", "nofile=1048576"]
        return [*ulimits, "--cpuset-cpus", placeholders.CPUS]

    def remove_command(self, name: str) -> list[str]:
        return [*self.command, "rm", "--force", name]

    def _device_flags(self, container: Container) -> list[str]:
        if not container.gpus:
            return []
        argv = ["--cap-add", "SYS_PTRACE", "--cap-add", "IPC_LOCK", "--security-opt", "seccomp=unconfined"]
        argv += ["--device", placeholders.INFINIBAND]
        if container.vendor == "amd":
            argv += self.amd_flags()
        elif container.vendor == "nvidia":
            argv += [*self.nvidia_flags(), "--device", placeholders.IMEX]
        return argv

    def _env_flags(self, container: Container) -> list[str]:
        # The image has no account for the user's id, and Python asks for a name and a home.
        defaults = {"HOME": placeholders.CONTAINER_HOME, "USER": placeholders.USER}
        assignments = [f"{name}={value}" for name, value in defaults.items() if name not in container.variables]
        if self.sudo:  # sudo clears the environment, and logs any variable that it is told to keep.
            return [*_repeat_flag("--env", assignments), "--env-file", placeholders.ENV_FILE]
        return _repeat_flag("--env", [*assignments, *container.variables])

    def wrap(self, container: Container) -> tuple[list[Wrapper], AttachCommands]:
        name = f"slurm-bench-{placeholders.JOB_ID}-{container.name}"
        shell = ["--entrypoint", "/bin/sh", reference(container.image, self.default_registry), "-c"]
        argv = [*self.command, "run", "--rm", "--interactive", *self.process_flags(container), "--name", name]
        argv += ["--network", "host", "--ipc", "host", *self.user_flags(container), *self.limit_flags()]
        argv += [
            *self._device_flags(container),
            *_repeat_flag("--volume", container.mounts),
            *self._env_flags(container),
        ]
        is_outside_job = self.has_daemon or self.sudo
        script = [_UNTIL_STDIN_CLOSES, "sh"]
        list_remaining = [*self.command, "ps", "--all", "--quiet", "--filter", f"name=^{name}$"]
        if container.shares_pids and is_outside_job:  # The agent itself finds the processes that are inside the job.
            session_file = f"{placeholders.SCRATCH}/{container.name}.session"
            script = [_RECORD_SESSION + _UNTIL_STDIN_CLOSES, session_file]
            list_remaining = ["sh", "-c", _LIST_WITH_SESSION, session_file, *list_remaining]
        teardown = Teardown(
            remove=self.remove_command(name),
            list_remaining=list_remaining,
            finalize=self._chown_command(container, shell) if container.root and is_outside_job else [],
        )
        launcher = [*argv, *container.extra, *shell, *script]
        return [Wrapper("container", launcher, teardown=teardown)], AttachCommands(
            join_running=[*self.command, "exec", "--interactive", "--tty", name],
            # The new container takes the worker's name, so that the worker's teardown removes it too.
            start_new=[*argv, *container.extra, "--tty", *shell, 'exec "$@"', "sh"],
            terminal_flag="--tty",
            remove_stale=[*self.command, "rm", name],
        )

    def _chown_command(self, container: Container, shell: list[str]) -> list[str]:
        """Return the command that gives the user the files that root wrote into the run and the cache."""
        run = [*self.command, "run", "--rm", "--network", "host", "--user", "0:0"]
        run += [*_repeat_flag("--volume", container.mounts), *container.extra]
        return [*run, *shell, _CHOWN_TO_USER, "sh", placeholders.OUT, placeholders.CONTAINER_HOME, HF_HOME]


class PodmanStack(DockerStack):
    """Podman has no daemon. Without sudo, a container stays inside the job, and its root is the user."""

    program = "podman"
    has_daemon = False
    default_registry = "docker.io"  # Given a short name, podman would stop to ask which registry is meant.

    def default_env(self) -> dict[str, str]:
        # If rootless podman reaches the user's systemd, it moves itself out of the job's cgroup, whichever cgroup
        # manager it uses. The job's limits on GPUs and CPUs would no longer hold.
        return {} if self.sudo else {"DBUS_SESSION_BUS_ADDRESS": "disabled:"}

    def process_flags(self, container: Container) -> list[str]:
        flags = [] if self.sudo else ["--cgroup-manager=cgroupfs"]
        if not container.shares_pids:
            return [*flags, "--init"]
        # Podman refuses the node's PID namespace together with --init, or with cgroups disabled.
        return [*flags, "--pid", "host", "--cgroups=enabled"]

    def gpu_view(self, vendor: str) -> str:
        if not self.sudo:
            return "visible"
        return "contained" if vendor == "amd" else "physical"

    def user_flags(self, container: Container) -> list[str]:
        # A rootless container's root can write to the whole image, and its files on the host belong to the user.
        return super().user_flags(container) if self.sudo else ["--user", "0:0", "--group-add", "keep-groups"]

    def amd_flags(self) -> list[str]:
        # keep-groups holds the user's groups, and allows no other.
        return super().amd_flags() if self.sudo else ["--device", "/dev/kfd", "--device", "/dev/dri"]

    def nvidia_flags(self) -> list[str]:
        return ["--device", "nvidia.com/gpu=all"]

    def limit_flags(self) -> list[str]:
        flags = ["--ulimit", "host"]  # Rootless podman cannot raise the limits.
        return [*flags, "--pids-limit=-1"] if self.sudo else flags  # The default of 2048 counts an engine's threads.

    def remove_command(self, name: str) -> list[str]:
        remove = [*self.command, "rm", "--force", "--time", "0", name]  # By default podman waits 10 s to kill.
        return remove if self.sudo else ["sh", "-c", _RETRY_AFTER_MIGRATE, "sh", *remove]


def _repeat_flag(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]
