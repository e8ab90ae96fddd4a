"""Handle the commands that set things up: `init`, `doctor`, `prefetch`, `schema` and `completion`."""

import json
import shlex
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

import slurm_bench as sb
from slurm_bench import shipped
from slurm_bench.cli import clusters, output
from slurm_bench.cli.completion import bash_functions
from slurm_bench.cli.parser import build_parser
from slurm_bench.spec.cluster import clusters_folder
from slurm_bench.spec.parsing.merge import parse_settings
from slurm_bench.spec.schema import json_schema
from slurm_bench.spec.secrets import redact_secrets


def init(options: Namespace) -> None:
    base = sb.Cluster.load(options.cluster) if options.cluster else sb.Cluster()
    default_name = options.ssh.rpartition("@")[2].partition(".")[0].partition(":")[0] if options.ssh else base.name
    name = options.name or default_name
    given = {"name": name, "ssh.host": options.ssh, "partition": options.partition, "workdir": options.workdir}
    path = Path(options.out or clusters_folder() / f"{name}.yaml").expanduser()
    if options.out != "-" and path.exists() and not options.force:
        raise sb.InputError(f"{path} exists. Give another name, or --force to replace it.")
    text = base.with_({key: value for key, value in given.items() if value}).describe()
    if options.out == "-":
        return output.verbatim(text)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    if options.json:
        output.as_json({"path": str(path), "cluster": redact_secrets(sb.Cluster.load(path).to_dict())})
    next_step = f"slurm-bench doctor --cluster {shlex.quote(options.out or name)}"
    output.say(f"{text}\nWrote {path}\nNext: {next_step}", stderr=options.json)


def doctor(options: Namespace) -> int:
    cluster = clusters.chosen(options)
    checks = cluster.doctor(options.recipe, only=options.only, set=parse_settings(options.set), deep=options.deep)
    return _report(checks, all(check.ok is not False for check in checks), "not checked", options.json)


def prefetch(options: Namespace) -> int:
    cluster = clusters.chosen(options)
    checks = cluster.prefetch(options.recipe, only=options.only, set=parse_settings(options.set))
    if not checks:
        output.say("The recipe needs nothing that could be fetched.", stderr=options.json)
    return _report(checks, all(check.ok for check in checks), "left", options.json)


def _report(checks: list[sb.Check], passed: bool, undecided: str, as_json: bool) -> int:
    """Print the checks, and return the exit code. `undecided` is the word for a check whose `ok` is None."""
    if as_json:
        output.as_json({"ok": passed, "checks": [asdict(check) for check in checks]})
    else:
        for check in checks:
            word, style = {True: ("ok", None), False: ("FAIL", "red"), None: (undecided, "yellow")}[check.ok]
            output.say(f"{word:4} {check.name}: {check.detail}" + (f"\n     {check.fix}" if check.fix else ""), style)
    return 0 if passed else 1


def schema(options: Namespace) -> None:
    print(json.dumps(json_schema(options.what), indent=2))


def completion(options: Namespace) -> None:
    import shtab

    preamble = bash_functions(shipped.recipes()) if options.shell == "bash" else ""
    print(shtab.complete(build_parser(), options.shell, preamble=preamble))
