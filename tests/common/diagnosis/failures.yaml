# How engines, their libraries and container runtimes fail. Each log is a short reconstruction around the program's own
# error line. `from` names the report that it follows; the others follow the program's source or manual.
# `frame` wraps the log as that engine does when it dies. `kind: unknown` must quote the line, and claim no cause.
# `advice` is a part of the hint.

# Memory
- {from: vLLM 20305, frame: vllm, kind: out_of_memory, says: Free memory on device,
   log: "ValueError: Free memory on device (31.44/47.38 GiB) on startup is less than desired GPU memory utilization (0.95, 45.01 GiB)."}
- {from: vLLM 17979, frame: vllm, kind: out_of_memory, says: No available memory,
   log: "ValueError: No available memory for the cache blocks. Try increasing `gpu_memory_utilization`."}
- {frame: vllm, kind: out_of_memory, says: memory profiling,
   log: "AssertionError: Error in memory profiling. Initial free memory 70.1 GiB, current free memory 72.3 GiB."}
- {from: SGLang 5285, frame: sglang, kind: out_of_memory, says: CUDA out of memory,
   log: "Exception: Capture cuda graph failed: CUDA out of memory. Tried to allocate 448.00 MiB.\nPossible solutions:\n1. set --mem-fraction-static to a smaller value"}
- {from: SGLang 4330, frame: sglang, kind: out_of_memory, says: leave no GPU memory,
   log: "ValueError: Loaded weights leave no GPU memory for the KV cache under --mem-fraction-static=0.7."}
- {from: SGLang 1533, frame: sglang, kind: out_of_memory, says: unbalanced,
   log: "ValueError: The memory capacity is unbalanced. Some GPUs may be occupied by other processes."}
- {frame: sglang, kind: out_of_memory, says: Prefill out of memory,
   log: "RuntimeError: Prefill out of memory. Try to lower your batch size."}
- {frame: sglang, kind: out_of_memory, says: host memory,
   log: "ValueError: Not enough host memory available. Requesting 400.00 GB but only have 180.00 GB free."}
- {frame: vllm, kind: out_of_memory, says: CUBLAS_STATUS_ALLOC_FAILED,
   log: "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"}
- from: SGLang 15235
  kind: out_of_memory
  says: "Exit code: -9"
  log: |
    [2026-01-01 10:05:00] Rank 0 scheduler is dead. Please check if there are relevant logs.
    [2026-01-01 10:05:02] Exit code: -9
    EOFError
- kind: out_of_memory
  says: "exit code: -9"
  log: |
    (EngineCore pid=2) ERROR 01-01 10:00:00 [multiproc_executor.py:406] Worker proc VllmWorker-3 died unexpectedly (exit code: -9), shutting down executor.
    (EngineCore pid=2) ERROR 01-01 10:00:01 [core.py:900] EngineCore encountered a fatal error.
    (EngineCore pid=2) ERROR 01-01 10:00:01 [core.py:900] RuntimeError: cancelled
- {kind: out_of_memory, says: oom_kill, code: 137,
   log: "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\nsrun: error: n1: task 0: Out Of Memory"}
- from: llm-d 352
  kind: out_of_memory
  says: /dev/shm
  before: "n1:12:40 [0] NCCL WARN Error while creating shared memory segment /dev/shm/nccl-Ab (size 33030528), error: No space left on device (28)\nn1:12:40 [0] NCCL INFO proxy.cc:1336 -> 2"
  frame: vllm
  log: "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)"

# Settings
- {from: vLLM 52435, frame: pydantic, kind: bad_argument, says: must be divisible,
   log: "Total number of attention heads (64) must be divisible by tensor parallel size (3)."}
- {frame: pydantic, kind: bad_argument, says: is smaller than,
   log: "max_num_batched_tokens (2048) is smaller than max_model_len (8192)."}
- {frame: pydantic, kind: bad_argument, says: a reason of a later release, log: "a reason of a later release."}
- {from: vLLM 5675, frame: vllm, kind: bad_argument, says: not aligned,
   log: "ValueError: The input size is not aligned with the quantized weight shape."}
