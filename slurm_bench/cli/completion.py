"""Say what a shell completes for each argument. Bash also gets the names of runs, clusters and shipped recipes."""

from __future__ import annotations

from collections.abc import Iterable

_BASH_FUNCTIONS = {
    **dict.fromkeys(("claims", "file", "out", "models", "root"), "_shtab_compgen_files"),
    **dict.fromkeys(("run", "runs", "other", "a", "b", "reuse"), "_slurm_bench_files_and_runs"),
    **dict.fromkeys(("recipe", "more"), "_slurm_bench_files_and_recipes"),
    "cluster": "_slurm_bench_files_and_clusters",
}
COMPLETERS = {name: {"bash": function, "zsh": "_files", "tcsh": "f"} for name, function in _BASH_FUNCTIONS.items()}
"""How each shell completes an argument, in shtab's form, keyed by the argument's name."""

_BASH = """
_slurm_bench_files_and_runs() {
  compgen -f -- "$1"
  (cd runs 2>/dev/null && compgen -d -- "$1")
}

_slurm_bench_files_and_recipes() {
  compgen -f -- "$1"
  compgen -W "%s" -- "$1"
}

_slurm_bench_files_and_clusters() {
  compgen -f -- "$1"
  compgen -W local -- "$1"
  (cd "${XDG_CONFIG_HOME:-$HOME/.config}/slurm-bench/clusters" 2>/dev/null && compgen -f -X '!*.y*ml' -- "$1") |
    sed 's/[.][^.]*$//'
}
"""


def bash_functions(recipes: Iterable[str]) -> str:
    """Return the functions that `COMPLETERS` names. They do not start Python, so that completion is instant."""
    return _BASH % " ".join(recipes)
