"""Implement `sb.import_file`: detect which tool a file is from, and write recipes for it. Nothing is ever executed."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from slurm_bench import markup
from slurm_bench.contract.ids import slug
from slurm_bench.errors import FieldError, InputError, suggest
from slurm_bench.interop import inferencex, launch_command, srt, translate
from slurm_bench.interop.draft import Draft, Skipped, Unsupported, without_empty_fields
from slurm_bench.interop.inferencex import master
from slurm_bench.interop.srt import cluster as srt_cluster, document as srt_document
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing import yamlio
from slurm_bench.spec.values import wrap_in_list


@dataclass
class Imported:
    """The outcome of an import: the files written, the entries skipped, and notes on what was dropped or changed."""

    recipes: list[Path] = field(default_factory=list)
    clusters: list[Path] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "recipes": list(map(str, self.recipes)), "clusters": list(map(str, self.clusters))}


def _from_master(name: str, entry: Any, sources: master.Sources, replace_dynamo: bool) -> Draft:
    """Return the draft of one entry of an InferenceX master file."""
    draft = Draft(name, replace_dynamo)
    with draft.skip_on_error(name):
        translate.engine_kind(entry["framework"])  # An unsupported engine skips the entry once, not once a row.
        for number, (kind, scenario, row) in enumerate(master.rows(entry), 1):
            with draft.skip_on_error(f"{name}, row {number}"):
                for label, variant in inferencex.variants(entry, kind, scenario, row, sources, draft):
                    draft.add(label, variant)
        if not draft.variants and not draft.skipped:
            raise Unsupported("its search space is empty")
    return draft


def _from_srt(document: dict[str, Any], checkouts: list[Path], key: str | None, draft: Draft) -> Draft:
    """Add the recipes of an srt-slurm file to the draft. With `key`, add only those with a matching name."""
    draft.name = str(document.get("base", document).get("name") or draft.name)
    if "base" in document:
        draft.note_unread("", document, [name for name in document if name == "base" or "override_" in name])
    with draft.skip_on_error(draft.name):
        for selector, label, config in srt_document.expand(document):
            names = (selector, selector.partition("[")[0], label, str(config.get("name")))
            if not key or any(name == key or fnmatchcase(name, key) for name in names):
                with draft.skip_on_error(draft.name if label == "base" else f"{draft.name}, {label}"):
                    draft.add(label, srt.variant(config, checkouts, draft))
    return draft


def _from_servers(draft: Draft, read_servers: Callable[[], list[launch_command.Server]]) -> Draft:
    with draft.skip_on_error(draft.name):
        for label, variant in launch_command.variants(read_servers(), draft).items():
            draft.add(label, variant)
    return draft


def _is_script(path: Path, text: str) -> bool:
    """Return whether a file is a launch script. A YAML file never is, even if it quotes an engine's command."""
    return path.suffix.lower() not in (".yaml", ".yml") and bool(launch_command.ENGINE_COMMAND.search(text))


