from pathlib import Path

import pytest

import slurm_bench as sb
from slurm_bench.common import files
from slurm_bench.contract.memory.logged import LoggedMemory, MemoryRecord
from tests.helpers.memory import observed
from tests.helpers.memory.models import (
    DEEPSEEK,
    DEEPSEEK_BYTES,
    GIB,
    GPT_OSS,
    LLAMA_8B,
    LLAMA_70B,
    QWEN_HYBRID,
    SGLANG,
    fit,
    flags,
    layout,
    recipe,
)

H200, MI355X = {"deployment.hardware": "h200"}, {"deployment.hardware": "mi355x"}
SHORT = flags(max_model_len=8192)
EIGHT_GIB = flags(kv_cache_memory_bytes="8G", max_model_len=8192)
SPARSE = DEEPSEEK | {"model_type": "deepseek_v32", "index_head_dim": 128, "index_n_heads": 64}


def test_the_targets_hold_on_what_real_engines_logged(tmp_path):
    assert observed.missed_targets([observed.judge(row, tmp_path) for row in observed.ROWS]) == []


@pytest.mark.parametrize(
    ("config", "changes", "token_bytes"),
    [
        (LLAMA_8B, [], 32 * 8 * 256 * 2),
        (LLAMA_8B, [flags(kv_cache_dtype="fp8")], 32 * 8 * 256),
        (LLAMA_8B, [layout(tp=4)], 32 * 2 * 256 * 2),
        (LLAMA_8B, [layout(tp=16)], 32 * 1 * 256 * 2),
        (LLAMA_8B, [layout(dp=4)], 32 * 8 * 256 * 2),
        (LLAMA_8B, [layout(pp=2)], 16 * 8 * 256 * 2),
        (DEEPSEEK, [layout(tp=8)], 61 * 576 * 2),
        (DEEPSEEK, [layout(tp=8), flags(decode_context_parallel_size=8)], 61 * 576 * 2 / 8),
        (DEEPSEEK, [layout(tp=8), flags(speculative_config={"method": "mtp"})], 62 * 576 * 2),
        (SPARSE, [layout(tp=8), flags(kv_cache_dtype="fp8")], 61 * (656 + 132)),
    ],
)
def test_a_token_takes_what_its_heads_and_layers_on_one_gpu_take(config, changes, token_bytes):
    assert fit(config, H200, EIGHT_GIB, *changes).kv_tokens == pytest.approx(8 * GIB / token_bytes, abs=16)


def test_the_requests_are_of_one_rank_and_the_concurrency_of_all_workers():
    role = fit(LLAMA_8B, EIGHT_GIB, layout(dp=2, count=3), {"load.concurrency": [128, 256, 512]})
    assert (role.kv_tokens, role.max_requests, role.max_concurrency) == (65536, 32, 192)
    assert role.concurrencies_beyond == [256, 512]


def test_a_shared_prefix_is_held_once_if_prefixes_are_cached():
    shared = {"load.shared_prefix": 512}
    assert fit(LLAMA_8B, EIGHT_GIB, shared).max_requests == (65536 - 512) // (2048 - 512)
    assert fit(LLAMA_8B, EIGHT_GIB, shared, flags(enable_prefix_caching=False)).max_requests == 32


def test_prefill_holds_only_the_prompt_and_each_length_gets_a_row():
    split = {"deployment": {"prefill": {}, "decode": {}}}
    roles = sb.Cluster().fit(recipe(LLAMA_8B, EIGHT_GIB, split, {"sweep": {"load.osl": [1024, 3072]}})).roles
    assert {(role.role, role.max_requests) for role in roles} == {("prefill", 64), ("decode", 32), ("decode", 16)}


def test_a_sliding_window_holds_only_its_last_tokens():
    role = fit(GPT_OSS, EIGHT_GIB, layout(tp=2))
    blocks = 8 * GIB // (18 * 16 * 4 * 128 * 2)
    assert role.max_requests == blocks // (2048 // 16 + 9)


