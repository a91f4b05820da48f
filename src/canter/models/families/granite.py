"""Granite: Llama with four multipliers. It may have experts, and in Granite 4 most layers may be Mamba2."""

from dataclasses import dataclass, replace

from canter.checkpoint import GgufCheckpoint, HubCheckpoint, Metadata
from canter.models import gguf, hub
from canter.models.config import MOST_HEAD_SIZE, Config, Layer, read_taps, with_experts, with_recurrent
from canter.models.experts import feed_forward
from canter.models.families import llama
from canter.models.family import Family, Reader
from canter.models.layers import Outputs, embed_tokens, language_head, rms_norm, self_attention
from canter.models.mamba import Mamba, gguf_mamba, hub_names, mamba_layer, refuse_limited_steps, with_mamba_vectors
from canter.models.rearranging import NamedWeights, rename, unfuse
from canter.models.scope import Scope

HYBRID = "granitemoehybrid"
HUB_DEFAULTS = {"max_position_embeddings": 2048, "num_local_experts": 8, "num_experts_per_tok": 2}
MAMBA_TYPES, ATTENTION_TYPES = ("mamba", "linear_attention"), ("attention", hub.FULL)  # in transformers 4 and 5
NAMES = hub_names("layers.{}.mamba") | {
    "layers.{}.block_sparse_moe.router": "blk.{}.ffn_gate_inp",
    "layers.{}.block_sparse_moe.router.layer": "blk.{}.ffn_gate_inp",
    "layers.{}.block_sparse_moe.input_linear": "blk.{}.ffn_gate_up_exps",
    "layers.{}.block_sparse_moe.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps",
    "layers.{}.block_sparse_moe.output_linear": "blk.{}.ffn_down_exps",
    "layers.{}.block_sparse_moe.experts.down_proj": "blk.{}.ffn_down_exps",
    "layers.{}.shared_mlp.input_linear": "blk.{}.ffn_gate_up_shexp",
    "layers.{}.shared_mlp.output_linear": "blk.{}.ffn_down_shexp",
}


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(Config):
    embedding_scale: float
    residual_scale: float  # of all that a layer adds
    mamba: Mamba | None  # if any layer is recurrent


def forward(weights: Scope, config: GraniteConfig) -> Outputs:
    x = embed_tokens(weights, config) * config.embedding_scale
    for block, layer in weights.layers(config):
        normed = rms_norm(x, block, "attn_norm", config)
        if layer.recurrent and config.mamba:
            x += mamba_layer(normed, block, config.mamba, config) * config.residual_scale
        else:
            x += self_attention(normed, block, layer, config) * config.residual_scale
        x += feed_forward(rms_norm(x, block, "ffn_norm", config), block, layer, config) * config.residual_scale
    return language_head(rms_norm(x, weights, "output_norm", config), weights, config)


def hub_config(checkpoint: HubCheckpoint) -> GraniteConfig:
    keys, hybrid = hub.text_keys(checkpoint, HUB_DEFAULTS), checkpoint.architecture == HYBRID
    layers = _hub_hybrid_layers(keys) if hybrid else hub.attention_layers(keys)
    shared_width = keys.integer("shared_intermediate_size", 1024 if hybrid else 0, least=int(hybrid))
    if "moe" in checkpoint.architecture and keys.integer("num_local_experts", 0, least=0):
        experts = hub.read_experts(keys, "intermediate_size")
        layers = with_experts(layers, replace(experts, normalized=True, shared_width=shared_width))
    elif hybrid:  # with no experts, the shared one is the MLP
        keys = keys.updated({"intermediate_size": shared_width})
    config = replace(hub.read_config(keys, layers), attention_scale=keys.real("attention_multiplier", 1.0))
    return GraniteConfig(
        **vars(replace(config, logit_scale=1 / keys.real("logits_scaling", 1.0))),
        embedding_scale=keys.real("embedding_multiplier", 1.0),
        residual_scale=keys.real("residual_multiplier", 1.0),
        mamba=_hub_mamba(keys) if any(layer.recurrent for layer in layers) else None,
    )