- {from: vLLM 17569, frame: vllm, kind: bad_argument, says: block_n,
   log: "ValueError: The output_size of gate's and up's weight = 192 is not divisible by weight quantization block_n = 128."}
- {frame: sglang, kind: bad_argument, says: current GPU,
   log: "ValueError: The quantization method modelopt_fp4 is not supported for the current GPU."}
- {frame: sglang, kind: bad_argument, says: Page size mismatch,
   log: "RuntimeError: Page size mismatch: prefill server has page_size=1, but decode server has page_size=64."}
- {frame: sglang, kind: bad_argument, says: device ordinal, log: "RuntimeError: CUDA error: invalid device ordinal"}
- {kind: bad_argument, says: custom code,
   log: "ValueError: The repository org/m contains custom code which must be executed to correctly load the model."}
- {kind: bad_argument, says: --gone, code: 2, log: "usage: vllm [-h]\nvllm: error: unrecognized arguments: --gone"}

# Models
- {from: xorbitsai/inference 4561, frame: pydantic, kind: model, says: does not recognize,
   log: "The checkpoint has model type `qwen3_vl` but Transformers does not recognize this architecture."}
- {frame: vllm, kind: model, says: not initialized,
   log: "ValueError: Following weights were not initialized from checkpoint: {'lm_head.weight'}"}
- {frame: sglang, kind: model, says: any model weights, log: "RuntimeError: Cannot find any model weights with `/m`"}
- {frame: vllm, kind: model, says: deserializing,
   log: "safetensors_rust.SafetensorError: Error while deserializing header: MetadataIncompleteBuffer"}
- kind: model
  says: GatedRepoError
  log: |
    huggingface_hub.errors.GatedRepoError: 401 Client Error.

    The above exception was the direct cause of the following exception:

    OSError: You are trying to access a gated repo.

# Images
- {from: vLLM 2747, kind: image, says: undefined symbol, log: "ImportError: /opt/vllm/_C.so: undefined symbol: _ZN3c10"}
- {from: vLLM 31018, kind: image, says: libcudart,
   log: "ImportError: libcudart.so.12: cannot open shared object file: No such file or directory"}
- {kind: image, says: libnuma, log: "ImportError: \nlibnuma.so.1: cannot open shared object file"}
- {from: vLLM 17170, frame: vllm, kind: image, says: invalid device function, log: "RuntimeError: HIP error: invalid device function"}
- {from: gpustack 1254, frame: vllm, kind: image, says: Error 804,
   log: "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 804: forward compatibility was attempted on non supported HW"}
- {from: SGLang 5389, frame: sglang, kind: image, says: Ninja, log: "RuntimeError: Ninja build failed."}
- {kind: image, says: device type, log: "RuntimeError: Failed to infer device type, please set the environment variable"}
- {kind: image, says: "vllm: not found", code: 127, log: "sh: 1: vllm: not found"}
- {kind: image, says: No module named, log: "/usr/bin/python3: No module named sglang"}
- {from: pyxis 61, frame: pyxis, kind: image, says: failed to execute,
   log: "enroot-switchroot: failed to execute: /bin/bash: No such file or directory"}
