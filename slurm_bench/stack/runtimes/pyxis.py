"""This module runs a process through pyxis, Slurm's plug-in for enroot containers."""

from slurm_bench.contract.environment import TOKEN_VARIABLES
from slurm_bench.contract.placeholders import GPU_ENV, MACHINE, OUT, PARTIAL, SCRATCH
from slurm_bench.contract.processes import AttachCommands, Image, Wrapper
from slurm_bench.stack import steps
from slurm_bench.stack.runtimes.base import Container, RuntimeStack, image_file, is_file, split_registry, split_version

_INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SLURM_*", "SLURMD_*", "ENROOT_*"),
    *("*_proxy", "*_PROXY", *TOKEN_VARIABLES, "HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_*", "HF_HUB_*_TIMEOUT"),
)
"""The variables that srun gets besides the process's `env`. pyxis passes all of srun's into the container."""


class PyxisStack(RuntimeStack):
    program = "enroot"
    starts_tasks = True

    def prepare(self, image: str) -> Image:
        if is_file(image):
            return Image(image, file=image)
        # enroot 3 misreads repository@digest, and every release takes a digest in the tag's place.
        registry, name = split_registry(image)[0], ":".join(split_version(image))
        uri = f"docker://{registry}#{name}" if registry and registry != "docker.io" else f"docker://{name}"
        fetch = ["enroot", "import", "--arch", MACHINE, "--output", PARTIAL, uri]
        return Image(image, file=image_file(image, ".sqsh"), fetch=fetch)

    def default_env(self) -> dict[str, str]:
        # Without it, enroot's stock configuration needs /run/enroot. pyxis discards ENROOT_RUNTIME_PATH.
        return {"XDG_RUNTIME_DIR": SCRATCH}

    def wrap(self, container: Container) -> tuple[list[Wrapper], AttachCommands]:
        options = [
            f"--container-image={image_file(container.image, '.sqsh')}",
            f"--container-mounts={','.join(container.mounts)}",
            "--no-container-entrypoint",
            "--no-container-mount-home",
            "--container-writable",
        ]
        if container.variables:  # Otherwise the image's ENV would win.
            options.append(f"--container-env={','.join(container.variables)}")
        if container.root:
            options.append("--container-remap-root")
        options += container.extra
        step = steps.srun(container.name, container.nodes, len(container.gpus))
        # srun sets the GPU variables again for its step, so `env` restores the planned values inside the container.
        return [step, Wrapper("container", [*options, "env", GPU_ENV], inherits=list(_INHERITED))], AttachCommands(
            join_running=["sh", "-c", 'exec enroot exec "$(cat "$0/.pid")" "$@"', OUT, "env", GPU_ENV],
            start_new=[*steps.srun(container.name).words, *options, "--pty", "env", GPU_ENV],
            terminal_flag="--pty",
        )
