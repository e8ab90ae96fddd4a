"""The commands and their arguments."""

from __future__ import annotations

import argparse
from typing import Any

from slurm_bench.version import VERSION

_SHARED: dict[str, dict[str, Any]] = {
    "recipe": {"metavar": "RECIPE", "help": "a recipe file, or the name of a shipped recipe"},
    "run": {"metavar": "RUN", "help": "a run directory, or a run's name"},
    "--cluster": {"metavar": "C", "help": "a cluster file, the name of one, or local"},
    "--only": {"metavar": "GLOB", "action": "append", "default": [], "help": "only these variants or point ids"},
    "--set": {
        "metavar": "PATH=VALUE",
        "action": "append",
        "default": [],
        "help": "change a setting; the value is YAML",
    },
    "--out": {"metavar": "DIR", "help": "the run directory"},
    "--wait": {"action": "store_true", "help": "follow the run to its end"},
    "--rehearse": {"action": "store_true", "help": "simulate the engines: no GPUs, no images"},
    "--include-invalid": {"action": "store_true", "help": "also use invalid points"},
    "--json": {"action": "store_true", "help": "print one JSON document"},
}
_PATHS = (
    "recipe",
    "run",
    "--cluster",
    "--out",
    "claims",
    "file",
    "--models",
    "--root",
    "runs",
    "other",
    "a",
    "b",
    "--reuse",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="slurm-bench",
        description="Benchmark LLM serving on Slurm.",
        epilog="Exit codes: 0 fine; 1 a point or a check did not succeed; 2 bad input; 3 the cluster could not be reached or refused.",
    )
    parser.add_argument("--version", action="version", version=f"slurm-bench {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(handler: str, summary: str, shared: str, *own: tuple[str, dict[str, Any]]) -> None:
        sub = commands.add_parser(
            handler.partition(":")[2].rstrip("_"), help=summary, description=summary[0].upper() + summary[1:] + "."
        )
        sub.set_defaults(handler=handler)
        arguments: dict[str, dict[str, Any]] = {name: {} for name in shared.split()} | dict(own)
        for names, settings in arguments.items():
            action = sub.add_argument(*names.split(), **{**_SHARED.get(names, {}), **settings})
            if names.split()[-1] in _PATHS:
                action.complete = {"bash": "_shtab_compgen_files", "zsh": "_files", "tcsh": "f"}  # type: ignore[attr-defined]

    def option(names: str, text: str, **settings: Any) -> tuple[str, dict[str, Any]]:
        return names, {"help": text, **settings}

    def flag(names: str, text: str) -> tuple[str, dict[str, Any]]:
        return option(names, text, action="store_true")

    needs_cluster = ("--cluster", {"required": True})
    command("launch:plan", "show the points, nodes and exact commands", "recipe --cluster --only --set --rehearse --json",
            flag("--brief", "leave out the commands and the sbatch text"))  # fmt: skip
    command("launch:submit", "queue a recipe's jobs", "recipe --cluster --only --set --out --wait --rehearse --json", needs_cluster,
            option("--reuse", "take over the points that this run has measured", metavar="RUN"),
            flag("--fail-fast", "cancel the rest at the first point that does not succeed"))  # fmt: skip
    command("follow:status", "show each job and point, and why any failed", "run --json")
    command("follow:wait", "follow a run to its end, fetching as it goes", "run --json",
            option("--timeout", "give up after this long; the jobs go on", type=float, metavar="SECONDS"))  # fmt: skip
    command("follow:logs", "print a run's logs", "run --json",
            option("pattern", "a job, point, role or process, such as decode-1", nargs="?", metavar="NAME"),
            flag("-f --follow", "keep printing until the run ends"),
            option("-n --lines", "the last N lines of each log; 0 for all", type=int, default=100, metavar="N"))  # fmt: skip
    command(
        "follow:fetch",
        "bring a run's files here",
        "run --json",
        flag("--large", "also traces, profiles and files over 64 MiB"),
    )
    command("follow:cancel", "cancel a run's jobs; finished points are kept", "run --json")
    command("launch:rerun", "run points again; by default all that did not succeed", "run --set --cluster --wait --json",
            option("points", "an id, a unique prefix or a glob", nargs="*", metavar="POINT"))  # fmt: skip
    command("analyse:results", "print the figures", "run --json", flag("--csv", "print CSV"), flag("--attempts", "every attempt"),
            flag("--frontier", "only the Pareto frontier"), ("--include-invalid", {}))  # fmt: skip
    command("analyse:report", "write a report that opens offline", "--json", option("runs", "run directories or names", nargs="+", metavar="RUN"),
            option("-o --out", "by default report.html in the first run; - for stdout", metavar="FILE"),
            option("--format", "md is a summary for a pull request, printed unless --out is given", choices=["html", "md"], default="html"))  # fmt: skip
    command("analyse:compare", "compare two runs, or the variants of one", "run --include-invalid --json",
            option("other", "the second run", nargs="?", metavar="RUN"), option("--variants", "the two to compare", nargs=2, metavar=("A", "B"), default=()),
            option("--metric", "what decides the winner; by default output throughput per GPU"))  # fmt: skip
    command("analyse:diff", "show how two recipes, runs or points differ", "--json",
            option("a", "RECIPE, RECIPE:VARIANT, RUN or RUN:POINT", metavar="A"), option("b", "the same", metavar="B"))  # fmt: skip
    command(
        "analyse:check",
        "test stated figures against a run",
        "run --json",
        option("claims", "a claims file", metavar="CLAIMS"),
    )
    command("follow:list_", "list your runs, the shipped recipes or your clusters", "--json",
            option("what", "by default runs", nargs="?", choices=["runs", "recipes", "clusters"], default="runs"))  # fmt: skip
    command("setup:init", "write a cluster file from what the login node shows", "--json", option("name", "the cluster's name", nargs="?", metavar="NAME"),
            option("--ssh", "the login node, as ssh takes it", metavar="HOST"), option("--cluster", "a cluster file to complete"),
            option("--partition", "by default the one with GPUs"), option("--workdir", "by default ~/slurm-bench"),
            option("--out", "by default in ~/.config/slurm-bench/clusters; - for stdout", metavar="FILE"), flag("--force", "replace the file"))  # fmt: skip
    command("setup:doctor", "check a cluster, and a recipe against it", "recipe --cluster --only --set --json", needs_cluster, ("recipe", {"nargs": "?"}),
            flag("--deep", "also run one short job"))  # fmt: skip
    command("launch:serve", "bring a deployment up behind a local URL", "recipe --cluster --only --set --out --rehearse --json", needs_cluster,
            option("--port", "the local port; by default a free one", type=int, default=0),
            option("--idle", "free the GPUs after this long without a request (15m)", default="15m", metavar="TIME"))  # fmt: skip
    command(
        "setup:schema",
        "print the JSON Schema of recipes and cluster files",
        "--json",
        option("what", "by default either", nargs="?", choices=["recipe", "cluster"]),
    )
    command(
        "setup:completion",
        "print a shell's completion script",
        "",
        option("shell", "which shell", choices=["bash", "zsh", "tcsh"]),
    )
    command("exchange:import_", "turn InferenceX or srt-slurm files into recipes", "--json", option("file", "a master file, a recipe or srtslurm.yaml", metavar="FILE"),
            option("--key", "only the entries that match", metavar="GLOB"), option("--out", "where to write; by default here", default="."),
            option("--models", "InferenceX's per-model flags", metavar="FILE"), option("--root", "the checkout that holds the recipes it names", metavar="DIR"))  # fmt: skip
    command("exchange:export", "write a point's recipe, or results for InferenceX", "run --json", option("point", "with --recipe", nargs="?", metavar="POINT"),
            flag("--recipe", "the one-point recipe that reproduces POINT"), option("--format", "results in another tool's form", choices=["inferencex"]),
            option("-o --out", "by default stdout", metavar="FILE"))  # fmt: skip
    return parser