- {from: pyxis 122, frame: pyxis, kind: image, says: ldcache, log: "nvidia-container-cli: ldcache error: process /sbin/ldconfig failed"}
- {frame: pyxis, kind: image, says: something new, log: "something new"}
- {frame: pyxis, kind: image, says: couldn't start container, log: "printing enroot log file:"}
- {kind: image, says: executable file, code: 127,
   log: 'docker: Error response from daemon: OCI runtime create failed: exec: "vllm": executable file not found in $PATH'}
- {kind: image, says: failed to import, log: "slurmstepd: error: pyxis: failed to import docker image"}

# The node's own, and what is not
- {from: pyxis 110, frame: pyxis, kind: node_failure, blames_node: true, says: nvidia-container-cli,
   log: "[ERROR] Command not found: nvidia-container-cli"}
- {from: huggingface_hub 4128, frame: vllm, kind: node_failure, blames_node: true, says: Error 802,
   log: "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"}
- {frame: sglang, kind: node_failure, blames_node: true, says: ECC, log: "RuntimeError: CUDA error: uncorrectable ECC error encountered"}
- {kind: disk_full, blames_node: true, says: /var/lib/docker, log: "docker: write /var/lib/docker/tmp/x: no space left on device."}
- {frame: vllm, kind: disk_full, says: quota, log: "OSError: [Errno 122] Disk quota exceeded: '/home/me/.cache/x'"}
- {frame: vllm, kind: disk_full, says: /lustre, log: "OSError: [Errno 28] No space left on device: '/lustre/me/tmp/x'"}

# The fabric
- {from: ROCm/mori PR 481, kind: fabric, says: RegisterRdmaMemoryRegion, code: -6,
   log: "[application] [error] RegisterRdmaMemoryRegion failed! errno:22 (Invalid argument)\nFatal Python error: Aborted"}
- {from: vLLM 16707, frame: vllm, kind: fabric, says: unhandled system error,
   log: "RuntimeError: NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)"}
- {from: SGLang 3226, frame: sglang, kind: fabric, says: connectFullMesh,
   log: "RuntimeError: Gloo connectFullMesh failed with [pair.cc:144] no error"}
- {from: vLLM 12526, frame: vllm, kind: fabric, says: clients joined,
   log: "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 8/16 clients joined."}
- {from: SGLang 7450, kind: fabric, says: ibv_modify_qp, code: 255,
   log: "ibrc.cpp:418: non-zero status: 110 ibv_modify_qp failed\n[2026-01-01 10:00:01] Received sigquit from a child process."}
- {from: nixl 1614, frame: vllm, kind: fabric, says: NIXL_ERR_BACKEND, log: "nixl._bindings.nixlBackendError: NIXL_ERR_BACKEND"}
- {from: SGLang 7338, kind: fabric, says: Decode transfer failed,
   log: "[2026-01-01 10:00:00 TP0] Decode transfer failed for request rank=0 with exception KVTransferError(bootstrap_room=5)"}

# Time
- {from: vLLM 35547, kind: startup_timeout, says: Waited 600s,
   log: "(ApiServer_5 pid=15) TimeoutError: Timed out waiting for engine core processes to start. Waited 600s"}
- {from: vLLM 17965, frame: vllm, kind: stall, says: RPC call, log: "TimeoutError: RPC call to execute_model timed out."}
- {from: SGLang 7783, kind: stall, says: watchdog timeout, code: -9,
   log: "[2026-01-01 10:00:00 TP0] Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)\n[2026-01-01 10:00:01] Received sigquit from a child process."}
- {from: vLLM 9321, kind: stall, says: collective operation, code: -6,
   log: "[rank3]:[E1012 ProcessGroupNCCL.cpp:607] [Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2)\nFatal Python error: Aborted"}

# Crashes
- {from: SGLang 3713, frame: sglang, kind: server_crash, says: illegal memory,
   log: "RuntimeError: CUDA error: an illegal memory access was encountered\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."}
- {kind: server_crash, says: Memory access fault, code: -6,
   log: "Memory access fault by GPU node-2 on address 0x7f. Reason: Unknown.\nINFO 01-01 10:00:01 Avg prompt throughput: 0.0\nFatal Python error: Aborted"}
- {from: vLLM 27138, frame: vllm, kind: model, says: KeyError, log: "KeyError: 'layers.0.mlp.experts.w2_weight'"}
- {from: SGLang 9706, frame: sglang, kind: unknown, says: invalid argument, log: "RuntimeError: invalid argument"}

# Errors that no signature has, whose kind comes from the component that reported them
- {kind: fabric, says: brand-new, advice: NCCL or RCCL, frame: vllm,
   log: "n1:7:9 [0] transport/p2p.cc:1 NCCL WARN a brand-new failure\nRuntimeError: NCCL error: unhandled cuda error"}
- {kind: fabric, says: no queue pair, advice: Mooncake,
   log: "E0101 10:00:00.000001 7 rdma_endpoint.cpp:1] no queue pair: Cannot allocate memory [12]"}
- {kind: fabric, says: odd state, advice: UCX, log: "[1.5] [n1:7:0] rc_ep.c:1 UCX  ERROR odd state\nE0101 10:00:00.000001 7 nixl_agent.cpp:1] no backend"}
- {kind: fabric, says: lanes, advice: UCX, code: -6, log: "[n1:7:0:7]  wireup.c:1 Assertion `lanes > 0' failed"}
- {kind: fabric, says: peer's id, advice: NIXL, frame: vllm, log: "RuntimeError: NIXL got another peer's id"}
- {kind: fabric, says: short header, advice: MoRI, log: "[io] [error] short header"}
- {kind: fabric, says: "heap.cpp", advice: NVSHMEM, code: 255,
   log: "/nvshmem/heap.cpp:1: non-zero status: 2\n[/nvshmem/barrier.cpp:1] cuda failed with an illegal memory access"}
- {kind: fabric, says: MPI error, code: -6, log: "terminate called after throwing an instance of 'TllmException'\n  what():  Failed: MPI error 6"}
- {kind: fabric, says: etcd, code: 101, log: "thread 'main' panicked at src/kv.rs:1:1:\nno answer from etcd"}
- {kind: fabric, says: No route, frame: sglang, log: "OSError: [Errno 113] No route to host"}
- {kind: image, says: odd layer, advice: container runtime, code: 125, log: "Error: odd layer in the store"}
- {kind: model, says: "502", log: "HTTPError: 502 Bad Gateway for url: https://huggingface.co/org/m"}
- {kind: model, says: Consistency, log: "OSError: Consistency check failed: too short\nm.safetensors:  43%|####  | 4G/9G"}
- {kind: bad_argument, says: odd backend, frame: sglang, log: "AssertionError: The odd backend requires a page size of 1."}
- {kind: bad_argument, says: nvl_chunk, advice: DeepEP, frame: sglang,
   log: "RuntimeError: Failed: Assertion error /src/kernels/internode.cu:1 'nvl_chunk > 0'"}
- kind: image
  says: needs a revision
  advice: while it was imported
  log: |
    Traceback (most recent call last):
      File "/usr/bin/vllm", line 1, in <module>
      File "/usr/lib/python3/site-packages/kernels/hub.py", line 1, in <module>
    ValueError: needs a revision
- kind: unknown
  says: not from an import
  log: |
    Traceback (most recent call last):
      File "<frozen runpy>", line 1, in _run_code
      File "/usr/lib/python3/site-packages/sglang/launch_server.py", line 1, in <module>
    RuntimeError: not from an import
- kind: stall
  says: TimeoutError
  log: |
    Traceback (most recent call last):
      File "shm_broadcast.py", line 1, in acquire_read
    TimeoutError

# The words of a refusal, where no setting was refused
- {kind: unknown, says: leak, frame: sglang, log: "ValueError: leak detected! self.max_total_num_tokens=8"}
- {kind: unknown, says: Errno 95, log: "OSError: [Errno 95] Operation not supported"}
- kind: unknown
  says: contiguous
  log: |
    Traceback (most recent call last):
      File "llama.py", line 1, in forward
    ValueError: q must be contiguous

# The first reason, and not what follows from it
- {kind: server_crash, says: index < size, frame: sglang, log: "RuntimeError: CUDA error: device-side assert triggered",
   before: "Indexing.cu:1: select: block: [0,0,0], thread: [1,0,0] Assertion `index < size` failed."}
- {kind: server_crash, says: invalid pointer, log: "free(): invalid pointer\nRuntimeError: Engine core initialization failed. See root cause above."}
- {kind: server_crash, says: all_reduce.cuh, log: "Failed: Cuda error all_reduce.cuh:1 'invalid argument'\nzmq.error.ZMQError: Operation not supported"}
- {kind: image, says: no cgroup, code: 255,
   log: "ERROR   [U=1,P=2] container cleanup failed: no instance\nFATAL   [U=1,P=2] container creation failed: no cgroup"}
- {kind: fabric, says: nvshmem, log: "torch.multiprocessing.spawn.ProcessRaisedException: \n\nRuntimeError: nvshmem is not ready"}

# What a site's setup leads to
- {frame: sglang, kind: bad_argument, says: not eligible, advice: SGLANG_SET_CPU_AFFINITY=0,
   log: "ValueError: CPU number 64 is not eligible; choose between [0, 1]"}
- {kind: bad_argument, says: ROCR_VISIBLE_DEVICES, advice: Ray needs HIP_VISIBLE_DEVICES,
   log: "RuntimeError: Please use HIP_VISIBLE_DEVICES instead of ROCR_VISIBLE_DEVICES"}
- {kind: model, says: vocab file, advice: TIKTOKEN_ENCODINGS_BASE,
   log: "openai_harmony.HarmonyError: error downloading or loading vocab file: failed to download or load vocab file"}
- {frame: pyxis, kind: bad_argument, says: /run/enroot, advice: ENROOT_RUNTIME_PATH,
   log: "mkdir: cannot create directory '/run/enroot': Permission denied"}
- {kind: bad_argument, says: mount source path, advice: root_squash, code: 125,
   log: "docker: Error response from daemon: error while creating mount source path '/home/me/w': mkdir /home/me/w: permission denied."}
- {frame: pyxis, kind: image, says: whiteout, advice: TMPDIR,
   log: "enroot-aufs2ovlfs: failed to create ovlfs whiteout: /scratch/e/1/x: Operation not permitted"}
- {kind: out_of_memory, says: squashfs, advice: prefetch_options, code: 255,
   log: "FATAL:   While performing build: while creating squashfs: create command failed: signal: killed"}
- {kind: bad_argument, says: container-image, advice: pyxis, log: "srun: unrecognized option '--container-image=i.sqsh'"}
- {kind: node_failure, blames_node: true, says: runc, code: 125, log: 'Error: exec: "runc": executable file not found in $PATH'}
- {frame: pyxis, kind: image, says: too short,
   log: "nvidia-container-cli: initialization error: load library failed: /data/c/usr/lib/libnvidia-ml.so.1: file too short"}
- {kind: server_crash, says: open files, advice: ulimit, frame: vllm, log: "OSError: [Errno 24] Too many open files"}

# What the server outlived, or only quoted, is not the cause.
- from: vLLM 20559
  before: "ERROR 01-01 09:59:00 [repo_utils.py:47] Error retrieving safetensors: Repo id must be in the form 'name', retrying 1 of 2"
  frame: vllm
  kind: out_of_memory
  says: KV cache is needed
  log: "ValueError: 4.54 GiB KV cache is needed, which is larger than the available KV cache memory (1.71 GiB)."
- {before: "sh: 1: lspci: not found", kind: unknown, says: KeyError, log: "KeyError: 'rope'"}
- {before: "torch.OutOfMemoryError: CUDA out of memory.\nINFO 01-01 10:00:00 Autotuning ends", kind: unknown, says: KeyError, log: "KeyError: 'rope'"}
- {before: "[2026-01-01 10:00:00 TP0] Decode transfer failed for request rank=0\n[2026-01-01 10:00:01 TP0] Decode batch, #running-req: 3",
   frame: sglang, kind: unknown, says: IndexError, log: "IndexError: list index out of range"}
- kind: unknown
  says: NameError
  log: |
    Traceback (most recent call last):
      File "kv_cache_utils.py", line 7, in check
        raise ValueError("No available memory for the cache blocks. " + hint)
    NameError: name 'hint' is not defined
- {before: "ModuleNotFoundError: No module named 'flash_attn'\nusing another backend", kind: unknown, says: KeyError, log: "KeyError: 'rope'"}
- {kind: model, says: Too Many Requests, advice: was busy, frame: vllm,
   log: "huggingface_hub.errors.HfHubHTTPError: 429 Client Error: Too Many Requests for url: https://huggingface.co/api/models/a/b"}
