"""This module turns a model's configuration into its layers: the weights of each, and what each caches."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from slurm_bench.stack.memory.families import Config, NotUnderstood

_MOST_LAYERS = 1000
_INDEX_SCALE_BYTES = 4
_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "deepseek_sparse_attention", "indexed_attention", "*"), "full"),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), "window"),
    **dict.fromkeys(("linear_attention", "mamba", "M"), "state"),
    **dict.fromkeys(("mlp", "-"), "mlp"),
    **dict.fromkeys(("moe", "E"), "moe"),
}
"""Our name for each kind of layer in `layer_types`, and in Nemotron-H's `hybrid_override_pattern`."""


class Split(Enum):
    """The groups of weights that an engine shards alike."""

    ATTENTION = auto()
    MLP = auto()
    SHARED_EXPERTS = auto()
    EXPERTS = auto()
    EMBEDDING = auto()
    HEAD = auto()
    TOWER = auto()
    """The vision encoder."""


@dataclass(frozen=True)
class Part:
    """A weight matrix, or several that are stored and sharded alike."""

    name: str
    """The module's name within its layer, as a quantization's list of exceptions has it."""
    parameters: int
    split: Split
    most_shards: int = 1 << 20
    """Beyond this number of GPUs the part is copied: 1 for a router, and the KV heads for the K and V projections."""
    is_linear: bool = True
    """False for a part that quantization leaves alone."""


@dataclass(frozen=True)
class Attention:
    """What an attention layer caches for each token."""

    heads: int
    """The KV heads. MLA has one, so tensor parallelism does not shard its cache."""
    values: int
    """The numbers for one head: a key and a value, or MLA's latent vector and its rotary part."""
    window: int | None = None
    is_latent: bool = False
    is_sparse: bool = False
    index_bytes: int = 0
    """The bytes of the key that sparse attention's indexer keeps, which is always in FP8."""


@dataclass(frozen=True)
class State:
    """The numbers that a Mamba or linear-attention layer keeps for each request, whatever the request's length."""

    convolution: int
    recurrent: int


@dataclass(frozen=True)
class Layer:
    parts: tuple[Part, ...]
    attention: Attention | None = None
    state: State | None = None


