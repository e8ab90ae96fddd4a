"""Handle `import` and `export`, which exchange recipes and results with other tools."""

import json
from argparse import Namespace
from pathlib import Path

import slurm_bench as sb
from slurm_bench.cli import output
from slurm_bench.common import files
from slurm_bench.run.store import outputs


def import_(options: Namespace) -> int:
    imported = sb.import_file(
        options.file,
        key=options.key,
        out=options.out,
        models=options.models,
        root=options.root,
        replace_dynamo=options.replace_dynamo,
    )
    if options.json:
        output.as_json(imported.to_dict())
    else:
        lines = [f"Note: {note}" for note in imported.notes]
        lines += [f"Skipped {entry.name}: {entry.reason}" for entry in imported.skipped]
        lines += [f"Wrote {path}" for path in (*imported.recipes, *imported.clusters)]
        output.say("\n".join(lines))
    if not imported.recipes and not imported.clusters:
        output.error(f"{options.file}: nothing could be imported.")
        return 1
    return 0


def export(options: Namespace) -> None:
    is_recipe = options.recipe and options.point and not options.format
    is_results = options.format and not options.recipe and not options.point
    if not (is_recipe or is_results):
        raise sb.InputError("Write `export --recipe RUN POINT`, or `export --format inferencex RUN`.")
    run = sb.Run.open(options.run)
    if options.recipe:
        bench = run.recipe(options.point)
        text = json.dumps(bench.to_dict()) + "\n" if options.json else bench.to_yaml()
    else:
        records = run.to_inferencex()
        text = files.valid_json(records, indent=2) + "\n"
        if not all(record["infmax_model_prefix"] for record in records):
            output.say("infmax_model_prefix is null where the recipe has no deployment.model_prefix.", stderr=True)
        output.banner(run.status(refresh=False).simulated, stderr=True)
    if options.out in (None, "-"):
        return output.verbatim(text)
    outputs.refuse_to_overwrite_record(Path(options.out))
    Path(options.out).write_text(text, encoding="utf-8")
    output.say(f"Wrote {options.out}", stderr=True)
