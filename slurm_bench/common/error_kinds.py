"""Explain each kind of error and each code of a warning. docs/reference/errors.md is generated from these tables."""

from dataclasses import dataclass

from slurm_bench.contract.results import ErrorKind, WarningCode


@dataclass(frozen=True)
class Explanation:
    """What one kind of error means, and what the user can do about it."""

    meaning: str
    hint: str
    """The advice that ends an error's message, unless the cause is known and has advice of its own."""
    more_advice: str = ""
    """Advice that only the reference shows, after the hint."""


ERROR_KINDS: dict[ErrorKind, Explanation] = {
    "out_of_memory": Explanation(
        "A GPU or the host ran out of memory, or a request does not fit the KV cache.",
        "If the weights were still loading, give the worker more GPUs. Otherwise lower mem-fraction-static or "
        "gpu-memory-utilization, or the batch size.",
        "If the KV cache is too small, raise that fraction instead. If the host ran out, raise the cluster's "
        "`memory_gb_per_gpu`.",
    ),
    "bad_argument": Explanation(
        "The engine refused a flag, prefill and decode have settings that disagree, a `setup` line failed, a "
        "mount is missing, or the site forbids `sudo` or root.",
        "Correct or remove the setting. `slurm-bench doctor --deep RECIPE` checks flags against the image.",
    ),
    "image": Explanation(
        "The image could not be fetched, is for another architecture or driver, or lacks the program.",
        "Check the image's name, tag and architecture, and that it holds the program.",
        "`slurm-bench doctor RECIPE` checks the tag and the architecture.",
    ),
    "model": Explanation(
        "The model was not found, is gated, or is not supported by the engine.",
        "Check the model's name or path, the cluster's mounts and models, and HF_TOKEN for a gated one.",
        "The job gets the token if the cluster file has `secrets: [HF_TOKEN]`.",
    ),
    "fabric": Explanation(
        "No RDMA device is active, the nodes cannot reach each other, or a KV transfer or a collective failed.",
        "Check the RDMA devices with ibv_devinfo, or set fabric and interface in the cluster file.",
    ),
    "startup_timeout": Explanation(
        "The start hung, or reached its time limit before the servers answered a request.",
        "Read the log. If it was still loading, set timeouts.startup above the time that the start had taken.",
        "For a hang, read which ranks are behind. See docs/topics/startup.md#a-start-that-hangs.",
    ),
    "server_crash": Explanation(
        "A worker, a service or the router exited, or reported a fatal error.",
        "Read the log, and the job's diagnostics folder.",
    ),
    "stall": Explanation(
        "Requests were in flight, and no token arrived for `timeouts.stall`. The error names the router if it has "
        "stopped responding, and otherwise a worker.",
        "Read the job's diagnostics folder. If a prefill really takes this long, raise timeouts.stall.",
    ),
    "client": Explanation(
        "The client failed or froze, left records that are unreadable or impossible, never reached half the "
        "concurrency, or rejected its own run.",
        "Read the client's log.",
        "It is `logs/client-0.log`.",
    ),
    "token_mismatch": Explanation(
        "The server's token counts differ from the lengths that were requested, or responses had no tokens.",
        "Check that the server honours ignore_eos and the lengths, or widen load.tolerance.",
        "In a disaggregated deployment, also check that the KV transfer works.",
    ),
    "request_errors": Explanation(
        "More requests failed than `load.tolerance` allows, or a healthy router refused a real request.",
        "Read requests.jsonl and the servers' logs.",
    ),
    "kv_transfer": Explanation(
        "The decode workers computed the prompts themselves, although no KV transfer was seen to fail.",
        "Read the decode workers' and the router's logs, and check kv-transfer-config and the fabric.",
    ),
    "cache_hits": Explanation(
        "Synthetic prompts hit the prefix cache more often than their shared prefix explains, which flatters the "
        "metrics.",
        "Check that the client repeats no prompt, or turn the engine's prefix cache off.",
    ),
    "disturbed": Explanation(
        "The point was measured twice, and both measurements were disturbed. The message names the causes. See "
        "docs/methods/measuring.md#disturbed-points.",
        "Rerun it.",
        "First remove the cause.",
    ),
    "accuracy": Explanation(
        "The accuracy score is below `accuracy.min`, or there is no score.",
        "Read the samples in the job's accuracy folder.",
        "The folder is `jobs/JOB/accuracy/`.",
    ),
    "profile": Explanation(
        "A worker refused to record a profile, wrote no trace with a kernel in it, or took too long to write the "
        "trace.",
        "Read the worker's log. `slurm-bench doctor --deep RECIPE` looks for the profiler in the image.",
        "If the trace was empty or late, send more requests or raise `profile.timeout`.",
    ),
    "limit": Explanation(
        "A search found no load that meets its SLO.",
        "Loosen the limit or lower the search's min, or try a deployment with more GPUs.",
        "A plain `rerun` leaves such a search out.",
    ),
    "time_limit": Explanation(
        "The job reached its time limit.",
        "Rerun the unfinished points, or raise timeouts.job.",
    ),
    "preempted": Explanation(
        "Slurm took the nodes for another job.",
        "Rerun the unfinished points, or set retries.",
    ),
    "node_failure": Explanation(
        "A node died, the job's agent on it was killed, or its GPU or container runtime is broken.",
        "A rerun avoids the node.",
        "That needs evidence against the node. See docs/topics/reruns.md#which-nodes-a-rerun-avoids.",
    ),
    "disk_full": Explanation(
        "A disk or a quota is full.",
        "Free some space, then rerun.",
        "The rerun avoids a node whose own disk is full.",
    ),
    "disk_failure": Explanation(
        "The workdir's file system gave errors, or did not respond, for longer than a job waits. See "
        "docs/topics/troubleshooting.md#outages.",
        "Rerun once the file system works again.",
    ),
    "slurm": Explanation(
        "Slurm's controller did not respond for an hour, while the job needed it to start or end a step.",
        "Rerun once Slurm works again.",
    ),
    "moved": Explanation(
        "The run's folder was moved or deleted before its job ended.",
        "Rerun the unfinished points. Move a run only once its jobs have ended.",
    ),
    "cancelled": Explanation(
        "The point was ended by `slurm-bench cancel`, by `scancel` or by fail-fast.",
        "Rerun it when you want it.",
    ),
    "unknown": Explanation(
        "The job's main process was killed or never started, or a result file is damaged.",
        "Read the job's slurm.log.",
        "`slurm-bench fetch` restores a damaged file that the cluster still has.",
    ),
}
WARNING_CODES: dict[WarningCode, str] = {
    "settings": "A setting of the recipe or the cluster limits what the result shows.",
    "provenance": (
        "What ran may be hard to reproduce: a mount has uncommitted changes, another commit of the model was loaded, "
        "or the image is one of your own."
    ),
    "timing": "Chunks did not arrive as their tokens were generated, for example because a proxy buffers responses.",
    "load": "The load was not sent or counted quite as requested. For example, the concurrency was not held.",
    "overloaded": "The servers did not keep up with the load's `rate`. See docs/methods/measuring.md#at-a-rate.",
    "front_end": (
        "A front end (router process) limits the result, or lacks CPUs. "
        "See docs/topics/deployments.md#several-front-ends-and-a-head-node."
    ),
    "few_requests": "The sample is too small for p90 and p99, or for a confidence interval.",
    "failures": "Some requests, KV transfers or server starts failed.",
    "remeasured": "The point was measured again after a disturbance or an outage.",
    "accuracy": "The accuracy task was skipped in a rehearsal, or gave no score and has no `min`.",
    "profile": "The profile may not show a steady state, because the load was short or the warm-up was recorded.",
    "other": (
        "Anything else, such as a check of the GPUs that failed without stopping the job. Warnings in runs of "
        "formats 1 to 5 also have this code."
    ),
}
