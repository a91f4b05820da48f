"""RecurrentGemma (Griffin): two gated linear recurrences for each layer of local attention."""

import math
from dataclasses import dataclass, replace

from canter.checkpoint import HubCheckpoint, Metadata
from canter.errors import ModelError
from canter.graph.ops import block_diagonal, gelu, rg_lru, sigmoid, softplus
from canter.graph.tensor import Tensor
from canter.models import hub
from canter.models.config import Config, read_taps
from canter.models.family import Family, Reader
from canter.models.layers import (
    Outputs,
    embed_tokens,
    gated_mlp,
    language_head,
    project,
    rms_norm,
    self_attention,
    short_convolution,
    vector,
)
from canter.models.rearranging import (
    NamedWeights,
    changed,
    reshaped,
    transposed,
    with_whole_norms,
)
from canter.models.scope import Scope

DEFAULTS = {
    "max_position_embeddings": 8192,  # its config states no context, so this is the length that it was trained at
    "partial_rotary_factor": 0.5,
    "logits_soft_cap": 30.0,
    "block_types": ["recurrent", "recurrent", "attention"],
    "tie_word_embeddings": True,
}
NAMES = {
    "final_norm": "output_norm",
    "layers.{}.temporal_pre_norm": "blk.{}.attn_norm",
    "layers.{}.temporal_block.q_proj": "blk.{}.attn_q",
    "layers.{}.temporal_block.k_proj": "blk.{}.attn_k",
    "layers.{}.temporal_block.v_proj": "blk.{}.attn_v",
    "layers.{}.temporal_block.o_proj": "blk.{}.attn_output",
    "layers.{}.temporal_block.linear_x": "blk.{}.lru_x",
    "layers.{}.temporal_block.linear_y": "blk.{}.lru_y",
    "layers.{}.temporal_block.linear_out": "blk.{}.lru_output",
    "layers.{}.temporal_block.conv_1d": "blk.{}.lru_conv",
    "layers.{}.temporal_block.rg_lru.input_gate": "blk.{}.lru_input_gate",
    "layers.{}.temporal_block.rg_lru.recurrent_gate": "blk.{}.lru_recurrence_gate",
    "layers.{}.temporal_block.rg_lru.recurrent_param": "blk.{}.lru_decay",
    "layers.{}.channel_pre_norm": "blk.{}.ffn_norm",
    "layers.{}.mlp_block.gate_proj": "blk.{}.ffn_gate",
    "layers.{}.mlp_block.up_proj": "blk.{}.ffn_up",
    "layers.{}.mlp_block.down_proj": "blk.{}.ffn_down",
}


@dataclass(frozen=True, kw_only=True)
class GriffinConfig(Config):
    recurrent_width: int
    taps: int  # of the convolution before the recurrence


def forward(weights: Scope, config: GriffinConfig) -> Outputs:
    x = embed_tokens(weights, config) * embedding_scale(config.width)
    for block, layer in weights.layers(config):
        normed = rms_norm(x, block, "attn_norm", config)
        if layer.recurrent:
            x += recurrent_block(normed, block, config)
        else:
            x += self_attention(normed, block, layer, config)
        x += gated_mlp(rms_norm(x, block, "ffn_norm", config), block, config, gelu)
    return language_head(rms_norm(x, weights, "output_norm", config), weights, config)


def recurrent_block(x: Tensor, weights: Scope, config: GriffinConfig) -> Tensor:
    width = config.recurrent_width
    y = gelu(project(x, weights, "lru_y", width))
    x = short_convolution(project(x, weights, "lru_x", width), weights, "lru_conv", config.taps)
    rate = softplus(vector(weights, "lru_decay.weight", width)) * -8.0
    state = rg_lru(x * gate(x, weights, "lru_input_gate"), gate(x, weights, "lru_recurrence_gate") * rate)
    return project(state * y, weights, "lru_output", config.width)


def gate(x: Tensor, weights: Scope, name: str) -> Tensor:
    return sigmoid(block_diagonal(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"])


def embedding_scale(width: int) -> float:
    """The root of the width, rounded to bfloat16's eight bits as it was in training."""
    fraction, exponent = math.frexp(math.sqrt(width))
    return math.ldexp(round(fraction * 256), exponent - 8)


def hub_config(checkpoint: HubCheckpoint) -> GriffinConfig:
    keys = hub.text_keys(checkpoint, DEFAULTS, {"hidden_activation": "hidden_act"})
    # DeepMind's window, which the model was trained with, does not count the token's own key.
    keys = keys.updated({"sliding_window": keys.integer("attention_window_size", 2048) + 1})
    config = hub.read_config(keys, hub.hybrid_layers(keys, _recurrent_layers(keys), sliding=True), hub.TANH_GELU)
    config = replace(config, mlp_width=config.mlp_width // 2, logit_softcap=keys.real("logits_soft_cap"))
    return GriffinConfig(
        **vars(config),
        recurrent_width=keys.integer("lru_width", config.width),
        taps=read_taps(keys, "conv1d_width", 4),
    )


def hub_weights(checkpoint: HubCheckpoint, config: GriffinConfig) -> NamedWeights:
    """The gates are stored block by block, with each block as (inputs, outputs)."""
    weights = with_whole_norms(hub.read_weights(checkpoint, config, NAMES))
    weights = changed(weights, ("lru_input_gate.weight", "lru_recurrence_gate.weight"), transposed)
    biases = ("lru_input_gate.bias", "lru_recurrence_gate.bias")
    return changed(weights, biases, lambda bias: reshaped(bias, bias.rows * bias.columns))


def _recurrent_layers(keys: Metadata) -> list[bool]:
    cycle = [each.choice("block_types", "recurrent", "attention") for each in keys.each("block_types")]
    if not cycle:
        raise ModelError(f"block_types in {keys.origin} is empty")
    return [cycle[index % len(cycle)] == "recurrent" for index in range(hub.layer_count(keys))]


RECURRENT_GEMMA = Family(
    architecture="recurrentgemma",
    forward=forward,
    hub=Reader(("recurrent_gemma",), hub_config, hub_weights),
)