def hub_weights(checkpoint: HubCheckpoint, config: GraniteConfig) -> NamedWeights:
    weights = hub.read_weights(checkpoint, config, NAMES)
    for prefix, layer in config.prefixed_layers():
        suffix, width = ("_shexp", layer.experts.shared_width) if layer.experts else ("", config.mlp_width)
        unfuse(weights, prefix, "ffn_gate_up_shexp", {f"ffn_gate{suffix}": width, f"ffn_up{suffix}": width})
        rename(weights, f"{prefix}ffn_down_shexp.weight", f"{prefix}ffn_down{suffix}.weight")
    return weights


def gguf_config(checkpoint: GgufCheckpoint) -> GraniteConfig:
    keys = gguf.model_keys(checkpoint, {"expert_weights_norm": True})
    layers = with_recurrent(gguf.attention_layers(checkpoint, keys), gguf.keyless_layers(keys))
    if not keys.flag("rope.scaling.finetuned", True):  # the converter's word for having a rope at all
        layers = [replace(layer, rotary=None) for layer in layers]
    if keys.integer("expert_count", 0, least=0):
        shared_width = keys.integer("expert_shared_feed_forward_length", 0, least=0)
        layers = with_experts(layers, replace(gguf.read_experts(checkpoint, keys), shared_width=shared_width))
    scales = {key: keys.real(key, 0, least=0) or 1.0 for key in ("embedding_scale", "residual_scale", "logit_scale")}
    config = gguf.read_config(checkpoint, keys.updated(dict.fromkeys(scales)), layers)
    return GraniteConfig(
        **vars(replace(config, logit_scale=1 / scales["logit_scale"])),  # Granite's key is a divisor
        embedding_scale=scales["embedding_scale"],
        residual_scale=scales["residual_scale"],
        mamba=gguf_mamba(keys) if any(layer.recurrent for layer in layers) else None,
    )


def gguf_weights(checkpoint: GgufCheckpoint, config: GraniteConfig) -> NamedWeights:
    return with_mamba_vectors(llama.gguf_weights(checkpoint, config), config)


def _hub_hybrid_layers(keys: Metadata) -> list[Layer]:
    key = "layers_block_type" if "layers_block_type" in keys else "layer_types"
    types = [each.choice(key, *MAMBA_TYPES, *ATTENTION_TYPES) for each in keys.each(key, hub.layer_count(keys))]
    layers = hub.hybrid_layers(keys, [each in MAMBA_TYPES for each in types])
    if keys.choice("position_embedding_type", "nope", "rope") == "rope":
        return layers
    return [replace(layer, rotary=None) for layer in layers]


def _hub_mamba(keys: Metadata) -> Mamba:
    refuse_limited_steps(keys, "time_step_limit")
    heads = keys.integer("mamba_n_heads", 128)
    if keys.raw("mamba_d_head") in (None, "auto"):
        keys = keys.updated({"mamba_d_head": keys.integer("mamba_expand", 2) * keys.integer("hidden_size") // heads})
    return Mamba(
        heads=heads,
        head_size=keys.integer("mamba_d_head", most=MOST_HEAD_SIZE),
        groups=keys.integer("mamba_n_groups", 1),
        key_size=keys.integer("mamba_d_state", 256, most=MOST_HEAD_SIZE),
        taps=read_taps(keys, "mamba_d_conv", 4),
    )


GRANITE = Family(
    architecture="granite",
    forward=forward,
    hub=Reader(("granite",), hub_config, hub_weights),
    gguf=Reader(("granite",), gguf_config, gguf_weights),
)
GRANITE_MOE = Family(
    architecture="granitemoe",
    forward=forward,
    hub=Reader(("granitemoe", "granitemoeshared"), hub_config, hub_weights),
    gguf=Reader(("granitemoe",), gguf_config, gguf_weights),
)
GRANITE_HYBRID = Family(
    architecture="granitehybrid",
    forward=forward,
    hub=Reader((HYBRID,), hub_config, hub_weights),
    gguf=Reader(("granitehybrid",), gguf_config, gguf_weights),
)
