# Runs a recipe's setup lines where the engine will run, and then the engine: setup.sh COMMAND...
if [ -z "${BASH_VERSION-}" ] && command -v bash >/dev/null; then exec bash "$0" "$@"; fi

slurm_bench_saved=${0%/*}/.variables-setup
# The tasks of a step share a container on each node. The first runs the lines, and the others take what it exported.
if [ -n "${SLURM_BENCH_TASKS-}" ]; then
    slurm_bench_done=${0%/*}/.setup-$SLURM_JOB_ID.$SLURM_STEP_ID-$SLURM_NODEID
    if [ "$SLURM_LOCALID" != 0 ]; then
        until [ -e "$slurm_bench_done" ]; do sleep 0.2; done
        . "$slurm_bench_done"
        exec "$@"
    fi
    if [ "$SLURM_NODEID" != 0 ]; then slurm_bench_saved=$slurm_bench_done.own; fi
fi

exported() { (if [ -n "${BASH_VERSION-}" ]; then set -o posix; fi; export -p); }
run() {
    slurm_bench_line=$1
    eval "$2" </dev/null
}

slurm_bench_before=$(exported)
trap 'echo "{{ mark }} $?: $slurm_bench_line" >&2; exit 78' EXIT
set -e
{{ lines }}
set +eux
trap - EXIT

# holds_a_secret NAME
holds_a_secret() {
    case $1 in {{ secrets }}) return 0 ;; esac
    eval "value=\${$1-}"
    for secret in {{ values }}; do
        case $value in *"${secret:-<<none>>}"*) return 0 ;; esac
    done
    return 1
}

without_secrets() {
    for name in $(exported | while IFS= read -r line; do line=${line%%=*}; echo "${line#export }"; done); do
        case $name in *[!A-Za-z0-9_]* | [0-9]* | BENCH_SECRET_*) continue ;; esac
        if holds_a_secret "$name"; then unset "$name"; fi
    done
    exported
}

# What the lines have exported, for `slurm-bench shell`.
(set -f; without_secrets) | while IFS= read -r variable; do
    case "$slurm_bench_before
" in *"$variable
"*) continue ;; esac
    printf '%s\n' "$variable"
done | (umask 077; cat >"$slurm_bench_saved")
if [ -n "${SLURM_BENCH_TASKS-}" ]; then cp "$slurm_bench_saved" "$slurm_bench_done.copy" && mv "$slurm_bench_done.copy" "$slurm_bench_done"; fi

exec "$@"
