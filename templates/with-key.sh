# with-key.sh python|unknown COMMAND...: start a program with this folder first on its PYTHONPATH.
# The modules there hand the job's API key to a Python program, so that the key is on no command line.
kind=$1
shift
export PYTHONPATH="${0%/*}${PYTHONPATH:+:$PYTHONPATH}"

is_python() {
    case ${1##*/} in python*) return 0 ;; esac
    head -n 1 "$(command -v "$1")" 2>/dev/null | grep -q '^#!.*python'
}

# The recipe gave `api-key` to a program of its own, which can be given a flag in no other way.
if [ "$kind" = unknown ] && ! is_python "$1"; then
    for word; do
        shift
        if [ "$word" = "\$SLURM_BENCH_API_KEY" ]; then word=$SLURM_BENCH_API_KEY; fi
        set -- "$@" "$word"
    done
fi
exec "$@"
