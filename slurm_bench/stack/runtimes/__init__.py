"""This package has a `RuntimeStack` for each container runtime, registered under the name that cluster files use."""

from slurm_bench.stack.runtimes.apptainer import ApptainerStack
from slurm_bench.stack.runtimes.base import RuntimeStack
from slurm_bench.stack.runtimes.docker import DockerStack, PodmanStack
from slurm_bench.stack.runtimes.pyxis import PyxisStack

RUNTIMES: dict[str, type[RuntimeStack]] = {
    "none": RuntimeStack,
    "pyxis": PyxisStack,
    "docker": DockerStack,
    "podman": PodmanStack,
    "apptainer": ApptainerStack,
}
