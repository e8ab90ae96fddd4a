"""pyxis, Slurm's plug-in for enroot."""

from __future__ import annotations

from slurm_bench.contract.placeholders import GPU_ENV, NODE_NAME, PARTIAL
from slurm_bench.contract.processes import Image
from slurm_bench.stack.runtimes.base import Container, RuntimeStack, Wrapping, cached, is_file, split_registry


def _file(image: str) -> str:
    return image if is_file(image) else cached(image, ".sqsh")


class PyxisStack(RuntimeStack):
    program = "enroot"

    def prepare(self, image: str) -> Image:
        if is_file(image):
            return Image(image, file=image)
        registry, name = split_registry(image)
        uri = f"docker://{registry}#{name}" if registry and registry != "docker.io" else f"docker://{name}"
        return Image(image, file=_file(image), fetch=["enroot", "import", "--output", PARTIAL, uri])

    def wrap(self, container: Container) -> Wrapping:
        argv = [
            "srun",
            "--overlap",
            "--nodes=1",
            "--ntasks=1",
            f"--nodelist={NODE_NAME}",
            "--cpu-bind=none",
            "--mpi=none",
            "--export=ALL",
            f"--container-image={_file(container.image)}",
            f"--container-mounts={','.join(container.mounts)}",
            "--no-container-entrypoint",
            "--no-container-mount-home",
            "--container-writable",
        ]
        if container.variables:  # Or the image's own ENV would win.
            argv.append(f"--container-env={','.join(container.variables)}")
        # srun sets the GPU variables anew for its step, so ours are put back inside it.
        return Wrapping([*argv, *container.extra, "env", GPU_ENV])
