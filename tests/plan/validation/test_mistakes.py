"""What `plan` refuses from the recipe alone: wrong flags, memory shares and images."""

import re

import pytest

import slurm_bench as sb
from slurm_bench.stack.engines import ENGINES
from slurm_bench.stack.image_vendors import image_vendor
from tests.helpers.support import SPLIT, bench, by_name, flag, plan


def engine(kind, args, **fields):
    hardware = "h200" if kind == "trtllm" else "mi355x"
    return {"deployment": {"hardware": hardware, "engine": {"kind": kind, "args": args, **fields}}}


@pytest.mark.parametrize(
    ("kind", "typo", "meant"),
    [
        ("sglang", "mem-fraction-statc", "mem-fraction-static"),
        ("sglang", "chunked-prefil-size", "chunked-prefill-size"),
        ("vllm", "max-model-lne", "max-model-len"),
        ("vllm", "max-nun-seqs", "max-num-seqs"),
        ("vllm", "gpu-memory-utilisation", "gpu-memory-utilization"),
        ("vllm", "no-enable-prefix-cachingg", "no-enable-prefix-caching"),
        ("vllm", "speculativ-config.method", "speculative-config"),
        ("trtllm", "max_batch_sise", "max-batch-size"),
        ("trtllm", "max_seq_le", "max-seq-len"),
        ("atom", "kv_cach_dtype", "kv-cache-dtype"),
    ],
)
def test_a_flag_one_letter_from_a_known_one_is_refused(kind, typo, meant):
    with pytest.raises(sb.InputError, match=f'Did you mean "{meant}"'):
        plan(engine(kind, {typo: 1}))


@pytest.mark.parametrize(
    ("kind", "name", "owner"),
    [
        ("vllm", "mem-fraction-static", "SGLang"),
        ("sglang", "max-model-len", "vLLM and ATOM"),
        ("sglang", "max_batch_size", "TensorRT-LLM"),
        ("trtllm", "max-num-seqs", "vLLM and ATOM"),
        ("atom", "chunked-prefill-size", "SGLang"),
    ],
)
def test_another_engines_flag_is_refused(kind, name, owner):
    with pytest.raises(sb.InputError, match=f"is a flag of {owner}, and the engine is {ENGINES[kind].title}"):
        plan(engine(kind, {name: 1}))


def test_a_flag_that_a_variant_inherits_from_another_engine_is_refused_until_it_is_null():
    def planned(variant):
        recipe = bench(SPLIT, {"deployment.decode.args": {"disable-radix-cache": True}}, variants={"v": variant})
        return sb.Cluster().plan(recipe)

    with pytest.raises(sb.InputError, match=r"decode.args.disable-radix-cache is a flag of SGLang"):
        planned({"deployment.engine.kind": "vllm"})
    assert planned({"deployment.engine.kind": "vllm", "deployment.decode.args.disable-radix-cache": None}).points


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("vllm", "enable-time-travel"),
        ("vllm", "max-num-seq"),
        ("vllm", "swap-space"),
        ("vllm", "-q"),
        ("sglang", "mem-fraction"),
        ("sglang", "attn-ep-size"),
        ("sglang", "fp6-gemm-backend"),
    ],
)
def test_a_new_flag_an_old_one_an_abbreviation_and_a_sibling_pass_in_silence(kind, name):
    assert plan(engine(kind, {name: 1})).warnings == []


def test_dynamos_own_flags_pass_although_another_engine_has_them_too():
    assert plan(engine("vllm", {"enable-multimodal": True}), {"deployment.router": "dynamo"}).points


@pytest.mark.parametrize(
    "change", [engine("vllm", {"page-size": 16}, version="0.99.0"), engine("atom", {"async-scheduling": True})]
)
def test_an_engine_that_may_have_adopted_anothers_flag_only_gets_a_warning(change):
    assert [warning for warning in plan(change).warnings if "is a flag of" in warning]


def test_an_unchecked_flag_reaches_the_engine():
    planned = plan(engine("vllm", {"page-size": 16, "max-nun-seqs": 2}, unchecked_args=["--page_size", "max-nun-seqs"]))
    assert (flag(by_name(planned.jobs[0])["worker-0"], "--page-size"), planned.warnings) == ("16", [])


def test_unchecked_args_change_no_point_id():
    assert plan(engine("vllm", {}, unchecked_args="page-size")).points[0].id == plan().points[0].id


@pytest.mark.parametrize("share", [85, "85%", 85.0])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("vllm", "gpu-memory-utilization"),
        ("sglang", "mem-fraction-static"),
        ("sglang", "mem-fraction"),
        ("atom", "gpu_memory_utilization"),
        ("trtllm", "free_gpu_memory_fraction"),
        ("trtllm", "kv_cache_config.free_gpu_memory_fraction"),
    ],
)
def test_a_memory_share_above_1_is_refused_with_the_fraction_to_write(kind, name, share):
    with pytest.raises(sb.InputError, match=r"between 0 and 1\. For 85(\.0)?%, write 0\.85"):
        plan(engine(kind, {name: share}))
    assert plan(engine(kind, {name: 1.0})).points


