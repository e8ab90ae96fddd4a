"""`sb.import_file`: tell which tool a file is from, and write its recipes. Nothing in it is ever executed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from slurm_bench.contract.ids import slug
from slurm_bench.errors import FieldError, InputError, suggest
from slurm_bench.interop import inferencex, launch_command, srt, writer
from slurm_bench.interop.draft import Draft, Unsupported, engine_of
from slurm_bench.interop.inferencex import master
from slurm_bench.interop.srt import cluster as srt_cluster, expand as srt_expand
from slurm_bench.spec.cluster import ClusterSpec
from slurm_bench.spec.parsing import yamlio
from slurm_bench.spec.secrets import hidden
from slurm_bench.spec.values import listed


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


@dataclass
class Imported:
    """What an import wrote, skipped and noted."""

    recipes: list[Path] = field(default_factory=list)
    clusters: list[Path] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "recipes": list(map(str, self.recipes)), "clusters": list(map(str, self.clusters))}


@contextlib.contextmanager
def _or_skip(draft: Draft, name: str) -> Iterator[None]:
    """One entry that cannot be read does not stop the rest."""
    try:
        yield
    except (Unsupported, InputError) as reason:
        draft.skipped.append((name, hidden(str(reason))))
    except KeyError as missing:
        draft.skipped.append((name, f"it has no {missing}"))
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        draft.skipped.append((name, f"a value is not of the expected type: {error}"))


def _add(draft: Draft, name: str, variant: dict[str, Any], seen: dict[str, str]) -> None:
    variant, digests = writer.checked(variant, draft)
    if twin := next((seen[digest] for digest in digests if digest in seen), None):
        draft.note(
            f"{name} repeats points of {twin}, as what sets them apart is not carried over. They are measured once."
        )
    seen |= dict.fromkeys(digests - seen.keys(), name)
    draft.add(name, variant)


def _from_master(name: str, entry: Any, sources: master.Sources, replace_dynamo: bool) -> Draft:
    draft, seen = Draft(name, replace_dynamo), dict[str, str]()
    with _or_skip(draft, name):
        engine_of(entry["framework"])
        for number, (kind, scenario, row) in enumerate(master.rows(entry), 1):
            with _or_skip(draft, f"{name}, row {number}"):
                for label, variant in inferencex.variants(entry, kind, scenario, row, sources, draft):
                    _add(draft, label, variant, seen)
        if not draft.variants and not draft.skipped:
            raise Unsupported("its search space is empty")
    return draft


def _from_srt(document: dict[str, Any], checkouts: list[Path], key: str | None, draft: Draft) -> Draft:
    draft.name = str(document.get("base", document).get("name") or draft.name)
    seen: dict[str, str] = {}
    if "base" in document:
        draft.leftovers("", document, [name for name in document if name == "base" or "override_" in name])
    with _or_skip(draft, draft.name):
        for selector, label, config in srt_expand.expand(document):
            if not key or any(
                name == key or fnmatchcase(name, key)
                for name in (selector, selector.partition("[")[0], label, str(config.get("name")))
            ):
                with _or_skip(draft, draft.name if label == "base" else f"{draft.name}, {label}"):
                    _add(draft, label, srt.variant(config, checkouts, draft), seen)
    return draft


def _from_servers(draft: Draft, servers: Callable[[], list[launch_command.Server]]) -> Draft:
    seen: dict[str, str] = {}
    with _or_skip(draft, draft.name):
        for label, variant in launch_command.variants(servers(), draft).items():
            _add(draft, label, variant, seen)
    return draft


def _is_script(path: Path, text: str) -> bool:
    """Other tools' YAML may quote an engine's command."""
    return path.suffix.lower() not in (".yaml", ".yml") and bool(launch_command.MENTIONED.search(text))


def _write(folder: Path, name: str, text: str) -> Path:
    """An earlier import that was edited since is never replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    stem, number = slug(name, 150), 1
    path = folder / f"{stem}.yaml"
    while path.exists() and path.read_bytes() != text.encode():
        number += 1
        path = folder / f"{stem}-{number}.yaml"
    path.write_bytes(text.encode())
    return path


def _folders(root: str | Path | Sequence[str | Path] | None) -> list[Path]:
    folders = [Path(one).expanduser() for one in listed(root or [])]
    for folder in (folder for folder in folders if not folder.is_dir()):
        raise InputError(f"--root {folder} is not a folder.")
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

    srtslurm.yaml gives a cluster file. With `replace_dynamo`, the engine's own router stands in Dynamo's place.

    Example:
        done = sb.import_file("configs/amd-master.yaml", key="dsr1-*", models="models.yaml", out="recipes")
        bench = sb.Benchmark.from_yaml(done.recipes[0])
    """
    done, folder, origin = Imported(), Path(out).expanduser(), Path(file).name
    path, text, own = Path(file).expanduser(), yamlio.read_text(file), Draft(Path(file).stem, replace_dynamo)
    if _is_script(path, text):
        return _written([_from_servers(own, lambda: launch_command.from_script(text, path, own))], folder, origin, done)
    if path.suffix.lower() in (".sh", ".bash", ".sbatch", ".slurm"):
        raise InputError(f"{file}: the script has no command that starts vLLM, SGLang, TensorRT-LLM or ATOM.")
    data, roots = srt_expand.read(path, done.notes), _folders(root)
    if master.is_master(data):
        sources = master.Sources.read(path, Path(models).expanduser() if models else None, roots, done.notes)
        wanted = (name for name in data if fnmatchcase(name, key or "*"))
        drafts = [_from_master(name, data[name], sources, replace_dynamo) for name in wanted]
    elif srt.is_recipe(data):
        drafts = [_from_srt(data, srt.checkouts_of(path, roots), key, own)]
        drafts[0].notes |= dict.fromkeys(done.notes)
    elif srt_cluster.is_cluster(data):
        return _import_cluster(data, folder, origin, done)
    elif launch_command.is_config(data):
        drafts = [_from_servers(own, lambda: launch_command.from_config(data))]
    else:
        raise InputError(
            f"{file}: not an InferenceX master file, an srt-slurm recipe, an srtslurm.yaml, "
            "a launch script or an engine's --config file."
        )
    if not any(draft.variants or draft.skipped for draft in drafts):
        raise InputError(f'--key "{key}" matches nothing in {file}. {suggest(key, data)}')
    return _written(drafts, folder, origin, done)


def _written(drafts: list[Draft], folder: Path, origin: str, done: Imported) -> Imported:
    for draft in drafts:
        done.skipped += [Skipped(*entry) for entry in draft.skipped]
        if draft.variants:
            notes = [*draft.notes, *(f"Skipped {name}: {' '.join(reason.split())}" for name, reason in draft.skipped)]
            done.recipes.append(_write(folder, draft.name, writer.as_text(writer.recipe(draft), origin, notes)))
            done.notes += [f"{draft.name}: {note}" for note in draft.notes if note not in done.notes]
    return done


def _import_cluster(data: dict[str, Any], folder: Path, origin: str, done: Imported) -> Imported:
    draft = Draft("cluster")
    try:
        cluster = writer.tidy(draft.without_secrets(srt_cluster.cluster(data, draft)))
        ClusterSpec.parse(cluster)
    except (FieldError, AttributeError, TypeError) as error:
        raise InputError(f"{origin} cannot be imported: {error}") from None
    done.clusters.append(_write(folder, cluster["name"], writer.as_text(cluster, origin, list(draft.notes))))
    done.notes += draft.notes
    return done
