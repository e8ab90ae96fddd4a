"""Define the commands and their arguments."""

from __future__ import annotations

import argparse
from typing import Any

from slurm_bench.cli import descriptions
from slurm_bench.cli.completion import COMPLETERS
from slurm_bench.errors import EXIT_CODES
from slurm_bench.version import VERSION

_SHARED: dict[str, dict[str, Any]] = {
    "recipe": {"metavar": "RECIPE", "help": "a recipe file, or the name of a recipe that `list recipes` shows"},
    "run": {"metavar": "RUN", "help": "a run directory, a run's name, or a benchmark's name for its newest run"},
    "--cluster": {
        "metavar": "CLUSTER",
        "help": "a cluster file, the name of a saved one, or `local` for this machine; by default "
        "$SLURM_BENCH_CLUSTER, or else your only cluster file",
    },
    "--only": {
        "metavar": "GLOB",
        "action": "append",
        "default": [],
        "help": "use only the points whose variant, series label or id matches this pattern",
    },
    "--set": {
        "metavar": "PATH=VALUE",
        "action": "append",
        "default": [],
        "help": "change a setting of the recipe, as in load.osl=256; VALUE is read as YAML",
    },
    "--out": {"metavar": "DIR", "help": "the run directory to create; by default runs/NAME-DATE-TIME"},
    "--wait": {"action": "store_true", "help": "follow the run to its end and print its results, as `wait` does"},
    "--rehearse": {
        "action": "store_true",
        "help": "replace the engines with a simulator, which needs no GPU and no image",
    },
    "--here": {"action": "store_true", "help": "run in the Slurm allocation that this shell is in, without queueing"},
    "--hold-on-failure": {
        "metavar": "TIME",
        "help": "keep a job's nodes this long after its first failure, such as 30m, so that `shell` can inspect them",
    },
    "--no-fit-check": {"action": "store_true", "help": "queue the jobs even if the model seems not to fit its GPUs"},
    "--include-invalid": {
        "action": "store_true",
        "help": "also use the metrics of points that were measured but failed a validity check",
    },
    "points": {
        "metavar": "POINT",
        "nargs": "*",
        "help": "a point's id, a unique prefix of one, a series label or a glob",
    },
    "--where": {"metavar": "CONDITION"},
    "--at": {"metavar": "METRIC=VALUE", "action": "append", "default": []},
    "--columns": {
        "metavar": "A,B",
        "help": "the columns to show: metrics, settings by their dotted paths, or keys such as label",
    },
    "--price": {
        "metavar": "DOLLARS",
        "type": float,
        "help": "compute costs at this price per GPU-hour, instead of the cluster file's price_per_gpu_hour",
    },
    "--json": {"action": "store_true", "help": "print one JSON document instead of text"},
}
"""The settings of the arguments that several commands take."""
_JOB_OPTIONS = "--here --hold-on-failure --no-fit-check"


class _Group:
    """The commands under one heading of --help."""

    def __init__(self, title: str, commands: Any) -> None:
        self.title = title
        self.commands = commands
        self.summaries: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join([f"{self.title}:", *(f"  {name:<12}{summary}" for name, summary in self.summaries.items())])


