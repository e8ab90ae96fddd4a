"""The description and the examples of each command, for its `--help` and for the command reference.

A description is wrapped here, because argparse prints it as it is. The examples follow it after an empty line.
"""

_TEXTS = {
    "plan": """
Show what a recipe would run: its points, its jobs with their nodes and GPUs,
the most that it can cost, and any warnings. Nothing is submitted and no
cluster is contacted. A point is one deployment under one load. A large sweep
is summarised by series, which are the points that differ only in their lengths
and load.

slurm-bench plan dsr1-fp4-mi355x-disagg
slurm-bench plan recipe.yaml --cluster mi355x --only tp8 --commands
""",
    "fit": """
Estimate, for each role of each deployment, the weights on each GPU and how
many tokens and requests the KV cache holds. No GPU is used. The exit code is 1
if a deployment does not fit.

slurm-bench fit recipe.yaml --cluster mi355x
""",
    "submit": """
Check a recipe, create a run directory, and queue the recipe's jobs. The
command returns once they are queued, unless --wait is given. The run directory
holds the run's plan, logs and results, and the other commands take its name.
Several recipes become a run each, and none is queued unless all of them plan.
--out is then the folder for their run directories, and --json prints a list.

slurm-bench submit recipe.yaml --cluster mi355x --wait
slurm-bench submit recipe.yaml --cluster local --rehearse --set load.osl=32
""",
    "rerun": """
Queue points of a run again. An unchanged point gets a new attempt. With --set,
a changed copy of the point is measured, and if the original had failed, a copy
that succeeds takes its place in the results. No earlier result is overwritten.

slurm-bench rerun my-run --wait
slurm-bench rerun my-run tp8-c64 --set deployment.engine.args.max-num-seqs=128
""",
    "profile": """
Measure one point again under a profiler, as a new point of the same run.
`results` then shows its kernels, and `fetch --large` brings its traces.

slurm-bench profile my-run tp8-c64 --roles decode --wait
""",
    "serve": """
Start one deployment of a recipe, and make its OpenAI-compatible API available
at a URL on this machine. The GPUs are freed when you press Ctrl-C, or when no
request has come for the time that --idle gives.

slurm-bench serve recipe.yaml --cluster mi355x --only tp8 --port 8000
""",
    "status": """
Show the state of each job and point of a run, the GPU-hours that it has used,
when Slurm expects a queued job to start, and why any point failed. The exit
code is 1 if the run has ended without success.

slurm-bench status my-run
""",
    "wait": """
Follow a run until it ends, and fetch its files as they appear. Then print the
results, each failure once, and the next step. While it waits, this command
also submits the recipe's retries, and any job that a submit limit held back.
Ctrl-C stops only the waiting. The exit code is 1 unless the run succeeds.

slurm-bench wait my-run
""",
    "logs": """
Print the last lines of the logs of a run's jobs, workers, routers and clients,
with secrets masked.

slurm-bench logs my-run decode-0 --follow
""",
    "fetch": """
Copy a run's new files from the cluster into its run directory on this machine.
`wait`, `status` and `results` already do so for the files that they need.

slurm-bench fetch my-run --large
""",
    "shell": """
Open a shell, or run one command, on the node of a running worker and in its
container. To inspect a worker after it has failed, submit with
--hold-on-failure.

slurm-bench shell my-run decode-0
slurm-bench shell my-run decode-0 -- rocm-smi
""",
    "cancel": """
Cancel every job of a run that has not ended, or only the points that are
named. The results of finished points are kept, and `rerun` queues the
cancelled points again.

slurm-bench cancel my-run
slurm-bench cancel my-run tp8-c256
""",
    "rm": """
Delete a run whose jobs have all ended. Only the files that the run wrote are
deleted, so your own files in its directory are kept.

slurm-bench rm my-run --on-cluster
""",
    "list": """
List your runs with their last known states, the recipes that come with
slurm-bench, or your saved cluster files.

slurm-bench list
slurm-bench list recipes
""",
    "results": """
Print the throughput and latency of each point of a run, with any warnings. The
table has the main metrics, and --csv and --json have them all.

slurm-bench results my-run
slurm-bench results my-run --where 'ttft_p90_ms <= 2000' --csv
""",
    "explain": """
Say what limited each point of a run, such as prefill, decode or the KV cache,
and show the measurements that this follows from.

slurm-bench explain my-run
slurm-bench explain my-run tp8-c64
""",
    "best": """
Name the point with the highest throughput per GPU among those that meet an
SLO, and the best point of each series. Each workload is ranked apart. The exit
code is 1 if no point meets the SLO.

slurm-bench best my-run --where 'ttft_p90_ms <= 2000 and tpot_p90_ms <= 25'
""",
    "report": """
Write a report of one or more runs, with findings, charts, tables and the
commands that reproduce them. The HTML is a single file that opens without a
network. Markdown is for a pull request.

slurm-bench report my-run
slurm-bench report old-run new-run --price 2.5 -o report.md
""",
    "compare": """
Compare two runs, or the series of one run, load by load. A winner is named
only where the difference is larger than the noise. With --fail-on, the command
is a regression gate for CI.

slurm-bench compare my-run --variants tp8 dep8
slurm-bench compare old-run new-run --fail-on 3%
""",
    "history": """
Follow each point of a benchmark over all its runs. The command names the run
at which a metric changed for good, and what was different about that run, such
as an image or a driver.

slurm-bench history nightly --metric ttft_p90_ms
""",
    "diff": """
List the settings in which two recipes, variants, runs or points differ.

slurm-bench diff recipe.yaml:tp8 recipe.yaml:dep8
slurm-bench diff old-run new-run
""",
    "check": """
Test whether a run reaches the figures that a claims file states, such as those
of a paper or a vendor. The exit code is 1 if any claim does not hold.

slurm-bench check my-run claims.yaml
""",
    "init": """
Ask a cluster's login node about its partitions, GPUs and container runtime,
and write a cluster file from the answers. Read the file before you use it, and
then check it with `doctor`.

slurm-bench init mi355x --ssh me@login.example.com
""",
    "doctor": """
Check that a cluster can be reached and will accept jobs. With a recipe, also
check what that recipe needs there. Each check that fails comes with its fix,
and makes the exit code 1.

slurm-bench doctor recipe.yaml --cluster mi355x
""",
    "prefetch": """
Download a recipe's images, weights and tools into the cluster's cache ahead of
time, without holding a GPU. `submit` does the same for whatever the cache
lacks.

slurm-bench prefetch recipe.yaml --cluster mi355x
""",
    "cache": """
List the weights, images and compiled kernels in a cluster's cache, with their
sizes and when they were last used. With --prune, delete those that have not
been used lately.

slurm-bench cache --cluster mi355x --prune 30d
""",
    "schema": """
Print the JSON Schema with which an editor completes and checks recipes and
cluster files.

slurm-bench schema recipe > recipe.schema.json
""",
    "completion": """
Print a script with which your shell completes the commands and options of
slurm-bench. Bash also completes the names of your cluster files, of the
shipped recipes, and of the runs in ./runs.

slurm-bench completion bash >> ~/.bash_completion
""",
    "import": """
Write recipes from a launch script, from an engine's configuration file, or
from the configurations of InferenceX or srt-slurm. The command lists whatever
it could not translate.

slurm-bench import launch.sh --out recipes
""",
    "export": """
Write the recipe that reproduces one point of a run, or write the run's results
in the format of InferenceX.

slurm-bench export my-run tp8-c64 --recipe -o point.yaml
slurm-bench export my-run --format inferencex
""",
}


def description(command: str) -> str:
    return _TEXTS[command].strip().partition("\n\n")[0]


def examples(command: str) -> list[str]:
    return _TEXTS[command].strip().partition("\n\n")[2].splitlines()
