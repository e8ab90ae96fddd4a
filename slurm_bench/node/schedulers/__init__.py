"""Queue, query and cancel jobs: with sbatch, inside an existing allocation, or on the local machine.

A scheduler is a subclass of `base.Scheduler`, named in `SchedulerKind` and listed in `node/login/jobs.py`. That covers
the queue. A batch system other than Slurm would also need its own script in `plan/sbatch.py`, and its own way to start
the agents wherever the supervisor asks `Allocation.on_slurm`.
"""
