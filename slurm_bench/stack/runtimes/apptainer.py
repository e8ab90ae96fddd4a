"""This module runs a process in an Apptainer container."""

from slurm_bench.contract.placeholders import PARTIAL
from slurm_bench.contract.processes import AttachCommands, Image, Wrapper
from slurm_bench.stack import jit_cache
from slurm_bench.stack.runtimes.base import Container, RuntimeStack, image_file, is_file, reference

_WITH_MOUNT_POINT = ("sh", "-c", 'mkdir -m 1777 "$0" 2>/dev/null; exec "$@"', jit_cache.AITER_TABLES)
"""A command prefix that creates AITER's folder, writable for other users too.

The container's /tmp is the node's, and Apptainer does not create mount points there.
"""


class ApptainerStack(RuntimeStack):
    program = "apptainer"

    def prepare(self, image: str) -> Image:
        if is_file(image):
            return Image(image, file=image)
        # Unlike `pull`, `build` takes options for mksquashfs.
        fetch = ["apptainer", "build", PARTIAL, f"docker://{reference(image)}"]
        return Image(image, file=image_file(image, ".sif"), fetch=fetch)

    def wrap(self, container: Container) -> tuple[list[Wrapper], AttachCommands]:
        # Without --no-eval a shell inside would expand $(...) in variables. The host's /dev is shared, and
        # --rocm would mount the host's ROCm libraries over the image's, so AMD needs no flag.
        argv = ["apptainer", "exec", "--no-eval", "--cleanenv", "--writable-tmpfs"]
        if container.root:
            argv.append("--fakeroot")
        if container.gpus and container.vendor == "nvidia":
            argv.append("--nv")
        for mount in container.mounts:
            argv += ["--bind", mount]
        if jit_cache.AMD_MOUNT in container.mounts:
            argv = [*_WITH_MOUNT_POINT, *argv]
        argv += [*container.extra, image_file(container.image, ".sif")]
        # A second container sees the first one's processes, and all its files but those written over the image.
        return [Wrapper("container", argv, env_prefix="APPTAINERENV_")], AttachCommands(start_new=list(argv))
