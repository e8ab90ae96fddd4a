"""Docker and podman."""

from __future__ import annotations

from slurm_bench.contract import placeholders
from slurm_bench.contract.placeholders import gpu_ids
from slurm_bench.contract.processes import Image
from slurm_bench.stack.runtimes.base import Container, RuntimeStack, Wrapping, reference

# A container belongs to the daemon, so scancel does not end it. This shell ends it when its standard input
# closes, which happens however the job dies.
_UNTIL_STDIN_CLOSES = 'exec 3<&0; "$@" </dev/null & p=$!; { cat <&3; kill -9 $p; } >/dev/null 2>&1 & wait $p'
_AMD_DEVICES = ["--device", "/dev/kfd", "--device", "/dev/dri"]


class DockerStack(RuntimeStack):
    program: str = "docker"
    isolates_gpus = True
    registry: str | None = None

    def prepare(self, image: str) -> Image:
        name = reference(image, self.registry)
        inspect = [self.program, "image", "inspect", "--format"]
        return Image(
            image,
            present=[*inspect, "{{.Id}}", name],
            fetch=[self.program, "pull", name],
            digest=[*inspect, "{{index .RepoDigests 0}}", name],
        )

    def identity(self) -> list[str]:
        return ["--user", f"{placeholders.UID}:{placeholders.GID}"]

    def amd(self) -> list[str]:
        # The render group has another number in every image, so the device's own is added.
        return [*_AMD_DEVICES, "--group-add", "video", "--group-add", placeholders.KFD_GROUP]

    def nvidia(self, gpus: tuple[int, ...]) -> list[str]:
        # The value is CSV, so a list of devices needs its own quotes.
        return ["--gpus", f'"device={gpu_ids(gpus, "physical")}"']

    def limits(self) -> list[str]:
        return ["--ulimit", "memlock=-1", "--ulimit", "stack=67108864", "--ulimit", "nofile=1048576"]

    def wrap(self, container: Container) -> Wrapping:
        name = f"slurm-bench-{placeholders.JOB_ID}-{container.name}"
        argv = [self.program, "run", "--rm", "--interactive", "--init", "--name", name]
        argv += ["--network", "host", "--ipc", "host", *self.identity(), *self.limits()]
        if container.gpus:
            argv += ["--cap-add", "SYS_PTRACE", "--cap-add", "IPC_LOCK", "--security-opt", "seccomp=unconfined"]
            argv += ["--device", placeholders.INFINIBAND]
            argv += self.amd() if container.vendor == "amd" else self.nvidia(container.gpus)
        for mount in container.mounts:
            argv += ["--volume", mount]
        # The image has no account for the user's id, and Python asks for a name and a home.
        own = {"HOME": placeholders.CONTAINER_HOME, "USER": placeholders.USER}
        for variable in (*(f"{k}={v}" for k, v in own.items() if k not in container.variables), *container.variables):
            argv += ["--env", variable]
        argv += [*container.extra, "--entrypoint", "/bin/sh", reference(container.image, self.registry)]
        return Wrapping([*argv, "-c", _UNTIL_STDIN_CLOSES, "sh"], [self.program, "rm", "--force", name])


class PodmanStack(DockerStack):
    program = "podman"
    isolates_gpus = False  # It has no daemon: the container stays in the job's cgroup.
    registry = "docker.io"  # With a short name it would stop to ask which registry is meant.

    def identity(self) -> list[str]:
        return ["--userns", "keep-id", "--group-add", "keep-groups"]

    def amd(self) -> list[str]:
        return _AMD_DEVICES  # keep-groups holds the user's groups, and allows no other.

    def nvidia(self, gpus: tuple[int, ...]) -> list[str]:
        return ["--device", "nvidia.com/gpu=all"]

    def limits(self) -> list[str]:
        return ["--ulimit", "host"]  # Without root it cannot raise them.
