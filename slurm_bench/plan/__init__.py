"""Spec and cluster in; placement, commands, point ids and sbatch text out. All of it is pure."""
