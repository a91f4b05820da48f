"""DeepSeek's design, as in Moonlight and GLM-4.7-Flash: latent attention, and experts beside a shared one."""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

from canter.checkpoint import Checkpoint, GgufCheckpoint, HubCheckpoint, Metadata
from canter.errors import UnsupportedError
from canter.graph.ops import attention, block_diagonal, join, normalize
from canter.graph.tensor import Tensor, expect
from canter.models import gguf, hub
from canter.models.config import (
    MOST_HEAD_SIZE,
    MOST_LAYERS,
    Config,
    Layer,
    with_experts,
)
from canter.models.experts import feed_forward
from canter.models.family import Family, HeadFamily, Reader
from canter.models.heads import mtp
from canter.models.heads.head import Head
from canter.models.layers import (
    Outputs,
    embed_tokens,
    language_head,
    project,
    rms_norm,
)
from canter.models.model import Model
from canter.models.rearranging import (
    NamedWeights,
    changed,
    deinterleaved,
    reshaped,
    split,
    transposed,
    unfuse,
    unfused,
)
from canter.models.scope import Scope
from canter.quant import Weight

LATENT_EPS = 1e-6  # transformers does not give the config's to these norms
DEFAULTS = {
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
}
ALIASES = {"n_routed_experts": "num_experts"}
# Options that change the arithmetic, and the one value of each that Canter runs.
FIXED_OPTIONS = {
    "n_group": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "rope_interleave": True,
}
NAMES = {
    "layers.{}.self_attn.q_a_proj": "blk.{}.attn_q_a",
    "layers.{}.self_attn.q_a_layernorm": "blk.{}.attn_q_a_norm",
    "layers.{}.self_attn.q_b_proj": "blk.{}.attn_q_b",
    "layers.{}.self_attn.kv_a_proj_with_mqa": "blk.{}.attn_kv_a_mqa",
    "layers.{}.self_attn.kv_a_layernorm": "blk.{}.attn_kv_a_norm",
    "layers.{}.self_attn.kv_b_proj": "blk.{}.attn_kv_b",
    "layers.{}.mlp.gate.e_score_correction": "blk.{}.exp_probs_b",
    "layers.{}.mlp.shared_experts.gate_proj": "blk.{}.ffn_gate_shexp",
    "layers.{}.mlp.shared_experts.up_proj": "blk.{}.ffn_up_shexp",
    "layers.{}.mlp.shared_experts.down_proj": "blk.{}.ffn_down_shexp",
}
HEAD_NAMES = NAMES | {
    "layers.{}.eh_proj": "blk.{}.nextn.eh_proj",
    "layers.{}.enorm": "blk.{}.nextn.enorm",
    "layers.{}.hnorm": "blk.{}.nextn.hnorm",
    "layers.{}.embed_tokens": "blk.{}.nextn.embed_tokens",
    "layers.{}.shared_head.norm": "blk.{}.nextn.shared_head_norm",
    "layers.{}.shared_head.head": "blk.{}.nextn.shared_head_head",
}


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention. A head of the queries has a plain part and a rotary one."""

    rank: int  # of the keys and values together
    query_rank: int  # 0 if queries are not compressed
    plain_size: int
    rotary_size: int
    value_size: int


@dataclass(frozen=True, kw_only=True)
class LatentConfig(Config):
    latent: Latent


def forward(weights: Scope, config: LatentConfig) -> Outputs:
    x = embed_tokens(weights, config)
    for block, layer in weights.layers(config):
        x = decoder_layer(x, block, layer, config)
    return language_head(rms_norm(x, weights, "output_norm", config), weights, config)


def decoder_layer(x: Tensor, weights: Scope, layer: Layer, config: LatentConfig) -> Tensor:
    x += latent_attention(rms_norm(x, weights, "attn_norm", config), weights, layer, config.latent, config)
    return x + feed_forward(rms_norm(x, weights, "ffn_norm", config), weights, layer, config)


def latent_attention(x: Tensor, weights: Scope, layer: Layer, latent: Latent, config: Config) -> Tensor:
    """Keys and values are never expanded: queries are mapped into the latent space, and the result out of it."""
    if layer.window or not layer.rotary:
        raise UnsupportedError("latent attention with a sliding window, or with no rotary embedding, is not supported")
    heads = config.heads
    source = compress(x, weights, "attn_q_a", latent.query_rank) if latent.query_rank else x
    plain = project(source, weights, "attn_q_plain", heads * latent.plain_size)
    absorbed = block_diagonal(plain, weights.shaped("attn_k_b.weight", heads, latent.rank, latent.plain_size))
    turned_queries = project(source, weights, "attn_q_rope", heads * latent.rotary_size)
    turned_key = project(x, weights, "attn_k_rope", latent.rotary_size)
    mixed = attention(
        join(turned_queries, absorbed, heads=heads),
        join(turned_key, compress(x, weights, "attn_kv_a", latent.rank)),
        latent.rank,
        head_size=latent.rotary_size + latent.rank,
        scale=config.attention_scale or config.head_size**-0.5,
        rope=layer.rotary,
    )
    values = block_diagonal(mixed, weights.shaped("attn_v_b.weight", heads, latent.value_size, latent.rank))
    return project(values, weights, "attn_output", config.width)


def compress(x: Tensor, weights: Scope, name: str, rank: int) -> Tensor:
    return normalize(project(x, weights, name, rank), LATENT_EPS) * weights[f"{name}_norm.weight"]


def hub_config(checkpoint: HubCheckpoint) -> LatentConfig:
    return read_hub_keys(hub.text_keys(checkpoint, DEFAULTS, ALIASES))


def read_hub_keys(keys: Metadata) -> LatentConfig:
    keys.require(FIXED_OPTIONS)
    hub.rope_keys(keys).require({"rope_type": "default", "partial_rotary_factor": 1})  # a scaling changes the scale too
    latent = Latent(
        rank=keys.integer("kv_lora_rank", most=MOST_HEAD_SIZE),
        query_rank=keys.integer("q_lora_rank", 0),
        plain_size=keys.integer("qk_nope_head_dim", most=MOST_HEAD_SIZE),
        rotary_size=keys.integer("qk_rope_head_dim", most=MOST_HEAD_SIZE),
        value_size=keys.integer("v_head_dim", most=MOST_HEAD_SIZE),
    )
    experts = hub.read_experts(keys)
    experts = replace(
        experts,
        softmax=False,
        scale=keys.real("routed_scaling_factor", 1),
        shared_width=experts.width * keys.integer("n_shared_experts", 0, least=0),
    )
    keys = keys.updated({"head_dim": latent.rotary_size})
    layers = with_experts(hub.attention_layers(keys), experts, first=_dense_layers(keys))
    return _with_latent(hub.read_config(keys, layers), latent)


def hub_weights(checkpoint: HubCheckpoint, config: LatentConfig) -> NamedWeights:
    """The layers for multi-token prediction are numbered after the model's own."""
    count = checkpoint.keys.integer("num_nextn_predict_layers", 1, least=0, most=MOST_LAYERS)
    draft_layers = [rf"^model\.layers\.{len(config.layers) + index}\." for index in range(count)]
    return _rearranged(hub.read_weights(checkpoint, config, NAMES, draft_layers), config)