def test_a_memory_share_is_checked_in_a_role_in_a_mapping_and_in_the_accuracy_override():
    wrong = {"mem-fraction-static": 1.2}
    with pytest.raises(sb.InputError, match=r"deployment\.decode\.args\.mem-fraction-static gives 1\.2"):
        plan(SPLIT, {"deployment.decode.args": wrong})
    with pytest.raises(sb.InputError, match=r"accuracy\.override\.args\.mem-fraction-static gives 1\.2"):
        plan(SPLIT, {"accuracy": {"task": "gsm8k", "override": {"args": wrong}}})
    with pytest.raises(sb.InputError, match="kv-cache-config gives 90"):
        plan(engine("trtllm", {"kv_cache_config": {"free_gpu_memory_fraction": 90}}))


@pytest.mark.parametrize(
    ("image", "vendor"),
    [
        ("vllm/vllm-openai:v0.27.1", "nvidia"),
        ("docker.io/vllm/vllm-openai:v0.27.1-ubuntu2404", "nvidia"),
        ("vllm/vllm-openai", "nvidia"),
        ("lmsysorg/sglang:v0.5.12.post1", "nvidia"),
        ("lmsysorg/sglang:v0.5.12-cu130-amd64@sha256:" + "0" * 64, "nvidia"),
        ("nvcr.io#nvidia/ai-dynamo/vllm-runtime:1.0.0", "nvidia"),
        ("/rocm/images/lmsysorg+sglang+v0.5.12.sqsh", "nvidia"),
        ("vllm/vllm-openai-rocm:v0.27.1", "amd"),
        ("lmsysorg/sglang:v0.5.12-rocm720-mi35x", "amd"),
        ("rocm/atom:latest", "amd"),
        ("rocm.example.com/team/engine:amd64", None),
        ("/cuda/images/engine.sif", None),
        ("org/engine:no-cudagraph", None),
        ("lmsysorg/sglang:some-model", None),
        ("org/both:cuda-and-rocm", None),
    ],
)
def test_an_images_vendor_is_read_from_its_name_alone(image, vendor):
    assert image_vendor(image) == vendor


@pytest.mark.parametrize("cluster", [{}, {"runtime": "pyxis"}])
@pytest.mark.parametrize(
    ("hardware", "image", "advice"),
    [("mi355x", "vllm/vllm-openai:v0.35.0", "ROCm"), ("b200", "vllm/vllm-openai-rocm:v0.35.0", "CUDA")],
)
def test_an_image_for_the_other_vendor_is_refused(hardware, image, advice, cluster):
    with pytest.raises(sb.InputError, match=rf"workers\.image is {re.escape(image)}, .* engine's {advice} image"):
        plan({"deployment.hardware": hardware, "deployment.workers.image": image}, **cluster)


def test_an_image_is_judged_by_what_the_cluster_runs_for_it():
    cuda = {"deployment.engine.image": "vllm/vllm-openai:v0.35.0"}
    assert plan(cuda, runtime="pyxis", images={"vllm/vllm-openai:v0.35.0": "/images/ours.sqsh"}).points
    assert [warning for warning in plan(cuda, runtime="none").warnings if "an image for NVIDIA" in warning]
    with pytest.raises(sb.InputError, match="an image for NVIDIA"):
        plan(runtime="pyxis", images={"org/engine:1": "vllm/vllm-openai:v0.35.0"})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (engine("vllm", {"guided-decoding-backend": "xgrammar"}, version="0.10.1"), "is a flag of TensorRT-LLM"),
        (engine("vllm", {"num-speculative-tokens": 5}, version="0.7.3"), "is a flag of ATOM"),
        (engine("sglang", {"chunked-prefil-size": 5}, version="0.4.6"), '"chunked-prefill-size"'),
        (engine("vllm", {"max-model-length": 4096}), '"max-model-len"'),
        (engine("vllm", {"gpu-mem-utilization": 0.9}), '"gpu-memory-utilization"'),
        (engine("vllm", {}, image="lmsysorg/sglang:v0.5.12-rocm720-mi35x"), "an image of SGLang"),
    ],
)
def test_what_is_only_likely_to_be_a_mistake_gets_a_warning(change, words):
    assert [warning for warning in plan(change).warnings if words in warning]


def test_all_wrong_flags_are_named_at_once():
    with pytest.raises(sb.InputError, match="also lacks disable-radix-cache, max-nun-seqs"):
        plan(engine("vllm", {"chunked-prefill-size": 8192, "disable-radix-cache": True, "max-nun-seqs": 1}))


@pytest.mark.parametrize("share", [0, -0.5])
def test_a_memory_share_of_nothing_is_refused(share):
    with pytest.raises(sb.InputError, match="between 0 and 1"):
        plan(engine("vllm", {"gpu-memory-utilization": share}))