class Architecture:
    """The shape of a model. The constructor raises `NotUnderstood` if the configuration does not determine it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.hidden = config.count("hidden_size")
        self.heads = config.count("num_attention_heads")
        self.vocabulary = config.count("vocab_size")
        self.context = config.count("max_position_embeddings", 0)
        self.head_size = config.count("head_dim", 0) or self.hidden // self.heads
        self.rotary_size = config.count("qk_rope_head_dim", self.head_size)
        self.experts = config.count("num_experts", 0)
        usual_width = 4 * self.hidden if self.experts or not config.get("gated_mlp", True) else None
        width = config.count("intermediate_size", usual_width)
        self.mlp_width = config.count("intermediate_size_mlp", width)
        self.expert_width = config.count("moe_intermediate_size", width)
        self.is_tied = bool(config.get("tie_word_embeddings"))
        self.embedding = Part("embed_tokens", self.vocabulary * self.hidden, Split.EMBEDDING, is_linear=False)
        self.head = Part("lm_head", self.vocabulary * self.hidden, Split.HEAD, is_linear=False)
        self.layers = [self._layer(index, kind) for index, kind in enumerate(self._kinds())]
        self.mtp_layers = [self._mtp_layer()] * min(config.count("num_nextn_predict_layers", 0), _MOST_LAYERS)
        """The multi-token prediction layers, which only speculative decoding loads."""
        self.tower = Part("vision_tower", self._tower_parameters(), Split.TOWER, is_linear=False)

    def _kinds(self) -> list[str]:
        """Return the kind of each layer, from whichever key the family uses."""
        config = self.config
        if listed := config.get("layer_types") or config.get("hybrid_override_pattern"):
            count = config.count("num_hidden_layers", len(listed))
            if unknown := [name for name in listed if name not in _KINDS]:
                raise NotUnderstood(f'fit does not know its layers of the type "{unknown[0]!s:.40}".')
            if len(listed) < count:
                raise NotUnderstood(f"Its config.json has {count} layers, and gives the types of {len(listed)}.")
            return [_KINDS[name] for name in listed[:count]]
        if (count := config.count("num_hidden_layers")) > _MOST_LAYERS:
            raise NotUnderstood(f"Its config.json has {count} layers, which is not plausible.")
        return [self._implied_kind(index) for index in range(count)]

    def _implied_kind(self, index: int) -> str:
        config, number = self.config, index + 1
        if linear := config.get("linear_attn_config"):
            return "state" if number in linear["kda_layers"] else "full"
        if config.model_type == "bamba":
            return "full" if index in config.get("attn_layer_indices", ()) else "state"
        if pattern := config.get("hybrid_layer_pattern"):
            return "window" if pattern[index] else "full"
        if interval := config.count("full_attention_interval", 0):
            return "state" if number % interval else "full"
        if config.model_type.startswith("llama4"):
            is_chunked = config.get("attention_chunk_size") and number % config.count("no_rope_layer_interval")
            return "window" if is_chunked else "full"
        if not config.get("sliding_window") or config.get("use_sliding_window") is False:
            return "full"
        if pattern := config.get("sliding_window_pattern"):
            period = len(pattern) if isinstance(pattern, str) else pattern  # EXAONE writes "LLLG".
            return "window" if number % period else "full"
        return "window" if index >= config.count("max_window_layers", 0) else "full"

    def _layer(self, index: int, kind: str) -> Layer:
        if kind in ("mlp", "moe"):
            return Layer(self._experts() if kind == "moe" else self._mlp())
        mixer = self._state_layer() if kind == "state" else self._attention_layer(index, kind == "window")
        if self.config.model_type == "nemotron_h":  # Its MLPs are layers of their own.
            return mixer
        if self.config.model_type == "falcon_h1":  # Each of its layers has Mamba beside attention.
            mamba = self._state_layer()
            return Layer(mixer.parts + mamba.parts + self._mlp(), mixer.attention, mamba.state)
        return Layer(mixer.parts + self._feed_forward(index), mixer.attention, mixer.state)

    def _mtp_layer(self) -> Layer:
        mixer = self._attention_layer(len(self.layers), has_window=False)
        projection = Part("eh_proj", 2 * self.hidden**2, Split.ATTENTION, most_shards=1, is_linear=False)
        feed_forward = self._experts() if self.experts else self._mlp()
        return Layer((*mixer.parts, *feed_forward, projection), mixer.attention)

    def _attention_layer(self, index: int, has_window: bool) -> Layer:
        config, hidden = self.config, self.hidden
        if config.get("kv_lora_rank"):
            return self._latent_layer(index)
        heads, kv_heads, size = self.heads, config.count("num_key_value_heads", 0) or self.heads, self.head_size
        if config.get("multi_query") and not config.get("new_decoder_architecture"):
            kv_heads = 1
        window = None
        if has_window:
            window = config.count("sliding_window", 0) or config.count("attention_chunk_size")
            kv_heads, size = config.count("swa_num_key_value_heads", kv_heads), config.count("swa_head_dim", size)
        else:
            kv_heads, size = config.count("num_global_key_value_heads", kv_heads), config.count("global_head_dim", size)
        value_size = config.count("v_head_dim", size)
        queries = heads * size * (2 if config.get("attn_output_gate") else 1)
        parts = [
            Part("self_attn.q_proj", hidden * queries, Split.ATTENTION),
            Part("self_attn.k_proj", hidden * kv_heads * size, Split.ATTENTION, kv_heads),
            Part("self_attn.o_proj", heads * value_size * hidden, Split.ATTENTION),
        ]
        if has_window or not config.get("attention_k_eq_v"):
            parts.append(Part("self_attn.v_proj", hidden * kv_heads * value_size, Split.ATTENTION, kv_heads))
        return Layer(tuple(parts), Attention(kv_heads, size + value_size, window))

    def _latent_layer(self, index: int) -> Layer:
        """Return an MLA layer. Every GPU has a whole copy of its down-projections, and of any indexer."""
        config, hidden, heads = self.config, self.hidden, self.heads
        latent, rotary = config.count("kv_lora_rank"), config.count("qk_rope_head_dim", 0)
        key, value, query = config.count("qk_nope_head_dim"), config.count("v_head_dim"), config.count("q_lora_rank", 0)
        outputs = heads * value * (2 if config.get("attn_output_gate") else 1)
        parts = [
            Part("self_attn.q_a_proj", hidden * query, Split.ATTENTION, most_shards=1),
            Part("self_attn.q_b_proj", (query or hidden) * heads * (key + rotary), Split.ATTENTION),
            Part("self_attn.kv_a_proj_with_mqa", hidden * (latent + rotary), Split.ATTENTION, most_shards=1),
            Part("self_attn.kv_b_proj", latent * heads * (key + value), Split.ATTENTION),
            Part("self_attn.o_proj", outputs * hidden, Split.ATTENTION),
        ]
        index_size, index_bytes = config.count("index_head_dim", 0), 0
        if index_size and config.get("indexer_types", [])[index : index + 1] != ["shared"]:
            indexer = index_size * (query * config.count("index_n_heads") + hidden)
            parts.append(Part("self_attn.indexer.wq_b", indexer, Split.ATTENTION, most_shards=1))
            index_bytes = index_size + _INDEX_SCALE_BYTES
        return Layer(tuple(parts), Attention(1, latent + rotary, None, True, bool(index_size), index_bytes))

    def _state_layer(self) -> Layer:
        """Return a layer of Kimi's delta attention, of Qwen's gated DeltaNet, or of Mamba-2."""
        config = self.config
        names = ("linear_attn.in_proj_qkv", "linear_attn.out_proj")
        if linear := config.get("linear_attn_config"):
            inner = linear["num_heads"] * linear["head_dim"]
            convolved, kernel, state_size = 3 * inner, linear["short_conv_kernel_size"], linear["head_dim"]
            gate = inner if linear.get("use_full_rank_gate") else 0
            names = ("self_attn.q_proj", "self_attn.o_proj")
        elif config.get("linear_num_value_heads"):
            gate = inner = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
            state_size, kernel = config.count("linear_key_head_dim"), config.count("linear_conv_kernel_dim")
            convolved = inner + 2 * config.count("linear_num_key_heads") * state_size
        else:
            gate = inner = config.count("mamba_n_heads") * config.count("mamba_d_head")
            state_size, kernel = config.count("mamba_d_state"), config.count("mamba_d_conv")
            convolved = inner + 2 * config.count("mamba_n_groups") * state_size
            names = ("mixer.in_proj", "mixer.out_proj")
        parts = (
            Part(names[0], self.hidden * (convolved + gate), Split.ATTENTION),
            Part(names[1], inner * self.hidden, Split.ATTENTION),
        )
        return Layer(parts, state=State(convolved * (kernel - 1), inner * state_size))

    def _feed_forward(self, index: int) -> tuple[Part, ...]:
        if not self._has_experts(index):
            return self._mlp()
        return self._experts() + self._mlp() if self.config.get("enable_moe_block") else self._experts()

    def _has_experts(self, index: int) -> bool:
        config = self.config
        if not self.experts or index in config.get("mlp_only_layers", ()):
            return False
        if types := config.get("mlp_layer_types"):
            return bool(types[index] == "sparse")
        if isinstance(frequency := config.get("moe_layer_freq", 1), list):
            return bool(frequency[index])
        is_due = index % frequency == 0 and (index + 1) % config.count("decoder_sparse_step", 1) == 0
        return is_due and index >= config.count("first_k_dense_replace", 0)

    @property
    def _matrices(self) -> int:
        """The matrices of an MLP: up and down, and in most families a gate."""
        return 3 if self.config.get("gated_mlp", True) else 2

    def _mlp(self) -> tuple[Part, ...]:
        return (Part("mlp.down_proj", self._matrices * self.hidden * self.mlp_width, Split.MLP),)

    def _experts(self) -> tuple[Part, ...]:
        config, hidden, width = self.config, self.hidden, self.expert_width
        shared_width = config.count("shared_expert_intermediate_size", config.count("n_shared_experts", 0) * width)
        latent = config.count("moe_latent_size", 0)
        name = "experts" if config.get("enable_moe_block") else "mlp.experts"  # Gemma has them beside its MLP.
        return (
            Part(name, self.experts * self._matrices * (latent or hidden) * width, Split.EXPERTS),
            Part("mlp.shared_experts.down_proj", self._matrices * hidden * shared_width, Split.SHARED_EXPERTS),
            Part("mlp.gate", hidden * (self.experts + 2 * latent), Split.MLP, most_shards=1, is_linear=False),
        )

    def _tower_parameters(self) -> int:
        """Return the rough size of a vision encoder. The checkpoint's size corrects it."""
        vision = self.config.get("vision_config") or {}
        width = vision.get("embed_dim") or vision.get("hidden_size") or 0
        layers = vision.get("num_hidden_layers") or vision.get("depth") or 0
        return int(layers * width * (4 * width + 2 * (vision.get("intermediate_size") or 4 * width)))
