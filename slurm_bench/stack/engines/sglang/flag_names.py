"""This module lists the long flags of SGLang's server, from the parsers of SGLang 0.5.12 and 1.0.1.

A `--no-` form is left out where the flag itself is listed. `scripts/check-flags` holds the list to those parsers.
"""

OLDEST = (0, 5, 12)
"""The earliest release that the list covers."""
NEWEST = (1, 0)
"""The latest series of releases that the list covers."""
_NAMES = """
    abort-on-priority-when-disabled admin-api-key allow-auto-truncate allow-local-media-files
    allow-private-media-hosts allowed-local-media-paths allowed-media-domains api-key asr-max-buffer-seconds
    asr-max-concurrent-sessions attention-backend attention-context-parallel-size attention-data-parallel-size
    attn-cp-size attn-dp-size base-gpu-id batch-notify-size bf16-gemm-backend boundary-reduction
    bucket-e2e-request-latency bucket-inter-token-latency bucket-time-to-first-token c128-page-size chat-template
    checkpoint-engine-wait-weights-before-ready checkpoint-prepare-on-startup chunked-prefill-size
    collect-tokens-histogram completion-template config constrained-json-disable-any-whitespace
    constrained-json-max-whitespace-cnt constrained-json-whitespace-pattern context-bucket context-length cp-kv-layout
    cp-strategy cpu-offload-gb crash-dump-folder cuda-graph-backend-decode cuda-graph-backend-prefill cuda-graph-bs
    cuda-graph-bs-decode cuda-graph-bs-prefill cuda-graph-config cuda-graph-max-bs cuda-graph-max-bs-decode
    cuda-graph-max-bs-prefill cuda-graph-max-seq-len-prefill cuda-graph-persistence cuda-graph-persistence-config
    cuda-graph-prefill-max-context custom-sigquit-handler custom-weight-loader data-parallel-size dcp-comm-backend
    dcp-replicate-q-proj dcp-size debug-cuda-graph debug-tensor-dump-inject debug-tensor-dump-input-file
    debug-tensor-dump-layers debug-tensor-dump-output-folder decode-attention-backend decode-context-parallel-size
    decode-log-interval decoupled-spec-bind-endpoint decoupled-spec-connect-endpoints decoupled-spec-rank
    decoupled-spec-role decrypted-config-file decrypted-draft-config-file deepep-config deepep-dispatcher-output-dtype
    deepep-mode deepep-v2-mode default-chat-template-kwargs default-priority-value delete-ckpt-after-loading
    dense-dwdp-size detokenizer-worker-num device device-lora-eviction-policy disable-aiter-allreduce-fusion-in-decode
    disable-aiter-allreduce-fusion-in-prefill disable-attn-tp-gather disable-chunked-prefix-cache disable-cuda-graph
    disable-cuda-graph-padding disable-custom-all-reduce disable-decode-cuda-graph disable-fast-image-processor
    disable-flashinfer-autotune disable-flashinfer-cutlass-moe-fp4-allgather disable-hybrid-swa-memory
    disable-multimodal disable-normalize-embedding disable-outlines-disk-cache disable-overlap-schedule
    disable-piecewise-cuda-graph disable-prefill-cuda-graph disable-priority-preemption disable-radix-cache
    disable-shared-experts-fusion disable-tokenizer-batch-decode disaggregation-bootstrap-port
    disaggregation-decode-allocation-policy disaggregation-decode-enable-offload-kvcache
    disaggregation-decode-enable-radix-cache disaggregation-decode-extra-slots
    disaggregation-decode-first-token-stream disaggregation-decode-host-receive-threshold
    disaggregation-decode-polling-interval disaggregation-decode-radix-cache-prompt-only
    disaggregation-decode-retraction-backup disaggregation-enable-kv-checksum disaggregation-ib-device
    disaggregation-max-top-logprobs-num disaggregation-mode disaggregation-transfer-backend dist-init-addr
    dist-timeout dllm-algorithm dllm-algorithm-config dllm-fdfo download-dir dp-size dsa-decode-backend
    dsa-paged-mqa-logits-backend dsa-prefill-backend dsa-topk-backend dsa-triton-union dsv4-attn-backend
    dsv4-prefill-backend dtype dwdp-size dynamic-batch-tokenizer-batch-size dynamic-batch-tokenizer-batch-timeout
    elastic-ep-backend elastic-ep-initial-size elastic-ep-join-mode elastic-ep-join-rank-offset elastic-ep-rejoin
    elastic-ep-retiree-lifecycle elastic-ep-reuse-cuda-graph elastic-ep-scale-timeout
    enable-adaptive-dispatch-to-encoder enable-aiter-allreduce-fusion enable-amd-monokernel
    enable-attn-tp-input-scattered enable-breakable-cuda-graph enable-broadcast-mm-inputs-process enable-cache-report
    enable-cp-decode-attn-tp enable-cudagraph-gc enable-custom-logit-processor enable-decoder-swa-bounded-replay
    enable-deepep-waterfill enable-deepseek-v4-fp4-indexer enable-dense-mlp-attn-tp enable-deterministic-inference
    enable-dp-attention enable-dp-attention-local-control-broadcast enable-dp-lm-head enable-draft-weights-cpu-backup
    enable-dsa-cache-layer-split enable-dsa-fp4-indexer enable-dsa-fused-indexer enable-dynamic-batch-tokenizer
    enable-dynamic-chunking enable-elastic-expert-backup enable-encoder-swa-bounded-replay enable-eplb
    enable-expert-distribution-metrics enable-flashindexer enable-flashinfer-allreduce-fusion
    enable-flashmla-prefill-token-packing enable-flexkv enable-forward-pass-metrics enable-fp32-lm-head
    enable-fp4-indexer enable-fused-moe-sum-all-reduce enable-fused-qk-norm-rope enable-hi-engram enable-hicache
    enable-hierarchical-cache enable-hisparse enable-http-worker-reuseport enable-http2 enable-int8-mamba-checkpoint
    enable-kv-cache-sharding enable-layernorm-sp enable-layerwise-nvtx-marker enable-lean-attention
    enable-linear-replayssm enable-linear-replayssm-spec enable-linker-mla-dedup enable-lmcache enable-lora
    enable-lora-overlap-loading enable-mamba-cache-stochastic-rounding enable-megamoe-for-layernorm-sp
    enable-memory-saver enable-metrics enable-metrics-for-all-schedulers enable-mfu-metrics enable-mis
    enable-mixed-chunk enable-mm-global-cache enable-mscclpp enable-multi-layer-eagle enable-multimodal
    enable-nan-detection enable-nccl-nvls enable-nsa-prefill-context-parallel enable-nvidia-megakernel
    enable-p2p-check enable-page-major-kv-layout enable-paged-experts enable-pd-role-switch enable-pdmux
    enable-piecewise-cuda-graph enable-precise-embedding-interpolation enable-prefill-context-parallel
    enable-prefill-cp enable-prefill-delayer enable-prefill-weight-versions enable-prefix-mm-cache
    enable-priority-scheduling enable-profile-cuda-graph enable-quant-communications enable-request-time-stats-logging
    enable-response-store enable-return-aux-hidden-states enable-return-hidden-states enable-return-indexer-topk
    enable-return-routed-experts enable-rocm-allreduce-fusion enable-scattered-sconv enable-session-radix-cache
    enable-shared-experts-attn-tp enable-single-batch-overlap enable-ssl-refresh enable-streaming-session
    enable-strict-thinking enable-symm-mem enable-tf32-matmul enable-token-space-processor
    enable-tokenizer-batch-encode enable-torch-compile enable-torch-compile-debug-mode enable-torch-symm-mem
    enable-tp-lm-head-all-to-all enable-trace enable-two-batch-overlap enable-uniboost-gamma-ada
    enable-unified-cache-external-linker enable-unified-memory enable-w4a4-mxfp4-megamoe enable-waterfill
    enable-watermark enable-weights-cpu-backup encoder-bootstrap-port encoder-only encoder-register-urls
    encoder-transfer-backend encoder-urls enforce-disable-flashinfer-allreduce-fusion enforce-piecewise-cuda-graph
    enforce-shared-experts-fusion engine-info-bootstrap-port engram-config ep ep-dispatch-algorithm
    ep-num-redundant-experts ep-size eplb-algorithm eplb-min-rebalancing-utilization-threshold
    eplb-rebalance-layers-per-chunk eplb-rebalance-num-iterations expert-balancedness-report-mode
    expert-distribution-recorder-buffer-size expert-distribution-recorder-mode expert-parallel-size
    experts-shared-outer-loras export-metrics-to-file export-metrics-to-file-dir extra-metric-labels fastapi-root-path
    file-storage-path flashinfer-a2a-dispatch-type flashinfer-allreduce-fusion-backend flashinfer-autotune-skip-ops
    flashinfer-mla-disable-ragged flashinfer-mxfp4-moe-precision flexkv-config-file forward-hooks
    forward-pass-metrics-ipc-name forward-pass-metrics-worker-id fp4-gemm-backend fp8-gemm-backend fuseep-mode
    gated-launch-port gc-freeze-on-idle-secs gc-threshold gc-warning-threshold-secs generation-tokens-buckets
    gpu-id-step grammar-backend grpc-http-sidecar-port grpc-mode grpc-port grpc-response-timeout-secs help
    hf-chat-template-name hi-engram-config hicache-host-memory-fraction hicache-host-memory-mode hicache-io-backend
    hicache-mem-layout hicache-ratio hicache-size hicache-storage-backend hicache-storage-backend-extra-config
    hicache-storage-head-partition hicache-storage-key-scheme hicache-storage-layer-partition
    hicache-storage-prefetch-policy hicache-storage-prefetch-retry-max-attempts
    hicache-storage-prefetch-retry-poll-interval hicache-write-policy hierarchical-sparse-attention-extra-config
    hisparse-config host http2-initial-connection-window-size http2-max-concurrent-streams
    hybrid-cache-checkpoints-level hybrid-kvcache-ratio image-processor-backend incremental-streaming-output
    indexer-kv-cache-dtype init-expert-location inkling2-loop-num-passes inkling2-loop-share-cache
    inkling2-tool-call-author-name-mode int8-mamba-ckpt-size is-embedding json-model-override-args kda-dwdp-size
    keep-mm-feature-on-device kt-cpuinfer kt-max-deferred-experts-per-token kt-method kt-num-gpu-experts
    kt-threadpool-count kt-weight-path kv-cache-dtype kv-canary kv-canary-real-data kv-canary-sweep-interval
    kv-events-config language-model-only language-only layernorm-sp-min-tokens limit-mm-data-per-request
    linear-attn-backend linear-attn-decode-backend linear-attn-prefill-backend linear-attn-verify-backend
    linear-replayssm-cache-len lm-head-vp-size lmcache-config-file load-balance-method load-format
    load-publish-endpoint load-snapshot-publish-interval log-level log-level-http log-requests log-requests-format
    log-requests-level log-requests-target log-schedule-decisions lora-backend lora-drain-wait-threshold
    lora-eviction-policy lora-paths lora-strict-loading lora-target-modules lora-use-virtual-experts mamba-backend
    mamba-cache-philox-rounds mamba-full-memory-ratio mamba-max-states-per-path mamba-radix-cache-strategy
    mamba-scheduler-strategy mamba-ssm-dtype mamba-track-interval max-device-loras max-ep-size max-host-loras
    max-loaded-loras max-lora-chunk-size max-lora-rank max-loras-per-batch max-mamba-cache-size max-prefill-tokens
    max-queued-requests max-running-requests max-running-requests-cap max-total-tokens media-url-max-file-size-mb
    media-url-timeout mem-fraction-static min-free-slots-delay mlx-enable-sampling mm-attention-backend
    mm-enable-dp-encoder mm-feature-transport mm-global-cache-backend mm-io-worker-num mm-preprocess-cache-size-mb
    mm-process-config mm-processor-worker-num model model-checksum model-config-parser model-impl
    model-loader-extra-config model-path modelexpress-config modelopt-checkpoint-restore-path
    modelopt-checkpoint-save-path modelopt-export-path modelopt-quant moe-a2a-backend moe-ascend-ops-config
    moe-data-parallel-size moe-dense-tp-size moe-dp-size moe-runner-backend monokernel-backend mooncake-ib-device
    msprobe-dump-config nccl-init-addr nccl-port nnodes node-rank nsa-decode-backend nsa-prefill-backend
    nsa-prefill-cp-mode num-continuous-decode-steps num-reserved-decode-tokens numa-node offload-group-size
    offload-mode offload-num-in-group offload-prefetch-step optimistic-prefill-attempts otlp-service-name
    otlp-traces-endpoint page-size paged-experts-enable-disk paged-experts-host-memory-gb paged-experts-num-resident
    pdmux-config-path piecewise-cuda-graph-compiler piecewise-cuda-graph-max-tokens piecewise-cuda-graph-tokens
    pipeline-parallel-size ple-offload-backend ple-offload-dir ple-offload-embedding port pp-async-batch-depth
    pp-max-micro-batch-size pp-size pre-warm-nccl preferred-sampling-params prefill-attention-backend prefill-cp-mode
    prefill-decode-interval prefill-decode-interval-min-bs prefill-delayer-fill-ratio
    prefill-delayer-forward-passes-buckets prefill-delayer-kv-high-watermark prefill-delayer-max-delay-ms
    prefill-delayer-max-delay-passes prefill-delayer-mode prefill-delayer-queue-min-ratio prefill-delayer-stall-ticks
    prefill-delayer-token-usage-low-watermark prefill-delayer-ttft-ticks prefill-delayer-wait-seconds-buckets
    prefill-kv-cache-dequant-dtype prefill-max-requests prefill-only-disable-kv-cache prefill-round-robin-balance
    priority-scheduling-preemption-threshold prompt-tokens-buckets qsa-indexer-dtype quantization
    quantization-param-path quantize-and-serve radix-cache-backend radix-eviction-policy radix-eviction-policy-config
    random-seed reasoning-parser record-nolora-graph remote-instance-weight-loader-backend
    remote-instance-weight-loader-seed-instance-ip remote-instance-weight-loader-seed-instance-service-port
    remote-instance-weight-loader-send-weights-group-ports
    remote-instance-weight-loader-start-seed-via-transfer-engine retraction-policy return-aux-hidden-state-layer-ids
    return-hidden-states-mode return-input-ids return-output-ids revision rl-on-policy-target rl-quant-profile
    sampling-backend sampling-defaults sampling-mask-max-tokens schedule-conservativeness
    schedule-low-priority-values-first schedule-policy scheduler-recv-interval served-model-name
    shared-experts-dwdp-size shared-experts-tp-size shortest-prefill-aging-factor show-time-cost sidecar sidecar-args
    skip-server-warmup skip-tokenizer-init sleep-on-idle sm-group-num soft-watchdog-timeout spec-trace-dir
    speculative-accept-threshold-acc speculative-accept-threshold-single speculative-adaptive
    speculative-adaptive-config speculative-algorithm speculative-attention-mode speculative-dflash-block-size
    speculative-dflash-draft-window-size speculative-dfly-block-size speculative-domino-candidate-pool-size
    speculative-draft-attention-backend speculative-draft-kv-cache-dtype speculative-draft-load-format
    speculative-draft-model speculative-draft-model-path speculative-draft-model-quantization
    speculative-draft-model-revision speculative-draft-sink-size speculative-draft-window-size
    speculative-dsa-topk-backend speculative-dspark-align-verify-tokens-to-graph-tier speculative-dspark-block-size
    speculative-dspark-confidence-sts-path speculative-dspark-lm-head-dtype speculative-dspark-sps-table-path
    speculative-eagle-topk speculative-enable-w4a4-mxfp4-megamoe speculative-moe-a2a-backend
    speculative-moe-runner-backend speculative-ngram-capacity speculative-ngram-external-corpus-max-tokens
    speculative-ngram-external-corpus-path speculative-ngram-external-sam-budget speculative-ngram-match-type
    speculative-ngram-max-bfs-breadth speculative-ngram-max-trie-depth speculative-ngram-min-bfs-breadth
    speculative-num-draft-tokens speculative-num-steps speculative-skip-dp-mlp-sync speculative-token-map
    speculative-use-block-verification speculative-use-rejection-sampling ssl-ca-certs ssl-certfile ssl-keyfile
    ssl-keyfile-password startup-weight-load-mode stream-interval stream-output stream-response-default-include-usage
    strip-thinking-cache swa-full-tokens-ratio swa-prefix-tails tbo-token-distribution-threshold tensor-parallel-size
    tokenizer-backend tokenizer-metrics-allowed-custom-labels tokenizer-metrics-custom-labels-header tokenizer-mode
    tokenizer-path tokenizer-worker-num tool-call-parser tool-server torch-compile-max-bs torchao-config tp-size
    trace-modules training-free-loop triton-attention-num-kv-splits triton-attention-reduce-in-fp32
    triton-attention-split-tile-size trust-mm-content-hashes trust-remote-code trust-request-chat-template
    uniboost-gamma unified-cache-external-linker-backend unified-cache-external-linker-config uno-lora-path
    uocr-doc-page-window uocr-doc-split uocr-max-page-tokens use-ray uvicorn-access-log-exclude-prefixes warmups
    watchdog-timeout watermark-algorithm watermark-config weight-cache-mode weight-cache-socket weight-cache-timeout
    weight-cache-transport weight-loader-disable-mmap weight-loader-drop-cache-after-load
    weight-loader-prefetch-checkpoints weight-loader-prefetch-num-threads weight-version
"""
NAMES = frozenset(_NAMES.split())