def test_vllm_gives_a_hybrid_model_the_concurrency_that_it_logged():
    """The row of observed.csv has a pool of 5.98 GiB, and 4.33 requests of 131,072 tokens."""
    config = {**observed.MODELS["nvidia/Qwen3.6-35B-A3B-NVFP4"]["config"], "quantization_config": None}
    settings = flags(kv_cache_memory_bytes=int(5.98 * GIB), kv_cache_dtype="fp8", max_model_len=131072)
    assert fit(config, H200, settings).kv_tokens == pytest.approx(567_978, rel=0.01)


def test_sglang_serves_no_more_hybrid_requests_than_it_has_state_slots_for():
    slots = flags(max_mamba_cache_size=186, mamba_radix_cache_strategy="no_buffer")
    assert fit(QWEN_HYBRID, SGLANG, MI355X, layout(tp=8), slots).max_requests == 62


def test_aiter_takes_15_percent_off_sglangs_share_for_a_long_context():
    def tokens(share, context):
        settings = flags(mem_fraction_static=share, context_length=context, attention_backend="aiter")
        return fit(LLAMA_8B, SGLANG, MI355X, settings).kv_tokens

    assert tokens(0.8, 8193) == pytest.approx(tokens(0.68, 8192), abs=1)


def test_dp_attention_copies_the_attention_and_shards_the_experts():
    """SGLang logged 105.59 GiB for this layout."""
    settings = flags(ep_num_redundant_experts=32, moe_dense_tp_size=1, enable_dp_lm_head=True)
    role = fit(DEEPSEEK, SGLANG, H200, layout(dp=8, ep=8, moe="deepep"), settings, size=DEEPSEEK_BYTES)
    assert role.weights_gib_per_gpu == pytest.approx(105.59, rel=0.04)


def test_a_draft_model_adds_its_weights_and_its_layers():
    draft = observed.write_model(Path("draft"), LLAMA_8B | {"num_hidden_layers": 1}, GIB)
    plain = fit(LLAMA_8B, EIGHT_GIB)
    drafting = fit(LLAMA_8B, EIGHT_GIB, flags(speculative_config={"method": "eagle3", "model": draft}))
    assert drafting.weights_gib_per_gpu == pytest.approx(plain.weights_gib_per_gpu + 1)
    assert drafting.kv_tokens == pytest.approx(plain.kv_tokens * 32 / 33, abs=16)


def test_a_model_that_is_too_large_names_the_smallest_layouts_and_they_fit():
    role = fit(DEEPSEEK, H200, size=DEEPSEEK_BYTES)
    assert (role.fits, role.is_certain, role.max_requests) == (False, True, 0)
    assert role.smallest_layouts == [{"tp": 8}, {"dp": 8, "ep": 8}]
    assert all(fit(DEEPSEEK, H200, layout(**sizes), size=DEEPSEEK_BYTES).fits for sizes in role.smallest_layouts)


def test_vllm_needs_room_for_its_whole_context_and_sglang_only_for_a_request():
    role = fit(LLAMA_70B, layout(tp=2))
    assert (role.fits, role.is_certain) == (False, False) and "131,072" in role.problem
    assert fit(LLAMA_70B, layout(tp=2), SHORT).fits and fit(LLAMA_70B, layout(tp=2), flags(max_model_len=-1)).fits
    assert fit(LLAMA_70B, layout(tp=2), SGLANG, flags(mem_fraction_static=0.92)).fits


@pytest.mark.parametrize(
    "change",
    [
        flags(cpu_offload_gb=80),
        {"deployment.engine.args.cpu_offload_gb": 80},
        flags(load_format="bitsandbytes"),
        flags(load_format="ipc_cache"),
        flags(quantization="fp8"),
        flags(quantization="bitsandbytes"),
        flags(hf_overrides={"num_hidden_layers": 4}),
        flags(offload_group_size=2),
        flags(config="settings.yaml"),
        SGLANG | flags(json_model_override_args={"num_hidden_layers": 4}),
        SGLANG | flags(torchao_config="int4wo-128"),
        {"deployment.engine.setup": "./patch-the-engine"},
        {"deployment.engine.env.HSA_XNACK": 1},
        {"deployment.hardware": "gh200"},
        {"deployment.hardware": "cpu"},
        {"deployment.engine": {"kind": "custom", "command": "serve {port}"}},
    ],
    ids=str,
)
def test_nothing_is_certain_where_the_weights_may_be_smaller_or_elsewhere(change):
    assert fit(LLAMA_70B).is_certain
    assert not fit(LLAMA_70B, change).is_certain