class _Command:
    """One command, which is added to `group` when it is created.

    `handler` is `module:function` within `slurm_bench.cli`, and the function's name is the command's name. `shared`
    lists the arguments of `_SHARED` that the command takes, separated by spaces. `summary` is its line
    in the list of commands, and `descriptions.py` has its longer description.
    """

    def __init__(self, group: _Group, handler: str, summary: str, shared: str) -> None:
        name = handler.partition(":")[2].rstrip("_")
        group.summaries[name] = summary
        self._parser = group.commands.add_parser(
            name,
            description=descriptions.description(name),
            epilog="\n  ".join(["examples:", *descriptions.examples(name)]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self._parser.set_defaults(handler=handler)
        for argument in shared.split():
            self.add(argument)

    def add(self, names: str, text: str | None = None, **settings: Any) -> None:
        """Add an argument. `names` are separated by spaces, `text` is its help, and `settings` go to argparse."""
        settings = {**_SHARED.get(names, {}), **settings}
        if text:
            settings["help"] = text
        action = self._parser.add_argument(*names.split(), **settings)
        if action.dest in COMPLETERS:
            action.complete = COMPLETERS[action.dest]

    def flag(self, names: str, text: str) -> None:
        self.add(names, text, action="store_true")


def _launch(commands: _Group) -> None:
    choice = "recipe --only --set --rehearse --json"
    plan = _Command(commands, "launch:plan", "show a recipe's points, nodes, cost and warnings", f"{choice} --cluster")
    plan.flag("--commands", "also print every point, each process's command and each batch script")
    plan.add("--brief", "print only the summary, which is the default", dest="commands", action="store_false")

    summary = "show whether the model fits, and the size of its KV cache"
    _Command(commands, "fit:fit", summary, "recipe --only --set --json --cluster")

    submit = _Command(commands, "launch:submit", "queue a recipe's jobs", f"{choice} --out --wait {_JOB_OPTIONS}")
    submit.add("more", "further recipes, each of which becomes a run of its own", nargs="*", metavar="RECIPE")
    submit.add("--cluster")
    submit.add(
        "--reuse",
        "copy the results of identical points from this earlier run, instead of measuring them again",
        metavar="RUN",
    )
    submit.flag("--fail-fast", "cancel the rest of the run as soon as one point does not succeed")

    summary = "run points again; by default all that did not succeed"
    rerun = _Command(commands, "launch:rerun", summary, f"run --set --wait --json {_JOB_OPTIONS}")
    rerun.add("points", f"{_SHARED['points']['help']}; by default every point that did not succeed")
    rerun.add(
        "--cluster",
        "a cluster file, the name of a saved one, or `local`; by default the cluster on which each point last ran",
    )

    profile = _Command(commands, "launch:profile", "run a point again under a profiler", "run --wait --json --here")
    profile.add("point", "the point's id, or a unique prefix of it", metavar="POINT")
    profile.add("--kind", "the profiler: torch (the default), nsys or rocprof")
    profile.add("--roles", "the roles whose first worker is recorded, such as decode or prefill,decode; by default all")
    profile.add("--steps", "how many of the engine's steps to record; by default 20", type=int, metavar="N")

    serve = _Command(commands, "launch:serve", "bring a deployment up behind a local URL", f"{choice} --out")
    serve.add("--cluster")
    serve.add("--port", "the port on this machine; by default any free one", type=int, default=0)
    serve.add(
        "--idle", "free the GPUs after this long without a request; by default 15m", default="15m", metavar="TIME"
    )


def _follow(commands: _Group) -> None:
    _Command(
        commands, "follow:status", "show each job and point, the GPU-hours used, and any failures", "run --json --price"
    )

    wait = _Command(commands, "follow:wait", "follow a run to its end, and print its results", "run --json")
    wait.add(
        "--timeout", "stop waiting after this long, such as 90 (seconds) or 2h; the jobs keep running", metavar="TIME"
    )

    logs = _Command(commands, "follow:logs", "print a run's logs", "run --json")
    logs.add(
        "pattern",
        "a job, point, role or process, such as decode-1, or a glob; by default all logs",
        nargs="?",
        metavar="NAME",
    )
    logs.flag("-f --follow", "keep printing until the run ends")
    logs.add(
        "-n --lines",
        "print the last N lines of each log, by default 100; 0 prints all",
        type=int,
        default=100,
        metavar="N",
    )

    fetch = _Command(commands, "follow:fetch", "copy a run's files from the cluster", "run --json")
    fetch.flag("--large", "also copy traces, profiles and files over 64 MiB")

    shell = _Command(commands, "follow:shell", "open a shell beside a running worker", "run")
    shell.add("process", "the worker, such as decode-0, or JOB/decode-0 if several jobs have one", metavar="PROCESS")
    shell.add(
        "words", "a command to run instead of a shell, written after --", nargs=argparse.REMAINDER, metavar="COMMAND"
    )

    _Command(commands, "follow:cancel", "cancel a run, or some points; finished ones are kept", "run --json").add(
        "points", f"{_SHARED['points']['help']}; by default the whole run"
    )

    remove = _Command(commands, "housekeeping:rm", "delete a run that has ended", "run --json")
    remove.flag("--on-cluster", "also delete the run's folder on the cluster")
    remove.flag("-y --yes", "do not ask for confirmation")

    listing = _Command(commands, "housekeeping:list_", "list your runs, the shipped recipes or your clusters", "--json")
    listing.add(
        "what", "what to list; by default runs", nargs="?", choices=["runs", "recipes", "clusters"], default="runs"
    )


def _analyse(commands: _Group) -> None:
    results = _Command(
        commands, "analyse:results", "print the metrics of each point", "run --json --include-invalid --columns"
    )
    results.add("--price")
    results.flag("--csv", "print CSV instead of a table")
    results.flag("--attempts", "show every attempt at a point, not only the one that counts")
    results.flag("--frontier", "show only the points that no other beats on both throughput per GPU and interactivity")
    results.add("--where", "show only the points that meet this condition, such as 'ttft_p90_ms <= 2000'")
    results.flag("--probes", "also show the loads that a search tried on the way to its answer")

    explain = _Command(commands, "explain:explain", "say what limits each point, and what to change", "run --json")
    explain.add("point", f"{_SHARED['points']['help']}; by default every point", nargs="?", metavar="POINT")

    best = _Command(commands, "analyse:best", "name the point with the most throughput within an SLO", "run --json")
    best.add("--price")
    best.add("--where", "the SLO, such as 'ttft_p90_ms <= 2000'; for a search, by default its own")
    best.add(
        "--maximize",
        "the metric to rank by; by default total_tokens_per_s_per_gpu, or a search's own",
        metavar="METRIC",
    )

    report = _Command(commands, "analyse:report", "write a report that opens offline", "--json --columns")
    report.add("runs", "the runs to report on, as directories or names", nargs="+", metavar="RUN")
    report.add(
        "-o --out",
        "the file to write, by default report.html in the first run's directory; FILE.png gets only the "
        "chart, and - is stdout",
        metavar="FILE",
    )
    report.add(
        "--format",
        "the format, by default from FILE's extension; without FILE, md is also printed",
        choices=["html", "md"],
    )
    report.add("--where", "show only the points that meet this condition, and name the best of them")
    report.add("--at", "rank the series at an equal latency or interactivity, such as tpot_p90_ms=25")
    report.add("--price")
    report.flag("--history", "report on every run of the benchmark that RUN names, or in the folder that it names")

    summary = "compare two runs, or the variants of one"
    compare = _Command(commands, "analyse:compare", summary, "run --include-invalid --json")
    compare.add(
        "other",
        "a second run, to compare with the first; without it, the first run's series are compared",
        nargs="?",
        metavar="RUN",
    )
    compare.add(
        "--variants",
        "the two series to compare, each as a variant, a label or a glob",
        nargs=2,
        metavar=("A", "B"),
        default=(),
    )
    compare.add(
        "--metric",
        "the metric that decides the winner; by default total throughput per GPU, or p90 TTFT and TPOT "
        "for a load at a rate",
    )
    compare.add(
        "--by",
        "compare the values of this swept setting within each layout, such as deployment.engine.image",
        metavar="PATH",
    )
    compare.add("--at", "compare at an equal latency or interactivity, such as tpot_p90_ms=25, instead of load by load")
    compare.add(
        "--fail-on",
        "exit with 1 if the second side is worse by more than this percentage and the noise, or if a "
        "point cannot be judged",
        metavar="PERCENT",
    )

    history = _Command(commands, "analyse:history", "show a benchmark's runs over time, and what changed", "--json")
    history.add("name", "a benchmark's name, one of its runs, or a folder of its runs", metavar="NAME")
    history.add(
        "--metric",
        "the metric to follow; by default total throughput per GPU, or p90 TTFT and TPOT for a load at a rate",
    )

    diff = _Command(commands, "analyse:diff", "show how two recipes, runs or points differ", "--json")
    diff.add("a", "the first side: RECIPE, RECIPE:VARIANT, RUN or RUN:POINT", metavar="A")
    diff.add("b", "the second side, in any of the same forms", metavar="B")

    check = _Command(commands, "analyse:check", "test stated metrics against a run", "run --json")
    check.add("claims", "a YAML file that states the metrics which the run should reach", metavar="CLAIMS")


def _setup(commands: _Group) -> None:
    init = _Command(commands, "setup:init", "write a cluster file from what the login node shows", "--json")
    init.add("name", "the name to save the cluster under; by default from HOST", nargs="?", metavar="NAME")
    init.add("--ssh", "the login node, as ssh takes it; leave it out on the login node itself", metavar="HOST")
    init.add("--cluster", "an existing cluster file, whose missing settings are filled in")
    init.add("--partition", "the Slurm partition; by default the one that has GPUs")
    init.add("--workdir", "a folder that all nodes share, for runs and the cache; by default ~/slurm-bench")
    init.add("--out", "the file to write, by default in ~/.config/slurm-bench/clusters; - is stdout", metavar="FILE")
    init.flag("--force", "replace the file if it exists")

    doctor = _Command(commands, "setup:doctor", "check a cluster, and a recipe against it", "--only --set --json")
    doctor.add("recipe", "a recipe whose needs are also checked, as a file or a name", nargs="?")
    doctor.add("--cluster")
    doctor.flag("--deep", "also queue one short job, which checks the nodes, the images and the engine's flags")

    summary = "fetch a recipe's images, weights and tools, without a GPU"
    _Command(commands, "setup:prefetch", summary, "recipe --only --set --json --cluster")

    cache = _Command(
        commands, "cache:cache", "list the cluster's cached weights, images and kernels", "--cluster --json"
    )
    cache.add("--prune", "delete what has not been used for this long, such as 30d; 0 for everything", metavar="AGE")

    schema = _Command(commands, "setup:schema", "print the JSON Schema of recipes and cluster files", "--json")
    schema.add(
        "what", "the kind of file; by default a schema that accepts both", nargs="?", choices=["recipe", "cluster"]
    )

    completion = _Command(commands, "setup:completion", "print a shell's completion script", "")
    completion.add("shell", "the shell that will read the script", choices=["bash", "zsh", "tcsh"])


def _exchange(commands: _Group) -> None:
    summary = "turn a launch script, or another tool's files, into recipes"
    import_ = _Command(commands, "exchange:import_", summary, "--json")
    import_.add("file", "a script, an engine's --config file, or a file of InferenceX or srt-slurm", metavar="FILE")
    import_.add("--key", "import only the file's entries whose names match this pattern", metavar="GLOB")
    import_.add("--out", "the folder to write the recipes to; by default the current one", default=".")
    import_.add("--models", "InferenceX's file of engine flags for each model", metavar="FILE")
    import_.add(
        "--root",
        "a checkout in which to find the recipes or scripts that FILE refers to",
        metavar="DIR",
        action="append",
    )
    import_.flag("--replace-dynamo", "use the engine's own router in the place of Dynamo")

    export = _Command(commands, "exchange:export", "write a point's recipe, or results for InferenceX", "run --json")
    export.add("point", "for --recipe: the point's id, or a unique prefix of it", nargs="?", metavar="POINT")
    export.flag("--recipe", "write the one-point recipe that reproduces POINT")
    export.add("--format", "write the run's results in this tool's format", choices=["inferencex"])
    export.add("-o --out", "the file to write; by default stdout", metavar="FILE")


_GROUPS = {
    "launch": _launch,
    "follow and tidy up": _follow,
    "analyse": _analyse,
    "set up": _setup,
    "exchange with other tools": _exchange,
}
_EXIT_CODES = "\n".join(["exit codes:", *(f"  {code:<5}{meaning}" for code, meaning in EXIT_CODES.items())])


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="slurm-bench",
        usage="%(prog)s [--version] COMMAND [--help] ...",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"slurm-bench {VERSION}")
    commands = parser.add_subparsers(
        dest="command", metavar="COMMAND", prog=parser.prog, help="one of the commands above; each has its own --help"
    )
    parts = ["Benchmark LLM serving on Slurm."]
    for title, add_commands in _GROUPS.items():
        add_commands(group := _Group(title, commands))
        parts.append(str(group))
    parser.description = "\n\n".join(parts)
    return parser
