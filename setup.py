"""Only the list of packages is computed. All other settings are in setup.cfg."""

from setuptools import find_packages, setup

setup(packages=[*find_packages(include=["slurm_bench*"]), "slurm_bench.recipes", "slurm_bench.templates"])