def _write(folder: Path, name: str, data: dict[str, Any], origin: str, notes: Sequence[str]) -> Path:
    """Write a YAML file with the notes as a comment at the top, and return its path.

    If a file of that name has other content, such as an earlier import that was edited, a numbered name is used.
    """
    lines = [f"Imported from {' '.join(origin.split())}."]
    for note in notes:
        lines += textwrap.wrap(
            note, 116, initial_indent="- ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    text = "".join(f"# {markup.printable(line)}\n" for line in lines) + yamlio.dump(data)
    folder.mkdir(parents=True, exist_ok=True)
    stem, number = slug(name, 150), 1
    path = folder / f"{stem}.yaml"
    while path.exists() and path.read_bytes() != text.encode():
        number += 1
        path = folder / f"{stem}-{number}.yaml"
    path.write_bytes(text.encode())
    return path


def _root_folders(root: str | Path | Sequence[str | Path] | None) -> list[Path]:
    folders = [Path(name).expanduser() for name in wrap_in_list(root or [])]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise InputError(f"--root {missing[0]} is not a folder.")
    return folders


def import_file(
    file: str | Path,
    *,
    key: str | None = None,
    out: str | Path = ".",
    models: str | Path | None = None,
    root: str | Path | Sequence[str | Path] | None = None,
    replace_dynamo: bool = False,
) -> Imported:
    """Write recipes from a launch script, an engine's `--config` file, or InferenceX's or srt-slurm's files.

    An srtslurm.yaml gives a cluster file instead.

    Args:
        file: The file to import.
        key: A glob that selects entries of an InferenceX master file, or recipes of an srt-slurm file.
        out: The folder to write the recipes into.
        models: InferenceX's file of per-model flags.
        root: One or more checkouts in which to look for the srt-slurm recipes and set-up scripts that the file names.
        replace_dynamo: Whether to use the engine's own router in the place of Dynamo.

    Returns:
        The files that were written, the entries that were skipped, and notes on everything that was dropped or changed.

    Raises:
        InputError: The file cannot be read, has none of these formats, or has nothing that matches `key`.

    Example:
        done = sb.import_file("configs/amd-master.yaml", key="dsr1-*", models="models.yaml", out="recipes")
        bench = sb.Benchmark.from_yaml(done.recipes[0])
    """
    result, folder, origin = Imported(), Path(out).expanduser(), Path(file).name
    path, text, draft = Path(file).expanduser(), yamlio.read_text(file), Draft(Path(file).stem, replace_dynamo)
    if _is_script(path, text):
        _from_servers(draft, lambda: launch_command.from_script(text, path, draft))
        return _write_recipes([draft], folder, origin, result)
    if path.suffix.lower() in (".sh", ".bash", ".sbatch", ".slurm"):
        raise InputError(f"{file}: the script has no command that starts vLLM, SGLang, TensorRT-LLM or ATOM.")
    data, roots = srt_document.read(path, result.notes), _root_folders(root)
    if master.is_master(data):
        sources = master.Sources.read(path, Path(models).expanduser() if models else None, roots, result.notes)
        wanted = (name for name in data if fnmatchcase(name, key or "*"))
        drafts = [_from_master(name, data[name], sources, replace_dynamo) for name in wanted]
    elif srt.is_recipe(data):
        drafts = [_from_srt(data, srt.candidate_checkouts(path, roots), key, draft)]
        draft.notes |= dict.fromkeys(result.notes)
    elif srt_cluster.is_cluster(data):
        return _import_cluster(data, folder, origin, result)
    elif launch_command.is_config(data):
        drafts = [_from_servers(draft, lambda: launch_command.from_config(data))]
    else:
        raise InputError(
            f"{file}: not an InferenceX master file, an srt-slurm recipe, an srtslurm.yaml, "
            "a launch script or an engine's --config file."
        )
    if not any(each.variants or each.skipped for each in drafts):
        raise InputError(f'--key "{key}" matches nothing in {file}. {suggest(key, data)}')
    return _write_recipes(drafts, folder, origin, result)


def _write_recipes(drafts: list[Draft], folder: Path, origin: str, result: Imported) -> Imported:
    for draft in drafts:
        result.skipped += draft.skipped
        if draft.variants:
            skips = [f"Skipped {entry.name}: {' '.join(entry.reason.split())}" for entry in draft.skipped]
            result.recipes.append(_write(folder, draft.name, draft.to_recipe(), origin, [*draft.notes, *skips]))
            result.notes += [f"{draft.name}: {note}" for note in draft.notes if note not in result.notes]
    return result


def _import_cluster(data: dict[str, Any], folder: Path, origin: str, result: Imported) -> Imported:
    draft = Draft("cluster")
    try:
        cluster = without_empty_fields(draft.without_secrets(srt_cluster.cluster(data, draft)))
        ClusterSpec.parse(cluster)
    except (FieldError, AttributeError, TypeError) as error:
        raise InputError(f"{origin} cannot be imported: {error}") from None
    result.clusters.append(_write(folder, cluster["name"], cluster, origin, list(draft.notes)))
    result.notes += draft.notes
    return result