def gguf_config(checkpoint: GgufCheckpoint) -> LatentConfig:
    return read_gguf_keys(checkpoint, gguf.model_keys(checkpoint))


def read_gguf_keys(checkpoint: GgufCheckpoint, keys: Metadata) -> LatentConfig:
    keys.choice("rope.scaling.type", "none")  # a scaling changes the attention's scale too
    suffix = "_mla" if "attention.key_length_mla" in keys else ""  # older files lack it
    head_size = keys.integer(f"attention.key_length{suffix}", most=MOST_HEAD_SIZE)
    rotary_size = keys.integer("rope.dimension_count", most=head_size - 1)
    latent = Latent(
        rank=keys.integer("attention.kv_lora_rank", most=MOST_HEAD_SIZE),
        query_rank=keys.integer("attention.q_lora_rank", 0, least=0),
        plain_size=head_size - rotary_size,
        rotary_size=rotary_size,
        value_size=keys.integer(f"attention.value_length{suffix}", most=MOST_HEAD_SIZE),
    )
    keys = keys.updated({"attention.key_length": rotary_size, "attention.value_length": None})
    dense = keys.integer("leading_dense_block_count", 0, least=0)
    layers = with_experts(gguf.attention_layers(checkpoint, keys), gguf.read_experts(checkpoint, keys), first=dense)
    return _with_latent(gguf.read_config(checkpoint, keys, layers), latent)


