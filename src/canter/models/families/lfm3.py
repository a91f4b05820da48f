"""LFM3: LFM2 with longer convolutions, some windows, a gate on each head, and norms on both sides of each block."""

from dataclasses import dataclass
from typing import Any

from canter.checkpoint import GgufCheckpoint, HubCheckpoint, Metadata
from canter.graph.ops import silu
from canter.graph.tensor import Tensor
from canter.models import gguf, hub
from canter.models.config import read_taps, with_recurrent
from canter.models.families import lfm2
from canter.models.family import Family, Reader
from canter.models.layers import Outputs, embed_tokens, gated_mlp, head_norm, language_head, rms_norm, self_attention
from canter.models.rearranging import NamedWeights
from canter.models.scope import Scope

CONVOLUTION = "conv"  # the third type of layer
DEFAULTS = {
    "max_position_embeddings": 128_000,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": 256,
    "tie_word_embeddings": True,
}
ROPES = {
    hub.SLIDING: {"rope_theta": 1e4},
    hub.FULL: {"rope_theta": 1e6, "partial_rotary_factor": 0.5},
}
NAMES = lfm2.NAMES | {
    "embedding_norm": "output_norm",
    "layers.{}.post_operator_norm": "blk.{}.post_attention_norm",
    "layers.{}.post_ffn_norm": "blk.{}.post_ffw_norm",
    "layers.{}.self_attn.gate_proj": "blk.{}.attn_gate",
    "layers.{}.self_attn.g_proj": "blk.{}.attn_gate",
}


@dataclass(frozen=True, kw_only=True)
class Lfm3Config(lfm2.Lfm2Config):
    gated: bool
    sandwiched: bool  # what a block adds has a norm too


def forward(weights: Scope, config: Lfm3Config) -> Outputs:
    def finished(added: Tensor, block: Scope, name: str) -> Tensor:
        return rms_norm(added, block, name, config) if config.sandwiched else added

    x = embed_tokens(weights, config)
    for block, layer in weights.layers(config):
        normed = rms_norm(x, block, "attn_norm", config)
        if layer.recurrent:
            mixed = lfm2.gated_convolution(normed, block, config)
        else:
            mixed = self_attention(normed, block, layer, config, qk_norm=head_norm, gated=config.gated)
        x += finished(mixed, block, "post_attention_norm")
        x += finished(gated_mlp(rms_norm(x, block, "ffn_norm", config), block, config, silu), block, "post_ffw_norm")
    return language_head(rms_norm(x, weights, "output_norm", config), weights, config)


def hub_config(checkpoint: HubCheckpoint) -> Lfm3Config:
    keys = hub.text_keys(checkpoint, DEFAULTS, {"norm_eps": "rms_norm_eps"})
    keys.choice("model_type", "lfm3", "lfm3_vl")
    count = hub.layer_count(keys)
    usual = [
        hub.FULL if index % 4 == 2 else CONVOLUTION if index % 4 or not index else hub.SLIDING for index in range(count)
    ]
    listed = keys.with_defaults({"layer_types": usual}).each("layer_types", count)
    types = [each.choice("layer_types", hub.FULL, hub.SLIDING, CONVOLUTION) for each in listed]
    keys = keys.updated({"layer_types": None, "rope_scaling": _ropes(keys)})
    layers = hub.attention_layers(keys, [each == hub.SLIDING for each in types])
    return Lfm3Config(
        **vars(hub.read_config(keys, with_recurrent(layers, [each == CONVOLUTION for each in types]))),
        taps=read_taps(keys, "conv_L_cache", 7),
        gated=keys.flag("use_attention_gate", True),
        sandwiched=keys.flag("use_sandwich_norm", True),
    )


def hub_weights(checkpoint: HubCheckpoint, config: Lfm3Config) -> NamedWeights:
    return hub.read_weights(checkpoint, config, NAMES, skipped=[r"\bvision_tower\.", r"\bmulti_modal_projector\."])


def gguf_config(checkpoint: GgufCheckpoint) -> Lfm3Config:
    keys = gguf.model_keys(checkpoint, {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4})
    layers = with_recurrent(gguf.attention_layers(checkpoint, keys), gguf.keyless_layers(keys))
    return Lfm3Config(
        **vars(gguf.read_config(checkpoint, keys, layers)),
        taps=read_taps(keys, "shortconv.l_cache"),
        gated=any(name.endswith(".attn_gate.weight") for name in checkpoint.shapes),
        sandwiched="blk.0.post_attention_norm.weight" in checkpoint.shapes,
    )


def _ropes(keys: Metadata) -> dict[str, Any]:
    """The published config calls its partial rope "default", but its pairs span the head, as in llama.cpp."""
    stated = Metadata(hub.rope_parameters(keys) or ROPES, keys.origin)
    ropes = {layer_type: stated.section(layer_type) for layer_type in stated.values}
    plain = [layer_type for layer_type, rope in ropes.items() if rope.get("rope_type", "default") == "default"]
    return ropes | {layer_type: ropes[layer_type] | {"rope_type": "proportional"} for layer_type in plain}


LFM3 = Family(
    architecture="lfm3",
    forward=forward,
    hub=Reader(("lfm3", "lfm3_vl"), hub_config, hub_weights),
    gguf=Reader(("lfm3",), gguf_config, gguf.read_weights),
)
