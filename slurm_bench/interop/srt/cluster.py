"""Import srtslurm.yaml, srt-slurm's cluster file."""

from typing import Any

from slurm_bench.interop.draft import Draft
from slurm_bench.interop.srt.document import with_time_unit


def is_cluster(data: Any) -> bool:
    return isinstance(data, dict) and any(
        key.startswith(("default_", "use_")) or key in ("model_paths", "containers") for key in data
    )


def cluster(data: dict[str, Any], draft: Draft) -> dict[str, Any]:
    """Return the settings of a cluster file, as plain data, for the contents of an srtslurm.yaml."""
    renamed = {
        "default_account": "account",
        "default_partition": "partition",
        "gpus_per_node": "gpus_per_node",
        "network_interface": "interface",
        "use_exclusive_sbatch_directive": "exclusive",
        "model_paths": "models",
        "containers": "images",
        "output_dir": "workdir",
        "default_bash_preamble": "setup",
    }
    converted = ("default_time_limit", "use_gpus_per_node_directive", "default_sbatch_directives", "default_mounts")
    draft.note_unread("", data, ("cluster", *renamed, *converted))
    draft.note("The source does not name the GPU type. Add `hardware:`.")
    if data.get("default_bash_preamble"):
        draft.note(
            "default_bash_preamble became `setup`, which runs on the node and not inside the container. Read it first."
        )
    return {
        "name": data.get("cluster") or draft.name,
        "runtime": "pyxis",
        "time": with_time_unit(data.get("default_time_limit")),
        "gpu_request": "gpus-per-node" if data.get("use_gpus_per_node_directive", True) else "none",
        **{ours: data.get(theirs) for theirs, ours in renamed.items()},
        "options": {
            name: True if value == "" else value
            for name, value in (data.get("default_sbatch_directives") or {}).items()
        },
        "mounts": [f"{host}:{container}" for host, container in (data.get("default_mounts") or {}).items()],
    }