def test_dummy_weights_take_as_much_as_real_ones_whatever_the_folder_holds():
    assert fit(LLAMA_70B, flags(load_format="dummy"), size=2000).is_certain


def test_a_tower_is_no_ground_for_a_refusal_and_is_not_counted_if_it_is_skipped():
    config = {"text_config": LLAMA_8B, "vision_config": {"hidden_size": 1024}}
    tight = flags(gpu_memory_utilization=0.25, max_model_len=2048, max_num_seqs=8)
    size = 16_060_493_332 + 8 * GIB
    whole, skipped = fit(config, tight, size=size), fit(config, tight, flags(language_model_only=True), size=size)
    assert (whole.fits, whole.is_certain, skipped.fits) == (False, False, True)


@pytest.mark.parametrize(
    ("config", "change", "words"),
    [
        (LLAMA_8B | {"model_type": "novel"}, {}, '"novel"'),
        (LLAMA_8B, flags(kv_cache_dtype="turboquant_k8v4"), "turboquant_k8v4"),
        (LLAMA_8B, {"deployment.engine.kind": "trtllm"}, "trtllm"),
        (LLAMA_8B, {"deployment.hardware": "cpu"}, "kv-cache-memory-bytes"),
        (LLAMA_8B, flags(speculative_config={"model": "/no/draft"}), "/no/draft"),
    ],
)
def test_what_is_not_understood_is_named_and_gets_no_capacity(config, change, words):
    role = fit(config, change)
    assert (role.kv_tokens, role.max_requests, role.fits) == (None, None, None) and words in role.note


@pytest.mark.parametrize("value", [0, -1, "x", "1e999", [1], {"a": 1}, True, 10**30])
@pytest.mark.parametrize("engine", [{}, SGLANG], ids=["vllm", "sglang"])
def test_a_senseless_value_of_a_memory_flag_is_never_a_crash(engine, value):
    vllm = "block-size max-num-seqs kv-cache-memory-bytes cpu-offload-gb limit-mm-per-prompt max-num-batched-tokens"
    sglang = "page-size max-running-requests mamba-full-memory-ratio swa-full-tokens-ratio chunked-prefill-size"
    settings = flags(**dict.fromkeys((sglang if engine else vllm).split(), value))
    for config in (GPT_OSS, QWEN_HYBRID):
        try:
            role = fit(config, engine, MI355X, layout(tp=8), settings)
        except sb.InputError:
            continue
        assert role.note or role.kv_tokens >= 0


def leave_record(bench, logged):
    """What a job of this benchmark would leave in the cluster's cache."""
    key = sb.Cluster().plan(bench).jobs[0].for_node().task.sessions[0].memory_keys["worker"]
    folder = files.make_folder(Path.home() / "slurm-bench/cache/memory" / key.layout)
    files.write(folder / f"{key.settings}.json", MemoryRecord(key, logged))


def test_a_logged_start_replaces_the_estimate_for_its_own_image_only():
    leave_record(recipe(LLAMA_8B, SHORT), LoggedMemory(15.5, 409_600, 50.0))
    role = fit(LLAMA_8B, SHORT)
    assert (role.source, role.weights_gib_per_gpu, role.kv_tokens, role.max_requests) == ("log", 15.5, 409_600, 200)
    assert fit(LLAMA_8B, SHORT, {"deployment.engine.image": "org/engine:2"}).source == "estimate"


def test_a_logged_start_corrects_the_estimate_for_another_share():
    leave_record(recipe(LLAMA_8B, SHORT, flags(gpu_memory_utilization=0.9)), LoggedMemory(15.5, 409_600, 50.0))
    role = fit(LLAMA_8B, SHORT, flags(gpu_memory_utilization=0.8))
    assert (role.source, role.weights_gib_per_gpu) == ("corrected", 15.5)
    assert role.kv_tokens == pytest.approx((50 - 7.919) * 8192, abs=16)


