# Runs in the container, before an engine: start-engine.sh HOME COMMAND...
# HOME is kept from run to run for this image, and no other process has it now. Kernel caches go there.
kept=$1
shift
# A compiler's locks do not hold across nodes.
if [ -n "${SLURM_BENCH_TASKS-}" ]; then kept=$kept/node-$SLURM_NODEID && mkdir -p "$kept"; fi
if [ -z "${SLURM_BENCH_OWN_HOME-}" ]; then export HOME="$kept"; fi
export TORCHINDUCTOR_CACHE_DIR="${TORCHINDUCTOR_CACHE_DIR:-$kept/.cache/torchinductor}"

# link_once FOLDER TARGET: a writable tree of links to a folder of the image.
link_once() {
    [ -e "$2.linked" ] || { mkdir -p "$2" && cp -Rsn "$1/." "$2" 2>/dev/null; touch "$2.linked"; }
}

# What the image's makers compiled or downloaded into root's home.
if [ -r /root/.cache ] && [ "$HOME" = "$kept" ]; then link_once /root/.cache "$kept/.cache"; fi

{ read -r aiter; read -r cubins; } <<END
$(python3 -c 'from importlib.util import find_spec
for spec in map(find_spec, ("aiter", "flashinfer_cubin")):
    print(list(spec.submodule_search_locations)[0] if spec else "")' 2>/dev/null)
END

# AITER looks for its prebuilt modules only where it compiles the others.
if [ -n "$aiter" ] && [ -z "${AITER_JIT_DIR-}" ]; then
    export AITER_JIT_DIR="$kept/.aiter/jit"
    mkdir -p "$AITER_JIT_DIR"
    for module in "$aiter"/jit/*.so; do
        if [ -e "$module" ] && [ ! -e "$AITER_JIT_DIR/${module##*/}" ]; then ln -sf "$module" "$AITER_JIT_DIR"; fi
    done
fi

# FlashInfer writes into this package, whatever its variables say.
if [ -n "$cubins" ] && [ ! -w "$cubins/cubins" ]; then
    link_once "$cubins" "$kept/packages/flashinfer_cubin"
    export PYTHONPATH="$kept/packages${PYTHONPATH:+:$PYTHONPATH}"
fi

# A compiler that was killed leaves its lock, and the next would wait on it for ever.
rm -f "$kept"/.aiter/jit/build/lock_* "$kept"/.aiter/jit/build/*/build/lock "$kept"/.aiter/build/*/lock \
    "$kept"/.cache/torch_extensions/*/*/lock "$kept"/scratch/*.lock

# For `slurm-bench shell`.
if [ -z "${SLURM_BENCH_TASKS-}" ] || [ "$SLURM_PROCID" = 0 ]; then
    echo $$ >"${0%/*}/.pid"
    export -p | grep -E '^export (HOME|TORCHINDUCTOR_CACHE_DIR|AITER_JIT_DIR|PYTHONPATH)=' >"${0%/*}/.variables-image"
fi

exec "$@"
