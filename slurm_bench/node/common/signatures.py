"""The log lines that any program may print. An engine's own lines come with the plan."""

from slurm_bench.contract.signs import Signature

INVALID_CONFIG = r"validation errors? for \w+(Config|Args)"
GENERAL = (
    Signature("disk_full", r"No space left on device|no space left on device|Disk quota exceeded", blames_node=True),
    # PyTorch, MoRI and Slurm
    Signature("out_of_memory", r"OutOfMemoryError|(CUDA|HIP)( error:)? out of memory|hipErrorOutOfMemory"),
    Signature("out_of_memory", r"Out of static heap memory"),
    Signature("out_of_memory", r"oom[-_]kill|Exceeded job memory limit", "Raise the cluster's memory_gb_per_gpu."),
    # argparse, click, clap and pydantic
    Signature("bad_argument", r"error: (unrecognized arguments|argument |ambiguous option|the following arguments)"),
    Signature("bad_argument", rf"No such option|error: unexpected argument|{INVALID_CONFIG}|must be divisible by"),
    # Hugging Face and transformers
    Signature("model", r"RepositoryNotFoundError|GatedRepoError|LocalEntryNotFoundError|HFValidationError"),
    Signature("model", r"is not a local folder and is not a valid model identifier|Cannot access gated repo"),
    Signature("model", r"Invalid repository ID or local directory|Repo id must be in the form|SafetensorError"),
    Signature("model", r"Model architectures .* are not supported|does not recognize this architecture"),
    Signature("model", r"Cannot find any model weights|We couldn't connect to .* to load"),
    Signature(
        "model",
        r"IncompleteSnapshotError|TokenizerError: Failed to load",
        "Offline, the cache must hold every file of the model. Download them all, or name a folder in the cluster's "
        "models.",
    ),
    # What a site forbids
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
    # Docker, podman, pyxis, enroot and Apptainer
    Signature(
        "node_failure",
        r"Cannot connect to the Docker daemon|failed to connect to the docker API|OCI runtime create failed"
        r"|nvidia-container-cli: .*error|could not select device driver|pyxis: couldn't start container"
        r"|Failed to create user namespace",
        "The node's container runtime is broken. A rerun avoids the node.",
        blames_node=True,
    ),
    Signature("image", r"manifest unknown|manifest for .* not found|pull access denied|no matching manifest for"),
    Signature("image", r"[Ee]xec format error|pyxis: failed to import|URL .* returned error code: 40[14]"),
    Signature("image", r": (command )?not found|no kernel image is available"),
    Signature("image", r"CUDA driver version is insufficient|driver on your system is too old"),
    # Drivers
    Signature(
        "node_failure",
        r"uncorrectable ECC error|GPU has fallen off the bus|Unable to determine the device handle for GPU",
        "A GPU of the node is broken. A rerun avoids the node.",
        blames_node=True,
    ),
    # NCCL, RCCL, MoRI, NIXL, Mooncake and UCX
    Signature("fabric", r"ibv_\w+(\(\))? failed|NET/IB ?: Got completion .*with (status|error)|No RDMA devices? found"),
    Signature("fabric", r"(?i:no active rdma device)|transport retry counter exceeded|NIXL_ERR_BACKEND"),
    Signature("fabric", r"Bootstrap : no socket interface found|Mooncake Transfer Engine initialization failed"),
    Signature("fabric", r"nccl(System|Remote)Error", echo=True),
    Signature(
        "server_crash",
        r"[Aa]ddress already in use|EADDRINUSE|port .{0,40}is not available",
        "Another process took the port. Rerun.",
        port_in_use=True,
    ),
    Signature("server_crash", r"illegal memory access|Memory access fault by GPU|HSA_STATUS_ERROR|Segmentation fault"),
    Signature("server_crash", r"device-side assert triggered|Fatal Python error|panicked at"),
    Signature("stall", r"Watchdog caught collective operation timeout", echo=True),
    Signature("server_crash", r"Connection (reset|closed) by|died unexpectedly|Broken ?[Pp]ipe|EOFError", echo=True),
)
