"""This module lists the log patterns of faults that any program may print. An engine's patterns come with the plan."""

from slurm_bench.contract.diagnostics import GPU_IS_TAKEN, Signature
from slurm_bench.contract.environment import PACKAGE_MARK, WORKER_SETUP_MARK

INVALID_CONFIG = r"validation errors? for \w+(Config|Args)"
_FULL = r"[Nn]o space left on device"
_ON_SHARED_DISK = r"(?<![\w/.])/(?!(var|run|tmp|local|raid)\b)\w"
_ON_OWN_DISK = r"(?<![\w/.])/(var|run|tmp|local|raid)\b"
_BROKEN_RUNTIME = "The node's container runtime is broken. A rerun avoids the node."
_WRONG_BUILD = "The image was built for another GPU, driver or PyTorch. Take one for this hardware."
_MORE_HOST_MEMORY = "Raise the cluster's memory_gb_per_gpu."
GENERAL = (
    Signature("bad_argument", WORKER_SETUP_MARK, "Correct `setup` in the recipe. Its output is in the log.", ends=True),
    Signature(
        "image",
        PACKAGE_MARK,
        "Take an image that has it, pin a release that pip can find, or name an index with PIP_INDEX_URL in env.",
        ends=True,
    ),
    # Disk space. A quota and the workdir are the same on every node, and a line without a path may mean either.
    Signature(
        "out_of_memory",
        rf"/dev/shm.*{_FULL}|{_FULL}.*/dev/shm|Error while creating shared memory segment|insufficient shared memory",
        "/dev/shm is too small. Enlarge it with the cluster's runtime_args, or raise memory_gb_per_gpu.",
    ),
    Signature("disk_full", r"[Dd]isk quota exceeded", "Your quota is used up. Free some space, then rerun."),
    Signature("disk_full", rf"{_ON_SHARED_DISK}.*{_FULL}|{_FULL}.*{_ON_SHARED_DISK}"),
    Signature(
        "disk_full",
        rf"{_ON_OWN_DISK}.*{_FULL}|{_FULL}.*{_ON_OWN_DISK}",
        "Free some space on the node. A rerun avoids it.",
        blames_node=True,
    ),
    Signature("disk_full", _FULL),
    # PyTorch, MoRI and Slurm
    Signature("out_of_memory", r"OutOfMemoryError|(CUDA|HIP)( error:)? out of memory|hipErrorOutOfMemory"),
    Signature("out_of_memory", r"Out of static heap memory|CUBLAS_STATUS_ALLOC_FAILED|failure (2 )?'out of memory'"),
    Signature("out_of_memory", r"HSA_STATUS_ERROR_OUT_OF_RESOURCES", ends=True),
    Signature("out_of_memory", r"oom[-_]kill|Exceeded job memory limit", _MORE_HOST_MEMORY, ends=True),
    Signature("out_of_memory", r"DefaultCPUAllocator: can't allocate|\bMemoryError|std::bad_alloc", _MORE_HOST_MEMORY),
    # argparse, click, clap and the engines' shared checks
    Signature("bad_argument", r"error: (unrecognized arguments|argument |ambiguous option|the following arguments)"),
    Signature("bad_argument", r"No such option|error: unexpected argument|(must be|is not) divisible by"),
    Signature("bad_argument", r"is not aligned with the quantized weight shape|invalid device ordinal"),
    Signature("bad_argument", r"[Qq]uantization method .* is not supported for the current GPU"),
    Signature("bad_argument", r"contains custom code which must be executed", "Add trust-remote-code to the args."),
    # Hugging Face and transformers
    Signature("model", r"RepositoryNotFoundError|GatedRepoError|LocalEntryNotFoundError|HFValidationError"),
    Signature("model", r"is not a local folder and is not a valid model identifier|Cannot access gated repo"),
    Signature("model", r"Invalid repository ID or local directory|Repo id must be in the form|SafetensorError"),
    Signature(
        "model",
        r"Model architectures .* are not supported|does not recognize this architecture",
        "The image's engine is too old for this model. Take a newer image.",
    ),
    Signature("model", r"Unrecognized model in|Can't load (tokenizer|the configuration)|Error while deserializing"),
    Signature("model", r"Cannot find any model weights|We couldn't connect to .* to load"),
    Signature(
        "model",
        r"IncompleteSnapshotError|TokenizerError: Failed to load",
        "Offline, the cache must hold every file of the model. Download them all, or name a folder in the cluster's "
        "models.",
    ),
    # Site restrictions
    Signature(
        "bad_argument",
        r"sudo: (a password is required|a terminal is required|sorry, you must have a tty)|is not in the sudoers"
        r"|is not allowed to (execute|run sudo)",
        "This site does not let you run the container runtime with sudo. Remove `sudo` from the cluster file.",
    ),
    Signature(
        "bad_argument",
        r"permission denied while trying to connect to the [Dd]ocker",
        "Docker needs sudo here. Set `sudo: true` in the cluster file.",
    ),
    Signature(
        "bad_argument",
        r"PermissionError: .*'(/usr/|/opt/|/app/|/root/|/sgl-workspace/)",
        "The engine writes where only root may. Set `container_root: true` in the cluster file.",
    ),
    # Docker, podman, pyxis, enroot and Apptainer. They use the same headings for image faults and node faults.
    Signature("image", r"failed to execute: |executable file .*not found|exec: .*(no such file|permission denied)"),
    Signature("image", r"nvidia-container-cli: (requirement|ldcache|mount) error", _WRONG_BUILD),
    Signature("image", r"Can't find a (valid )?SQUASHFS superblock|image format not recognized|invalid tar header"),
    Signature(
        "bad_argument",
        r"enroot-mount: failed to mount|error mounting .* to rootfs|statfs .*: no such file|mount source .*n't exist",
        "Check the cluster's mounts.",
    ),
    Signature(
        "node_failure",
        r"Cannot connect to the Docker daemon|failed to connect to the docker API|could not select device driver"
        r"|nvidia-container-cli: (initialization|driver|device|detection) error|Command not found: nvidia-container-cli"
        r"|[Ff]ailed to create user namespace|OCI runtime create failed.*cgroup|cannot create directory .?/run/enroot",
        _BROKEN_RUNTIME,
        blames_node=True,
    ),
    Signature(
        "image",
        r"OCI runtime create failed|pyxis: couldn't start container",
        "The container did not start, and it is not known whether the image or the node is at fault. Read the log.",
        vague=True,
    ),
    Signature("image", r"manifest unknown|manifest for .* not found|pull access denied|no matching manifest for"),
    Signature("image", r"[Ee]xec format error|URL .* returned error code: 40[14]"),
    Signature("image", r"pyxis: failed to import", vague=True),
    Signature("image", r": (command )?not found", exit_code=127),
    Signature("image", r"ModuleNotFoundError: |ImportError: |: No module named|error while loading shared libraries"),
    Signature("image", r"no kernel image is available|invalid device function|hipErrorNoBinaryForGpu", _WRONG_BUILD),
    Signature("image", r"CUDA driver version is insufficient|driver on your system is too old", _WRONG_BUILD),
    Signature("image", r"Error 80[34]: |PTX was compiled with an unsupported toolchain", _WRONG_BUILD),
    Signature("image", r"Ninja build failed|Failed to find C compiler|Could not find nvcc", vague=True),
    # Drivers
    Signature(
        "node_failure",
        r"uncorrectable (ECC|NVLink) error|GPU has fallen off the bus|Unable to determine the device handle for GPU"
        r"|Error 802: system not yet initialized|Driver/library version mismatch",
        "A GPU of the node, or its driver, is broken. A rerun avoids the node.",
        blames_node=True,
    ),
    Signature("out_of_memory", r"CUDA-capable device\(s\) is/are busy or unavailable", GPU_IS_TAKEN),
    # NCCL, RCCL, Gloo, NVSHMEM, DeepEP, MoRI, NIXL, Mooncake and UCX
    Signature("fabric", r"ibv_\w+(\(\))? failed|NET/IB ?: Got completion .*with (status|error)|No RDMA devices? found"),
    Signature("fabric", r"(?i:no active rdma device)|RegisterRdmaMemoryRegion failed|Failed to register memory"),
    Signature("fabric", r"Bootstrap : no socket interface found|Mooncake Transfer Engine initialization failed"),
    Signature("fabric", r"Gloo connectFullMesh failed|Unable to find (address|interface) for|nvshmem.* init.* failed"),
    Signature("fabric", r"transport retry counter exceeded|NIXL_ERR_BACKEND", transfer=True),
    Signature("fabric", r"NIXL_ERR_REMOTE_DISCONNECT", transfer=True, echo=True),
    Signature("fabric", r"NCCL error.*(unhandled system|internal) error|DeepEP (error: )?.*timeout", vague=True),
    Signature("fabric", r"DistNetworkError: .*timed out|DistStoreError: Timed out", vague=True),
    Signature("fabric", r"nccl(System|Remote)Error|NCCL error.*remote process exited", echo=True),
    # Crashes, stalls, and the errors that follow from them
    Signature(
        "server_crash",
        r"[Aa]ddress already in use|EADDRINUSE|port .{0,40}is not available",
        "Another process took the port. Rerun.",
        port_in_use=True,
    ),
    Signature("server_crash", r"illegal memory access|device-side assert triggered|panicked at"),
    Signature("server_crash", r"Memory access fault by GPU|HSA_STATUS_ERROR", ends=True),
    Signature("server_crash", r"Fatal Python error|Segmentation fault|terminate called", vague=True, ends=True),
    # An error that points to an earlier one is an echo in any program.
    Signature("server_crash", r"See stack trace \(above\)|See root cause above", echo=True),
    Signature("stall", r"Watchdog caught collective operation timeout", vague=True, ends=True),
    Signature("server_crash", r"Connection (reset|closed) by|died unexpectedly|Broken ?[Pp]ipe|EOFError", echo=True),
    Signature("server_crash", r"ChildFailedError|CancelledError|srun: error: \S+ tasks? [\d,-]+: ", echo=True),
    # pydantic's heading comes last, as its reason may be any of the above.
    Signature("bad_argument", INVALID_CONFIG),
)

COMPILING = [r"start build \[\w+\]", r"finish build \[\w+\]", r"Loading JIT ops"]
"""The lines that AITER and FlashInfer, which several engines use, print when they compile a kernel."""
