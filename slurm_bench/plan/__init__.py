"""The planner turns a benchmark and a cluster file into points, commands and batch scripts. All of it is pure.

`planner.make_plan` is the entry point. `resolve.py` completes and checks each case of the sweep, and gives it an id.
`sessions.py` groups the points that can share a start of the servers, for which `processes/` builds the commands.
`jobs.py` puts these sessions into jobs, and `sbatch.py` renders their scripts.
"""
