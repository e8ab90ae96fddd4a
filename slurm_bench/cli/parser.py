"""Define the commands and their arguments."""

from __future__ import annotations

import argparse
from typing import Any

from slurm_bench.version import VERSION

_SHARED: dict[str, dict[str, Any]] = {
    "recipe": {"metavar": "RECIPE", "help": "a recipe file, or the name of a shipped recipe"},
    "run": {"metavar": "RUN", "help": "a run directory, or a run's name"},
    "--cluster": {
        "metavar": "C",
        "help": "a cluster file, the name of one, or local; by default $SLURM_BENCH_CLUSTER, or your only cluster file",
    },
    "--only": {
        "metavar": "GLOB",
        "action": "append",
        "default": [],
        "help": "only these variants, labels or point ids",
    },
    "--set": {"metavar": "PATH=VALUE", "action": "append", "default": [], "help": "change a setting; VALUE is YAML"},
    "--out": {"metavar": "DIR", "help": "the run directory"},
    "--wait": {"action": "store_true", "help": "follow the run to its end"},
    "--rehearse": {"action": "store_true", "help": "simulate the engines: no GPUs, no images"},
    "--here": {"action": "store_true", "help": "run in the allocation that this shell is in, without the queue"},
    "--hold-on-failure": {"metavar": "TIME", "help": "keep a job's nodes this long after its first fault, for `shell`"},
    "--no-fit-check": {"action": "store_true", "help": "queue the jobs even if the model seems not to fit its GPUs"},
    "--include-invalid": {"action": "store_true", "help": "also use invalid points"},
    "points": {"metavar": "POINT", "nargs": "*", "help": "an id, a unique prefix, a label or a glob"},
    "--where": {"metavar": "CONDITION"},
    "--at": {"metavar": "METRIC=VALUE", "action": "append", "default": []},
    "--columns": {"metavar": "A,B", "help": "metrics, settings by their paths, or keys such as label"},
    "--json": {"action": "store_true", "help": "print one JSON document"},
}
"""The settings of the arguments that several commands take."""
_JOB_OPTIONS = "--here --hold-on-failure --no-fit-check"
_PATHS = ("recipe", "run", "runs", "other", "a", "b", "claims", "file", "cluster", "out", "models", "root", "reuse")
"""The arguments for which a shell completes file names."""
_COMPLETE_FILES = {"bash": "_shtab_compgen_files", "zsh": "_files", "tcsh": "f"}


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
    lists the arguments of `_SHARED` that the command takes, separated by spaces.
    """

    def __init__(self, group: _Group, handler: str, summary: str, shared: str) -> None:
        name, description = handler.partition(":")[2].rstrip("_"), f"{summary[0].upper()}{summary[1:]}."
        group.summaries[name] = summary
        self._parser = group.commands.add_parser(name, description=description, allow_abbrev=False)
        self._parser.set_defaults(handler=handler)
        for argument in shared.split():
            self.add(argument)

    def add(self, names: str, text: str | None = None, **settings: Any) -> None:
        """Add an argument. `names` are separated by spaces, `text` is its help, and `settings` go to argparse."""
        settings = {**_SHARED.get(names, {}), **settings}
        if text:
            settings["help"] = text
        action = self._parser.add_argument(*names.split(), **settings)
        if action.dest in _PATHS:
            action.complete = _COMPLETE_FILES

    def flag(self, names: str, text: str) -> None:
        self.add(names, text, action="store_true")


def _launch(commands: _Group) -> None:
    choice = "recipe --only --set --rehearse --json"
    plan = _Command(commands, "launch:plan", "show a recipe's points, nodes, cost and warnings", f"{choice} --cluster")
    plan.flag("--commands", "also print every point, each process's command and each batch script")
    plan.add("--brief", "print only the summary, which is the default", dest="commands", action="store_false")

    summary = "show whether the model fits, and how many requests its KV cache holds"
    _Command(commands, "fit:fit", summary, "recipe --only --set --json --cluster")

    submit = _Command(commands, "launch:submit", "queue a recipe's jobs", f"{choice} --out --wait {_JOB_OPTIONS}")
    submit.add("--cluster")
    submit.add("--reuse", "take over the points that this run has measured", metavar="RUN")
    submit.flag("--fail-fast", "cancel the rest at the first point that does not succeed")

    summary = "run points again; by default all that did not succeed"
    rerun = _Command(commands, "launch:rerun", summary, f"run --set --wait --json {_JOB_OPTIONS} points")
    rerun.add("--cluster", "a cluster file, the name of one, or local; by default the run's own cluster")

    profile = _Command(commands, "launch:profile", "run a point again under a profiler", "run --wait --json --here")
    profile.add("point", "an id, or a unique prefix", metavar="POINT")
    profile.add("--kind", "torch, nsys or rocprof; by default torch")
    profile.add("--roles", "such as decode, or prefill,decode; by default all")
    profile.add("--steps", "how many of the engine's steps to record (20)", type=int, metavar="N")

    serve = _Command(commands, "launch:serve", "bring a deployment up behind a local URL", f"{choice} --out")
    serve.add("--cluster")
    serve.add("--port", "the local port; by default a free one", type=int, default=0)
    serve.add("--idle", "free the GPUs after this long without a request (15m)", default="15m", metavar="TIME")


def _follow(commands: _Group) -> None:
    _Command(commands, "follow:status", "show each job and point, and why any failed", "run --json")

    wait = _Command(commands, "follow:wait", "follow a run to its end, fetching as it goes", "run --json")
    wait.add("--timeout", "give up after this long; the jobs go on", type=float, metavar="SECONDS")

    logs = _Command(commands, "follow:logs", "print a run's logs", "run --json")
    logs.add("pattern", "a job, point, role or process, such as decode-1", nargs="?", metavar="NAME")
    logs.flag("-f --follow", "keep printing until the run ends")
    logs.add("-n --lines", "the last N lines of each log; 0 for all", type=int, default=100, metavar="N")

    fetch = _Command(commands, "follow:fetch", "bring a run's files here", "run --json")
    fetch.flag("--large", "also traces, profiles and files over 64 MiB")

    shell = _Command(commands, "follow:shell", "open a shell beside a running worker", "run")
    shell.add("process", "such as decode-0, or JOB/decode-0", metavar="PROCESS")
    shell.add("words", "after --, what to run in place of a shell", nargs=argparse.REMAINDER, metavar="COMMAND")

    _Command(commands, "follow:cancel", "cancel a run, or some points; finished ones are kept", "run --json points")

    remove = _Command(commands, "housekeeping:rm", "delete a run that has ended", "run --json")
    remove.flag("--on-cluster", "also its copy on the cluster")
    remove.flag("-y --yes", "without asking")

    listing = _Command(commands, "housekeeping:list_", "list your runs, the shipped recipes or your clusters", "--json")
    listing.add("what", "by default runs", nargs="?", choices=["runs", "recipes", "clusters"], default="runs")


def _analyse(commands: _Group) -> None:
    results = _Command(commands, "analyse:results", "print the metrics", "run --json --include-invalid --columns")
    results.flag("--csv", "print CSV")
    results.flag("--attempts", "every attempt")
    results.flag("--frontier", "only the Pareto frontier")
    results.add("--where", "only the points that meet it")
    results.flag("--probes", "also a search's probes")

    best = _Command(commands, "analyse:best", "name the point that serves the most within a limit", "run --json")
    best.add("--where", "the limit, such as 'ttft_p90_ms <= 2000'; by default the search's")
    best.add("--maximize", "by default total throughput per GPU", metavar="METRIC")

    report = _Command(commands, "analyse:report", "write a report that opens offline", "--json --columns")
    report.add("runs", "run directories or names", nargs="+", metavar="RUN")
    report.add(
        "-o --out",
        "by default report.html in the first run; FILE.png for the chart alone; - for stdout",
        metavar="FILE",
    )
    report.add("--format", "md is for a pull request, and is printed; by default as FILE ends", choices=["html", "md"])
    report.add("--where", "only the points that meet it, and the best of them")
    report.add("--at", "rank the series at a level, such as tpot_p90_ms=25")
    report.add("--price", "give the costs at this price per GPU-hour", metavar="DOLLARS", type=float)
    report.flag("--history", "of all the runs of this benchmark, or in this folder")

    summary = "compare two runs, or the variants of one"
    compare = _Command(commands, "analyse:compare", summary, "run --include-invalid --json")
    compare.add("other", "the second run", nargs="?", metavar="RUN")
    compare.add("--variants", "the two to compare: variants, labels or globs", nargs=2, metavar=("A", "B"), default=())
    compare.add(
        "--metric", "what decides the winner; by default total throughput per GPU, or at a rate p90 TTFT and TPOT"
    )
    compare.add("--by", "old against new for each layout, such as deployment.engine.image", metavar="PATH")
    compare.add("--at", "at an equal interactivity or latency, such as tpot_p90_ms=25")
    compare.add(
        "--fail-on", "exit 1 on a loss beyond this and the noise, or a point that cannot be judged", metavar="PERCENT"
    )

    history = _Command(commands, "analyse:history", "show a benchmark's runs over time, and what changed", "--json")
    history.add("name", "a benchmark's name, one of its runs, or a folder of its runs", metavar="NAME")
    history.add("--metric", "by default total throughput per GPU, or at a rate p90 TTFT and TPOT")

    diff = _Command(commands, "analyse:diff", "show how two recipes, runs or points differ", "--json")
    diff.add("a", "RECIPE, RECIPE:VARIANT, RUN or RUN:POINT", metavar="A")
    diff.add("b", "the same", metavar="B")

    check = _Command(commands, "analyse:check", "test stated metrics against a run", "run --json")
    check.add("claims", "a claims file", metavar="CLAIMS")


def _setup(commands: _Group) -> None:
    init = _Command(commands, "setup:init", "write a cluster file from what the login node shows", "--json")
    init.add("name", "the cluster's name", nargs="?", metavar="NAME")
    init.add("--ssh", "the login node, as ssh takes it", metavar="HOST")
    init.add("--cluster", "a cluster file to complete")
    init.add("--partition", "by default the one with GPUs")
    init.add("--workdir", "by default ~/slurm-bench")
    init.add("--out", "by default in ~/.config/slurm-bench/clusters; - for stdout", metavar="FILE")
    init.flag("--force", "replace the file")

    doctor = _Command(commands, "setup:doctor", "check a cluster, and a recipe against it", "--only --set --json")
    doctor.add("recipe", nargs="?")
    doctor.add("--cluster")
    doctor.flag("--deep", "also run one short job")

    summary = "fetch a recipe's images, weights and tools, without a GPU"
    _Command(commands, "setup:prefetch", summary, "recipe --only --set --json --cluster")

    cache = _Command(
        commands, "cache:cache", "list the cluster's cached weights, images and kernels", "--cluster --json"
    )
    cache.add("--prune", "delete what has not been used for this long, such as 30d; 0 for everything", metavar="AGE")

    schema = _Command(commands, "setup:schema", "print the JSON Schema of recipes and cluster files", "--json")
    schema.add("what", "by default either", nargs="?", choices=["recipe", "cluster"])

    completion = _Command(commands, "setup:completion", "print a shell's completion script", "")
    completion.add("shell", "which shell", choices=["bash", "zsh", "tcsh"])


def _exchange(commands: _Group) -> None:
    summary = "turn a launch script, or another tool's files, into recipes"
    import_ = _Command(commands, "exchange:import_", summary, "--json")
    import_.add("file", "a script, an engine's --config file, or a file of InferenceX or srt-slurm", metavar="FILE")
    import_.add("--key", "only the entries that match", metavar="GLOB")
    import_.add("--out", "where to write; by default here", default=".")
    import_.add("--models", "InferenceX's per-model flags", metavar="FILE")
    import_.add("--root", "a checkout that holds the recipes or scripts that it names", metavar="DIR", action="append")
    import_.flag("--replace-dynamo", "use the engine's own router in the place of Dynamo")

    export = _Command(commands, "exchange:export", "write a point's recipe, or results for InferenceX", "run --json")
    export.add("point", "with --recipe", nargs="?", metavar="POINT")
    export.flag("--recipe", "the one-point recipe that reproduces POINT")
    export.add("--format", "results in another tool's form", choices=["inferencex"])
    export.add("-o --out", "by default stdout", metavar="FILE")


_GROUPS = {
    "launch": _launch,
    "follow and tidy up": _follow,
    "analyse": _analyse,
    "set up": _setup,
    "exchange with other tools": _exchange,
}
_EXIT_CODES = """exit codes:
  0 fine; 1 a point or a check did not succeed; 2 bad input;
  3 the cluster could not be reached or refused"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="slurm-bench",
        usage="%(prog)s [--version] COMMAND [--help] ...",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"slurm-bench {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", prog=parser.prog, help="one of those above")
    parts = ["Benchmark LLM serving on Slurm."]
    for title, add_commands in _GROUPS.items():
        add_commands(group := _Group(title, commands))
        parts.append(str(group))
    parser.description = "\n\n".join(parts)
    return parser
