# shellcheck shell=bash
# Sourced by the other scripts. Each function installs something once, and is quick after that.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# As root, a place that the sandbox's users can read.
if [ "$(id -u)" = 0 ]; then default=/var/tmp/slurm-bench-env; else default=$checkout/.venv; fi
envs=${SLURM_BENCH_ENVS:-$default}

need_packages() {
    local missing=()
    for package in "$@"; do
        dpkg-query --show --showformat='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "Installing ${missing[*]}" >&2
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

can_install_packages() { [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; }

# need_python NAME REQUIREMENT...: a virtual environment that holds them.
need_python() {
    local home=$envs/$1 python=python3
    shift
    local mark
    mark=$home/.has-$(echo "$@" | cksum | cut -d' ' -f1)
    [ ! -e "$mark" ] || return 0
    if [ ! -x "$home/bin/pip" ]; then
        # Root's own Python may be in a home that nobody else can enter.
        if can_install_packages; then need_packages python3-venv && python=/usr/bin/python3; fi
        (umask 022 && "$python" -m venv "$home")
    fi
    echo "Installing $* into $home" >&2
    (umask 022 && "$home/bin/pip" install --quiet --disable-pip-version-check "$@")
    touch "$mark"
}

# need_slurm_bench EXTRA: the checkout as it is now. pip builds from a copy, which leaves the checkout clean.
need_slurm_bench() {
    local copy sum mark=$envs/dev/.has-slurm-bench
    local sources=("$checkout"/{slurm_bench,recipes,templates,setup.cfg,setup.py,pyproject.toml,README.md,LICENSE})
    sum=${1:-}$(find "${sources[@]}" -type f -not -name '*.pyc' -exec cksum {} + | sort | cksum)
    [ "$sum" != "$(cat "$mark" 2>/dev/null)" ] || return 0
    copy=$(mktemp -d)
    cp -R "${sources[@]}" "$copy"
    need_python dev pip
    rm -f "$mark"
    (umask 022 && "$envs/dev/bin/pip" install --quiet --disable-pip-version-check "${copy}[analysis,routers${1:+,$1}]")
    echo "$sum" >"$mark"
    rm -rf "$copy"
}

# need_extras EXTRA: the package's requirements and those of that extra. The tests import the checkout itself.
need_extras() {
    local wanted
    mapfile -t wanted < <(python3 -c '
import configparser, sys
setup = configparser.ConfigParser()
setup.read(sys.argv[1])
print(*setup["options"]["install_requires"].split(), *setup["options.extras_require"][sys.argv[2]].split(), sep="\n")
' "$checkout/setup.cfg" "$1")
    need_python dev "${wanted[@]}"
}

site_packages() { echo "$envs/$1"/lib/python*/site-packages; }

need_torch() { need_python cpu-torch torch==2.13.0; }

# share_torch_with NAME: an environment that imports the one copy of PyTorch.
share_torch_with() (
    umask 022
    need_torch
    need_python "$1" pip
    site_packages cpu-torch >"$(site_packages "$1")/with-torch.pth"
    # Or a tenth of every start goes on collecting garbage between imports.
    echo "import gc; gc.set_threshold(100_000)" >"$(site_packages "$1")/collect-rarely.pth"
)

# Every file of the model: offline, aiperf takes no less.
need_model() {
    share_torch_with model
    need_python model 'transformers[serving]' requests pillow
    [ ! -e "$envs/hf/.has-model" ] || return 0
    (umask 022 && HF_HOME=$envs/hf "$envs/model/bin/python" -c '
from huggingface_hub import snapshot_download
snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct")')
    chmod -R a+rX "$envs/hf"
    touch "$envs/hf/.has-model"
}

# requirements_of NAME PACKAGE PATTERN: what PACKAGE requires, but for its extras and what matches PATTERN.
requirements_of() {
    sed -n 's/^Requires-Dist: //p' "$(site_packages "$1")/$2"-[0-9]*.dist-info/METADATA | grep -viE "extra ==|$3"
}

need_requirements_of() {
    local wanted
    mapfile -t wanted < <(requirements_of "$@")
    need_python "$1" --no-warn-conflicts "${wanted[@]}"
}

# declare_package NAME PACKAGE VERSION: makes Python's metadata list it. Prints the folder of that metadata.
declare_package() {
    local info
    info=$(site_packages "$1")/$2-$3.dist-info
    mkdir -p "$info"
    printf 'Metadata-Version: 2.1\nName: %s\nVersion: %s\n' "$2" "$3" >"$info/METADATA"
    echo "$info"
}

# The makers' own vLLM, without its GPU packages. It is the last release that serves on a CPU in this way.
need_vllm() (
    umask 022
    share_torch_with vllm
    need_python vllm --no-deps vllm==0.31.0 nixl==1.5.1 nixl-cu12==1.5.1 mooncake-transfer-engine-non-cuda==0.3.13.post1
    need_requirements_of vllm vllm \
        '^(torch|nvidia|flashinfer|pynv|tilelang|quack|tokenspeed|humming|fastsafetensors|instanttensor|nvtx|apache-tvm)'
    install -m 644 "$checkout/tests/helpers/engines/shims/vllm_cpu_kernels.py" "$(site_packages vllm)"
    printf '[vllm.general_plugins]\ncpu_kernels = vllm_cpu_kernels:register\n' \
        >"$(declare_package vllm vllm_cpu_kernels 1)/entry_points.txt"
)

# The makers' own SGLang. It takes most of what it needs from vLLM's environment.
need_sglang() (
    umask 022
    need_vllm
    share_torch_with sglang
    need_python sglang --no-deps sglang==1.0.1
    site_packages vllm >"$(site_packages sglang)/vllm.pth"
    need_python sglang --no-warn-conflicts transformers==5.19.0 'meteorjson<4' openai-harmony==0.0.4 apache-tvm-ffi==0.1.11 \
        IPython gguf xxhash zstandard easydict distro scipy python-multipart soundfile nvidia-ml-py orjson triton
    install -m 644 "$checkout/tests/helpers/engines/shims/sglang_absent_packages.py" "$(site_packages sglang)"
    echo "import sglang_absent_packages" >"$(site_packages sglang)/absent.pth"
    declare_package sglang torchvision 0.28.0 >/dev/null
)

need_aiperf() { need_python aiperf aiperf==0.13.0; }

need_lm_eval() { need_python model 'lm-eval[api]==0.4.13'; }

# The routers' wheels, from which the tests install them as submit does on a cluster that has none.
need_router_wheels() (
    umask 022
    [ ! -e "$envs/wheels/.complete" ] || return 0
    for router in vllm-router==0.1.14 vllm-router==0.1.15 sglang-router==0.3.2; do
        "$envs/dev/bin/pip" download --quiet --disable-pip-version-check --dest "$envs/wheels" "$router"
    done
    touch "$envs/wheels/.complete"
)

# need_sandboxes NUMBER...: those sandboxes, until the calling script ends. One that was up before stays up.
need_sandboxes() {
    ours=()
    trap 'for number in "${ours[@]}"; do SLURM_BENCH_SANDBOX=$number "$checkout/scripts/sandbox" down; done' EXIT
    for number in "$@"; do
        [ -e "/run/netns/sbench$number-login" ] || ours+=("$number")
        SLURM_BENCH_SANDBOX=$number "$checkout/scripts/sandbox" up || echo "A sandbox did not come up." >&2
    done
}

need_apptainer() {
    [ -x "$envs/apptainer/bin/apptainer" ] || ! command -v micromamba >/dev/null ||
        (umask 022 && micromamba create --quiet --yes --prefix "$envs/apptainer" --override-channels --channel conda-forge \
            --always-copy apptainer=1.4.5 >/dev/null)
}

# need_unpacked NAME PACKAGE: a server of Debian's. Installing it would start it, and open a port on this machine.
need_unpacked() (
    umask 022
    [ ! -d "$envs/$1/usr" ] || return 0
    mkdir -p "$envs/$1"
    cd "$envs/$1" || return
    apt-get download -qq -o APT::Sandbox::User=root "$2" 2>/dev/null ||
        { apt-get update -qq && apt-get download -qq -o APT::Sandbox::User=root "$2"; }
    dpkg-deb --extract "$2"_*.deb .
)

# Debian 13's Slurm and all that it depends on, unpacked from this machine's mirror. apt checks the signatures as usual.
# Its programs are relinked to Debian 13's C library, so that they run beside this machine's own programs.
need_current_slurm() (
    umask 022
    local root=$envs/slurm-current mirror libraries
    [ ! -e "$root/.complete" ] || return 0
    need_packages patchelf debian-archive-keyring
    # shellcheck disable=SC2016
    list_mirrors() { apt-get indextargets --format '$(REPO_URI)' 'Label: Debian'; }
    [ -n "$(list_mirrors)" ] || apt-get update -qq
    mirror=$(list_mirrors | sed -n 1p)
    echo "Unpacking Debian 13's Slurm into $root" >&2
    rm -rf "$root"
    mkdir -p "$root"/apt/{lists,archives}/partial
    touch "$root/apt/status"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$root/apt/sources.list"
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$root/apt/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::Cache=$root/apt"
        -o "Dir::State=$root/apt" -o "Dir::State::status=$root/apt/status")
    "${apt[@]}" update --error-on=any
    "${apt[@]}" install --download-only --yes --no-install-recommends slurmd slurmctld slurmdbd slurm-client >/dev/null
    for package in "$root"/apt/archives/{slurm,lib,zlib,openssl}*.deb; do dpkg-deb --extract "$package" "$root"; done
    rm -r "$root/apt"
    libraries=$(dirname "$root"/usr/lib/*/slurm-wlm)
    for program in "$root"/usr/bin/s* "$root"/usr/sbin/slurm*; do
        patchelf --set-interpreter "$libraries"/ld-linux-*.so.? "$program"
        patchelf --force-rpath --set-rpath "$libraries:$libraries/slurm-wlm" "$program"
    done
    # The plugin names the folder of Open MPI's older PMIx. A name of the same length leads it to Debian 13's.
    sed -i 's|/pmix2/lib|/slurm-wlm|' "$libraries"/slurm-wlm/mpi_pmix_v*.so
    ln -s "$libraries"/libpmix.so.2 "$libraries/slurm-wlm"
    touch "$root/.complete"
)

dynamo=ai-dynamo==1.6.1
not_for_dynamo='^(aisimulate|kubernetes|transformers)'

# Its front end, for rehearsals.
need_dynamo() {
    need_python dynamo --no-deps "$dynamo"
    need_requirements_of dynamo ai_dynamo "$not_for_dynamo"
    need_python dynamo --no-warn-conflicts packaging pyyaml
}

# Its wheels, from which a job installs it beside a real engine.
need_dynamo_wheels() (
    umask 022
    [ ! -e "$envs/dynamo-wheels/.complete" ] || return 0
    need_dynamo
    local download=("$envs/dynamo/bin/pip" download --quiet --disable-pip-version-check --dest "$envs/dynamo-wheels") wanted
    mapfile -t wanted < <(requirements_of dynamo ai_dynamo "$not_for_dynamo")
    "${download[@]}" --no-deps "$dynamo"
    "${download[@]}" "${wanted[@]}"
    touch "$envs/dynamo-wheels/.complete"
)

# A Python 3.9 with nothing installed, as the oldest nodes have.
need_bare_python() {
    [ ! -x "$envs/python3.9/bin/python3.9" ] || return 0
    local found
    for found in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.9* /usr; do
        if [ -x "$found/bin/python3.9" ]; then ln -sfn "$found" "$envs/python3.9" && return; fi
    done
    ! command -v micromamba >/dev/null ||
        micromamba create --quiet --yes --prefix "$envs/python3.9" --override-channels --channel conda-forge python=3.9 >/dev/null
}
