"""A plug-in for vLLM: the few compiled kernels that its CPU platform needs, in plain PyTorch.

With them the makers' own wheel, which is built for CUDA, serves without a GPU. All else in it is unchanged.
"""

import torch


def compute_slots(starts, positions, block_table, slot_mapping, block_size):
    request = torch.repeat_interleave(torch.arange(len(starts) - 1), starts.diff().long())
    at = positions[: len(request)]
    slot_mapping[: len(request)] = block_table[request, at // block_size].long() * block_size + at % block_size


def store(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    size, count = key_cache.shape[2], len(slot_mapping)
    key_cache[slot_mapping // size, :, slot_mapping % size] = key[:count]
    value_cache[slot_mapping // size, :, slot_mapping % size] = value[:count]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    starts, size = query_start_loc.tolist(), key_cache.shape[2]
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        used = blocks[: -(-length // size)].long()
        keys, values = (cache[used].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def register():
    from vllm import _custom_ops as ops

    torch.ops._C.init_cpu_memory_env = lambda *_: None
    torch.ops._C.compute_slot_mapping_kernel_impl = compute_slots
    ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    ops.cpu_attn_reshape_and_cache = store
    ops.cpu_attention_with_kv_cache = attend
