Big-Model:
  base_flags: "--kv-cache-dtype fp8_e4m3 --note '$(touch pwned)' --disaggregation-transfer-backend mori"
  mtp_flags: "--speculative-algorithm NEXTN"
  dp_flags: "--enable-dp-attention"
  ep_flags: "--moe-a2a-backend mori"
  prefill:
    dp: {chunked_prefill_size: "MORI_MAX_DISPATCH_TOKENS_PREFILL * PREFILL_TP_SIZE", cuda_graph_bs: "1 2"}
  decode:
    mem_fraction_static: 0.85
    dp: {cuda_graph_bs_range: "1-16"}
