"""This module lists the causes that a line proves, whichever program prints it. An engine's own come with the plan.

A pattern belongs here only if it changes the kind that `components.py` would give, or is evidence for specific advice.
"""

from slurm_bench.contract.diagnostics import GPU_IS_TAKEN, KILLED, Signature
from slurm_bench.contract.environment import PACKAGE_MARK, WORKER_SETUP_MARK

INVALID_CONFIG = r"validation errors? for \w+(Config|Args|Arguments)"
_FULL = r"[Nn]o space left on device"
_ON_SHARED_DISK = r"(?<![\w/.])/(?!(var|run|tmp|local|raid)\b)\w"
_ON_OWN_DISK = r"(?<![\w/.])/(var|run|tmp|local|raid)\b"
_BROKEN_RUNTIME = "The node's container runtime is broken. A rerun avoids the node."
_WRONG_BUILD = "The image was built for another GPU, driver or PyTorch. Take one for this hardware."
_PEER_SILENT = "RDMA packets got no answer. Check that the peer lives, and the GID, traffic class and routes of fabric."
_NCCL_STATUS = "NCCL or RCCL gave only a status. Set NCCL_DEBUG=WARN in env, and the log will have its reason."
_MORE_HOST_MEMORY = "Raise the cluster's memory_gb_per_gpu."
NO_MEMORY = Signature(
    "out_of_memory", r"Cannot allocate memory", f"The host refused memory. {_MORE_HOST_MEMORY} Check `ulimit -a`, too."
)
"""The text of ENOMEM. An RDMA library also gets that errno when the NIC has no queues or keys left."""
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
        "The node's /dev/shm is full. Look there for files that other jobs have left, or raise memory_gb_per_gpu.",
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
    # Memory. RDMA reports its limit on locked memory with the same errno as a host that has none left.
    Signature(
        "fabric",
        r"(ibv_(reg|create)_\w+|register memory).*Cannot allocate memory|(?i:max locked memory|RLIMIT_MEMLOCK)",
        "RDMA could not lock memory. Check that `ulimit -l` is unlimited in the job and in the container.",
    ),
    Signature("out_of_memory", r"(died|[Ee]xit ?code)\W{1,3}-9\b", KILLED, vague=True, ends=True),
    Signature("out_of_memory", r"HSA_STATUS_ERROR_OUT_OF_RESOURCES", ends=True),
    Signature("out_of_memory", r"oom[-_]kill|Exceeded job memory limit", _MORE_HOST_MEMORY, ends=True),
    Signature(
        "out_of_memory",
        r"(mk|un)squashfs.*(Killed|signal: killed|exit status 137|[Oo]ut of memory)|Killed .*mksquashfs"
        r"|while creating squashfs.*(killed|status 137)|FATAL ERROR: ?Out of memory",
        "The image's import was killed or ran out of memory. Set `prefetch_options: {mem: 32G}` in the cluster file.",
    ),
    Signature("out_of_memory", r"can't allocate memory|\bMemoryError|bad_alloc|node running low on", _MORE_HOST_MEMORY),
    NO_MEMORY,
    Signature(
        "out_of_memory",
        r"(?i:out ?of ?(\w+ ){0,2}memory|OUT_OF_MEMORY)|_ALLOC_FAILED|ErrorMemoryAllocation|Error: .*\bOOM\b"
        r"|Error: .*(?i:(not enough|insufficient) (\w+ ){0,2}memory|failed to (CUDA c)?alloc\w* .*(bytes|[GM]i?B))",
    ),
    # argparse, click, clap and the engines' shared checks
    Signature("bad_argument", r"error: (unrecognized arguments|argument |ambiguous option|the following arguments)"),
    Signature("bad_argument", r"No such option|error: unexpected argument|(must be|is not) divisible by"),
    Signature("bad_argument", r"is not aligned with the quantized weight shape|invalid device ordinal"),
    Signature("bad_argument", r"[Qq]uantization method .* is not supported for the current GPU"),
    Signature("bad_argument", r"contains custom code which must be executed", "Add trust-remote-code to the args."),
    Signature("bad_argument", r"Duplicate GPU detected", "Two ranks use one GPU. Check tp, dp and the visible GPUs."),
    Signature(
        "bad_argument",
        r"(Assertion|assert ).*num_max_dispatch_tokens_per_rank",
        "A batch exceeds the MoE backend's dispatch buffer. Raise its limit on tokens per rank, or lower the batch.",
    ),
    Signature(
        "bad_argument",
        # DeepEP's checks on the host are of its arguments. Those on the GPU say "Assertion failed".
        r"Assertion error \S*(deep_ep\.cpp|int(er|ra)node\w*\.cu)(?!.*(nvshmem|internode::))",
        "DeepEP refuses this layout or batch. The assertion names the limit.",
    ),
    Signature(
        "bad_argument",
        r"use HIP_VISIBLE_DEVICES instead of ROCR_VISIBLE_DEVICES",
        "Ray needs HIP_VISIBLE_DEVICES beside ROCR_VISIBLE_DEVICES. See that no setup line or entry script unsets it.",
    ),
    # Hugging Face, transformers and Harmony
    Signature(
        "model",
        r"error downloading or loading vocab file|openaipublic\.blob\.core\.windows\.net",
        "gpt-oss downloads its vocabulary when it runs. Put o200k_base.tiktoken in a mounted folder, "
        "and name that folder with TIKTOKEN_ENCODINGS_BASE in env.",
    ),
    Signature(
        "model",
        r"(429|50[234]) (Client Error|Server Error|Too Many Requests).*(huggingface|hf)\.co",
        "Hugging Face was busy. Rerun later, or set HF_HUB_OFFLINE=1 in env if the cache holds the whole model.",
    ),
    Signature("model", r"RepositoryNotFoundError|GatedRepoError|LocalEntryNotFoundError|HFValidationError"),
    Signature("model", r"is not a local folder and is not a valid model identifier|Cannot access gated repo"),
    Signature("model", r"Invalid repository ID or local directory|Repo id must be in the form|SafetensorError"),
    Signature(
        "model",
        r"Model architectures .* are not supported|does not recognize this architecture",
        "The image's engine is too old for this model. Take a newer image.",
    ),
    Signature("model", r"Unrecognized model in|Can't load (tokenizer|the configuration)|Error while deserializing"),
    Signature("model", r"Cannot find any model weights|We couldn't connect to .* to load|not appear to have a file"),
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
    Signature(
        "bad_argument",
        r"(unrecognized option|SPANK plugin).*container-image",
        "Slurm has not loaded pyxis here. Name another runtime in the cluster file, or ask the site.",
    ),
    Signature(
        "node_failure", r"exec: .{0,2}(runc|crun|nvidia-container-\w+)\W+executable", _BROKEN_RUNTIME, blames_node=True
    ),
    Signature("image", r"nvidia-container-cli: .*load library failed: /"),  # The host's libraries have no path here.
    Signature("image", r"failed to execute: |executable file .*not found|exec: .*(no such file|permission denied)"),
    Signature("image", r"nvidia-container-cli: requirement error", _WRONG_BUILD),
    Signature("image", r"image format not recognized|invalid tar header"),
    Signature(
        "image",
        r"failed to create (opaque )?ovlfs|aufs2ovlfs: .*not (permitted|supported)",
        "enroot could not write overlay whiteouts where it unpacks the image. Set TMPDIR in the cluster's env to a "
        "large local disk. If it is one, enroot-aufs2ovlfs may lack its capabilities: ask the site.",
    ),
    Signature(
        "bad_argument",
        r"cannot create directory .?/run/(enroot|user)",
        "enroot has no runtime folder that you may write. The node is not at fault: ask the site to correct "
        "ENROOT_RUNTIME_PATH in enroot.conf.",
    ),
    Signature(
        "bad_argument",
        r"error while creating mount source path.*permission denied",
        "Docker's daemon may not enter a folder above this mount, as on NFS with root_squash. Give each of them "
        "`chmod o+x`, or move the workdir or the mount.",
    ),
    Signature(
        "bad_argument",
        r"enroot-mount: failed to mount|error mounting .* to rootfs|statfs .*: no such file|mount source .*n't exist"
        r"|error while creating mount source path|bind source path does not exist"
        r"|while mounting .*(doesn't|does not) exist",
        "Check the cluster's mounts.",
    ),
    Signature(
        "node_failure",
        r"Cannot connect to the Docker daemon|failed to connect to the docker API|could not select device driver"
        r"|nvidia-container-cli: (initialization|driver|device|detection) error|Command not found: nvidia-container-cli"
        r"|[Ff]ailed to create user namespace|OCI runtime create failed.*cgroup",
        _BROKEN_RUNTIME,
        blames_node=True,
    ),
    Signature(
        "image",
        r"pyxis: couldn't start container",
        "The container did not start, and it is not known whether the image or the node is at fault. Read the log.",
        vague=True,
    ),
    Signature("image", r"manifest unknown|manifest for .* not found|pull access denied|no matching manifest for"),
    Signature("image", r"[Ee]xec format error|URL .* returned error code: 40[14]"),
    Signature("image", r"pyxis: failed to import", vague=True),
    Signature("image", r"pyxis: (child \d+ failed|container start failed|printing )|spank[: ]", echo=True),
    Signature("image", r": (command )?not found", exit_code=127),
    Signature("image", r"ModuleNotFoundError: |ImportError: |: No module named|error while loading shared libraries"),
    Signature("image", r"no kernel image is available|invalid device function|hipErrorNoBinaryForGpu", _WRONG_BUILD),
    Signature("image", r"CUDA driver version is insufficient|driver on your system is too old", _WRONG_BUILD),
    Signature("image", r"Error 80[34]: |PTX was compiled with an unsupported toolchain", _WRONG_BUILD),
    Signature("image", r"Ninja build failed|ninja: build stopped|Error building extension", vague=True),
    Signature("image", r"Failed to find C compiler|undefined symbol: |cannot open shared object|GLIBC\w*_[\d.]+' not"),
    # Drivers
    Signature(
        "node_failure",
        r"uncorrectable (ECC|NVLink) error|GPU has fallen off the bus|Unable to determine the device handle for GPU"
        r"|Error 802: system not yet initialized|Driver/library version mismatch",
        "A GPU of the node, or its driver, is broken. A rerun avoids the node.",
        blames_node=True,
    ),
    Signature("out_of_memory", r"CUDA-capable device\(s\) is/are busy or unavailable", GPU_IS_TAKEN),
    Signature(
        "image",
        r"No (CUDA|HIP) GPUs are available|no (CUDA|ROCm)-capable device|Found no NVIDIA driver|NVMLError_(Lib|Driver)"
        r"|error from (cuda|hip)GetDeviceCount|CUDA driver initialization failed|Failed to initialize NVML",
        "The engine sees no GPU. Check that the image is for this vendor, and that the runtime passes the GPUs in.",
    ),
    # The statuses that communication libraries return once they have logged a reason, or have lost a peer
    Signature("fabric", r"(?i:no (active )?rdma devices?)", "Check the RDMA devices with ibv_devinfo on the node."),
    Signature("fabric", r"transport retry counter exceeded", _PEER_SILENT, transfer=True),
    Signature("fabric", r"NIXL_ERR_REMOTE_DISCONNECT", transfer=True, echo=True),
    Signature("fabric", r"NCCL error.*(unhandled \w+ error|internal error|invalid usage)", _NCCL_STATUS, vague=True),
    Signature("fabric", r"DistNetworkError: .*timed out|DistStoreError: Timed out", vague=True),
    Signature(
        "fabric",
        r"nccl(System|Remote|Internal|UnhandledCuda)Error|ncclInvalidUsage|NCCL error.*remote process exited",
        echo=True,
    ),
    # Crashes, stalls, and the errors that follow from them
    Signature(
        "server_crash",
        r"[Aa]ddress already in use|EADDRINUSE|port .{0,40}is not available",
        "Another process took the port. Rerun.",
        port_in_use=True,
    ),
    Signature(
        "server_crash",
        r"Too many open files|can't start new thread|(pthread_create|fork).*Resource temporarily unavailable",
        "A limit on open files or on threads was reached. Check `ulimit -n -u` in the job and in the container.",
    ),
    Signature("server_crash", r"illegal (memory access|instruction was)|device-side assert triggered"),
    Signature("server_crash", r"block: \[[\d,]+\], thread: \[[\d,]+\] Assertion"),
    Signature("server_crash", r"Memory access fault by GPU|HSA_STATUS_ERROR|HW Exception by GPU", ends=True),
    # glibc prints one line before it aborts the program.
    Signature("server_crash", r"\b(free|[mc]alloc\w*|realloc|munmap_chunk)\(\): \w|double free or corr", ends=True),
    Signature("server_crash", r"corrupted (double-linked|size vs)|\*\*\* (stack smashing|buffer overflow)", ends=True),
    Signature(
        "server_crash",
        r"Fatal Python error|Segmentation fault|Segfault encountered|Bus error|Illegal instruction"
        r"|terminate called|Caught signal \d+",
        vague=True,
        ends=True,
    ),
    Signature("server_crash", r"panicked at", vague=True),
    # An error that points to an earlier one is an echo in any program.
    Signature("server_crash", r"See (stack trace|root cause)|due to a previous error|might be incorrect", echo=True),
    Signature("stall", r"Watchdog (caught collective operation )?timeout|watchdog got stuck", vague=True, ends=True),
    Signature("server_crash", r"Connection (reset|closed) by|died unexpectedly|Broken ?[Pp]ipe|EOFError", echo=True),
    Signature("server_crash", r"ChildFailedError|CancelledError|srun: error: \S+ tasks? [\d,-]+: ", echo=True),
    Signature("server_crash", r"EngineDeadError|Error: cancelled|ActorDiedError|KeyboardInterrupt", echo=True),
    Signature("server_crash", r"Process(Raised|Exited)Exception|BrokenProcessPool|ExceptionGroup", echo=True),
    Signature("server_crash", r"ZMQError\W+(Operation not supported|Socket operation)|ContextTerminated", echo=True),
    # pydantic's heading comes last, as its reason may be any of the above.
    Signature("bad_argument", INVALID_CONFIG),
)

COMPILING = [r"start build \[\w+\]", r"finish build \[\w+\]", r"Loading JIT ops"]
"""The lines that AITER and FlashInfer, which several engines use, print when they compile a kernel."""