@pytest.mark.parametrize("config", [LLAMA_70B, LLAMA_8B | {"model_type": "novel"}], ids=["refused", "unknown"])
def test_what_has_started_fits_whatever_the_estimate_says(config):
    leave_record(recipe(config), LoggedMemory(40.0, 204_800))
    role = fit(config)
    assert (role.fits, role.is_certain, role.kv_tokens, role.max_requests) == (True, False, 204_800, 100)


@pytest.mark.parametrize(
    ("engine", "short", "full"),
    [
        (SGLANG, flags(mem_fraction=0.5), flags(mem_fraction_static=0.5)),
        ({}, flags(gpu_memory_util=0.5), flags(gpu_memory_utilization=0.5)),
        ({}, flags(device_memory_utilization=0.5), flags(gpu_memory_utilization=0.5)),
        ({}, flags(kv_cache_memory="20G"), flags(kv_cache_memory_bytes="20G")),
        ({}, flags(hf_over={"num_hidden_layers": 4}), flags(hf_overrides={"num_hidden_layers": 4})),
    ],
)
def test_an_abbreviation_counts_as_its_flag(engine, short, full):
    assert fit(LLAMA_8B, engine, short) == fit(LLAMA_8B, engine, full) != fit(LLAMA_8B, engine)


@pytest.mark.parametrize(("change", "words"), [(flags(kv_cache_d="fp8"), "in full"), (layout(pp=40), "32 layers")])
def test_an_ambiguous_flag_and_empty_stages_get_no_capacity(change, words):
    role = fit(LLAMA_8B, change)
    assert role.fits is None and words in role.note


@pytest.mark.parametrize(
    ("config", "changes", "cause", "remedy"),
    [
        (LLAMA_70B, [layout(tp=2)], "share of 0.92", {"max-model-len": 2048}),
        (LLAMA_70B, [layout(tp=2), SGLANG], "no room", {"mem-fraction-static": 0.9}),
        (LLAMA_8B, [flags(kv_cache_memory_bytes="100G")], "bytes asks for 100.0", {"kv-cache-memory-bytes": None}),
        (LLAMA_8B, [flags(num_gpu_blocks_override=51200)], "asks for 100.0", {"num-gpu-blocks-override": None}),
    ],
)
def test_a_role_that_flags_would_mend_names_the_cause_and_those_flags(config, changes, cause, remedy):
    role = fit(config, *changes)
    assert role.fitting_flags == remedy and cause in role.verdict and next(iter(remedy)) in role.advice
    assert fit(config, *changes, flags(**remedy)).fits


def test_the_context_that_is_advised_admits_every_load_of_the_servers():
    roles = sb.Cluster().fit(recipe(LLAMA_70B, layout(tp=2), {"sweep": {"load.osl": [1024, 3072]}})).roles
    assert [role.fitting_flags for role in roles] == [{"max-model-len": 4096}] * 2


def test_the_budget_is_the_weights_and_the_cache():
    role = fit(LLAMA_8B)
    assert role.budget_gib_per_gpu == pytest.approx(role.weights_gib_per_gpu + role.kv_tokens / 8192, abs=0.01)


def test_an_unreadable_draft_leaves_the_models_own_weights():
    role = fit(LLAMA_8B, flags(speculative_config={"model": "/no/draft"}))
    assert role.weights_gib_per_gpu == fit(LLAMA_8B).weights_gib_per_gpu and role.is_unread


def test_a_limit_on_running_requests_is_mentioned_if_it_is_below_the_capacity():
    def remarks(*changes):
        return " ".join(sb.Cluster().fit(recipe(LLAMA_8B, *changes)).remarks)

    assert "16 in" in remarks(SGLANG, layout(dp=2), flags(max_running_requests=32))
    assert "max-num-seqs" not in remarks(flags(max_num_seqs=1000))


@pytest.mark.parametrize(("version", "is_counted"), [("0.5.12", False), ("0.5.14", True)])
def test_sglang_takes_the_draft_out_of_its_share_in_later_releases(version, is_counted):
    changes = [SGLANG, H200, layout(tp=8), {"deployment.engine.version": version}]
    drafting = fit(DEEPSEEK, *changes, flags(speculative_algo="EAGLE"))
    assert (drafting.kv_tokens < fit(DEEPSEEK, *changes).kv_tokens) == is_counted
