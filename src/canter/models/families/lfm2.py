"""LFM2: most layers mix tokens with a gated short convolution, and the rest with attention. Some have experts."""

from dataclasses import dataclass, replace

from canter.checkpoint import GgufCheckpoint, HubCheckpoint, Metadata
from canter.graph.tensor import Tensor
from canter.models import gguf, hub
from canter.models.config import Config, read_taps, with_experts, with_recurrent
from canter.models.experts import feed_forward
from canter.models.family import Family, Reader
from canter.models.layers import (
    Outputs,
    embed_tokens,
    head_norm,
    language_head,
    project,
    rms_norm,
    self_attention,
    short_convolution,
)
from canter.models.rearranging import (
    NamedWeights,
    rename,
)
from canter.models.scope import Scope

DEFAULTS = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "tie_word_embeddings": True, "block_ffn_dim_multiplier": 1}
ALIASES = {"norm_eps": "rms_norm_eps", "block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"}
NAMES = {
    "embedding_norm": "token_embd_norm",
    "layers.{}.operator_norm": "blk.{}.attn_norm",
    "layers.{}.self_attn.out_proj": "blk.{}.attn_output",
    "layers.{}.self_attn.q_layernorm": "blk.{}.attn_q_norm",
    "layers.{}.self_attn.k_layernorm": "blk.{}.attn_k_norm",
    "layers.{}.conv.in_proj": "blk.{}.shortconv.in_proj",
    "layers.{}.conv.conv": "blk.{}.shortconv.conv",
    "layers.{}.conv.out_proj": "blk.{}.shortconv.out_proj",
    "layers.{}.ffn_norm": "blk.{}.ffn_norm",
    "layers.{}.feed_forward.w1": "blk.{}.ffn_gate",
    "layers.{}.feed_forward.w3": "blk.{}.ffn_up",
    "layers.{}.feed_forward.w2": "blk.{}.ffn_down",
    "layers.{}.feed_forward.gate": "blk.{}.ffn_gate_inp",
    "layers.{}.feed_forward.expert": "blk.{}.exp_probs_b",
    "layers.{}.feed_forward.experts.{}.w1": "blk.{}.ffn_gate_exps.{}",
    "layers.{}.feed_forward.experts.{}.w3": "blk.{}.ffn_up_exps.{}",
    "layers.{}.feed_forward.experts.{}.w2": "blk.{}.ffn_down_exps.{}",
    "layers.{}.feed_forward.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps",
    "layers.{}.feed_forward.experts.down_proj": "blk.{}.ffn_down_exps",
}


@dataclass(frozen=True, kw_only=True)
class Lfm2Config(Config):
    taps: int  # of the convolution


def forward(weights: Scope, config: Lfm2Config) -> Outputs:
    x = embed_tokens(weights, config)
    for block, layer in weights.layers(config):
        normed = rms_norm(x, block, "attn_norm", config)
        if layer.recurrent:
            x += gated_convolution(normed, block, config)
        else:
            x += self_attention(normed, block, layer, config, qk_norm=head_norm)
        x += feed_forward(rms_norm(x, block, "ffn_norm", config), block, layer, config)
    return language_head(rms_norm(x, weights, "token_embd_norm", config), weights, config)


def gated_convolution(x: Tensor, weights: Scope, config: Lfm2Config) -> Tensor:
    width = config.width
    fused = project(x, weights, "shortconv.in_proj", 3 * width)
    gate_in, gate_out, values = (fused.columns(part * width, (part + 1) * width) for part in range(3))
    mixed = short_convolution(gate_in * values, weights, "shortconv.conv", config.taps)
    return project(gate_out * mixed, weights, "shortconv.out_proj", width)


def hub_config(checkpoint: HubCheckpoint) -> Lfm2Config:
    keys = hub.text_keys(checkpoint, DEFAULTS, ALIASES)
    keys = keys.updated({"intermediate_size": _mlp_width(keys)})
    indices = range(hub.layer_count(keys))
    full = set(indices)
    if "full_attn_idxs" in keys:
        full = {each.integer("full_attn_idxs", least=0) for each in keys.each("full_attn_idxs")}
    recurrent = hub.layers_of_type(keys, "conv", [index not in full for index in indices])
    config = hub.read_config(keys, hub.hybrid_layers(keys, recurrent))
    return Lfm2Config(**vars(config), taps=read_taps(keys, "conv_L_cache", 3))


def hub_config_with_experts(checkpoint: HubCheckpoint) -> Lfm2Config:
    keys = hub.text_keys(checkpoint, DEFAULTS | {"max_position_embeddings": 128_000, "norm_topk_prob": True}, ALIASES)
    layers = hub.hybrid_layers(keys, hub.layers_of_type(keys, "conv", [False] * hub.layer_count(keys)))
    experts = replace(hub.read_experts(keys), softmax=False, scale=keys.real("routed_scaling_factor", 1.0))
    config = hub.read_config(keys, with_experts(layers, experts, keys.integer("num_dense_layers", 2, least=0)))
    return Lfm2Config(**vars(config), taps=read_taps(keys, "conv_L_cache", 3))


def hub_weights(checkpoint: HubCheckpoint, config: Lfm2Config) -> NamedWeights:
    return hub.read_weights(checkpoint, config, NAMES)


def gguf_config(checkpoint: GgufCheckpoint) -> Lfm2Config:
    keys = gguf.model_keys(checkpoint, {"rope.freq_base": 1e6, "expert_weights_norm": True})
    if shape := checkpoint.shapes.get("blk.0.ffn_gate.weight"):  # Ollama states the width from before `_mlp_width`
        keys = keys.updated({"feed_forward_length": shape[0]})
    layers = with_recurrent(gguf.attention_layers(checkpoint, keys), gguf.keyless_layers(keys))
    if checkpoint.architecture == "lfm2moe":
        dense = keys.integer("leading_dense_block_count", 0, least=0)
        layers = with_experts(layers, gguf.read_experts(checkpoint, keys), dense)
    config = gguf.read_config(checkpoint, keys, layers)
    return Lfm2Config(**vars(config), taps=read_taps(keys, "shortconv.l_cache"))


def gguf_weights(checkpoint: GgufCheckpoint, config: Lfm2Config) -> NamedWeights:
    weights = gguf.read_weights(checkpoint, config)
    rename(weights, "output_norm.weight", "token_embd_norm.weight")  # from Ollama's name
    return weights


def _mlp_width(keys: Metadata) -> int:
    """By default the stated width is that of an MLP with no gate, and a gated one of the same size is narrower."""
    width = keys.integer("intermediate_size")
    if not keys.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    if "block_ffn_dim_multiplier" not in keys:
        return width
    width = int(keys.real("block_ffn_dim_multiplier") * width)
    return width + -width % keys.integer("block_multiple_of", 256)


LFM2 = Family(
    architecture="lfm2",
    forward=forward,
    hub=Reader(("lfm2",), hub_config, hub_weights),
    gguf=Reader(("lfm2",), gguf_config, gguf_weights),
)
LFM2_MOE = Family(
    architecture="lfm2moe",
    forward=forward,
    hub=Reader(("lfm2_moe",), hub_config_with_experts, hub_weights),
    gguf=Reader(("lfm2moe",), gguf_config, gguf_weights),
)