def gguf_weights(checkpoint: GgufCheckpoint, config: LatentConfig) -> NamedWeights:
    return _rearranged(gguf.read_weights(checkpoint, config), config)


def read_head(checkpoint: Checkpoint, target: Model) -> Head | None:
    config, number = cast(LatentConfig, target.config), len(target.config.layers)
    if isinstance(checkpoint, HubCheckpoint):
        config = mtp.layer_config(config, number)
        weights = hub.read_tensors(checkpoint, config, HEAD_NAMES, skipped=[rf"^(?!model\.layers\.{number}\.)"])
    else:
        config, weights = mtp.gguf_layer(checkpoint, config)
    head_forward = partial(mtp.forward, decoder_layer=decoder_layer)
    return mtp.head_of(checkpoint.name, target, config, _rearranged(unfused(weights, config), config), head_forward)


def _with_latent(config: Config, latent: Latent) -> LatentConfig:
    """The shared readers were shown only the rotary part of a head."""
    config = replace(config, kv_heads=1, head_size=latent.plain_size + latent.rotary_size)
    return LatentConfig(**vars(config), latent=latent)


def _dense_layers(keys: Metadata) -> int:
    """How many layers come before the first that has experts."""
    if "mlp_layer_types" not in keys:
        return keys.integer("first_k_dense_replace", 0, least=0)
    count = hub.layer_count(keys)
    dense = [each.raw("mlp_layer_types") for each in keys.each("mlp_layer_types", count)].count("dense")
    keys.choice("mlp_layer_types", ["dense"] * dense + ["sparse"] * (count - dense))
    return dense


def _rearranged(weights: NamedWeights, config: LatentConfig) -> NamedWeights:
    latent = config.latent
    queries = {"attn_q_plain": latent.plain_size, "attn_q_rope": latent.rotary_size}
    for prefix, _ in config.prefixed_layers():
        unfuse(weights, prefix, "attn_q_b" if latent.query_rank else "attn_q", queries, groups=config.heads)
        unfuse(weights, prefix, "attn_kv_a_mqa", {"attn_kv_a": latent.rank, "attn_k_rope": latent.rotary_size})
        if whole := weights.pop(f"{prefix}attn_kv_b.weight", None):
            keys, values = _absorbed(whole, latent, config.heads)
            weights |= {f"{prefix}attn_k_b.weight": keys, f"{prefix}attn_v_b.weight": values}
    return changed(weights, ("_rope.weight", "_rope.bias"), lambda weight: deinterleaved(weight, latent.rotary_size))


def _absorbed(whole: Weight, latent: Latent, heads: int) -> tuple[Weight, Weight]:
    """From the map that expands a latent, each head's map of queries into the latent space, and of values out of it."""
    size = latent.plain_size + latent.value_size
    expect(whole, heads * size, latent.rank)
    by_head = reshaped(whole, heads, size, latent.rank)
    parts = split(by_head, {"keys": latent.plain_size, "values": latent.value_size}, heads)
    return transposed(parts["keys"]), parts["values"]


HEAD = HeadFamily(claims=partial(mtp.is_sidecar, architectures=("deepseek2",)), read=read_head)
DEEPSEEK2 = Family(
    architecture="deepseek2",
    forward=forward,
    hub=Reader(("deepseek_v3",), hub_config, hub_weights),
    gguf=Reader(("deepseek2",), gguf_config, gguf_weights),
    head=HEAD,
)
