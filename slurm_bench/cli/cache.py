"""Handle `cache`."""

import time
from argparse import Namespace
from dataclasses import asdict

import slurm_bench as sb
from slurm_bench import markup
from slurm_bench.cli import clusters, output


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _total(entries: list[sb.CacheEntry]) -> str:
    return f"{_size(sum(entry.bytes for entry in entries))} in {markup.count(len(entries), 'entry', 'entries')}"


def _print_table(entries: list[sb.CacheEntry]) -> None:
    def cells(entry: sb.CacheEntry) -> list[str]:
        day = time.strftime("%Y-%m-%d", time.localtime(entry.last_used))
        return [entry.name, entry.kind.replace("_", " "), day, _size(entry.bytes)]

    if entries:
        output.table(("name", "kind", "last used", "size"), map(cells, entries), left=3)


def cache(options: Namespace) -> None:
    listing = clusters.chosen(options).cache(prune=options.prune)
    if options.json:
        return output.as_json(asdict(listing))
    removed = [entry for entry in listing.entries if entry.removed]
    left = [entry for entry in listing.entries if not entry.removed]
    if options.prune is None:
        _print_table(left)
    else:
        _print_table(removed)
        output.say(f"Removed {_total(removed)}." if removed else "Nothing was removed.")
        for entry in left:
            if entry.kept_because:
                output.say(f"Kept {entry.name}, because {entry.kept_because}.")
    content = f"holds {_total(left)}" if left else "is empty"
    output.say(f"{listing.folder} {content}. Its disk has {_size(listing.free_bytes)} free.")
    if left and options.prune is None:
        output.say("To delete what has not been used for a month, add --prune 30d.")
