"""Gemma 2: a norm on each side of every sublayer, soft caps, and a window in every other layer."""

from dataclasses import replace
from math import sqrt

from canter.checkpoint import GgufCheckpoint, HubCheckpoint, Metadata
from canter.graph.ops import gelu
from canter.models import gguf, hub
from canter.models.config import Config, all_but_every
from canter.models.family import Family, Reader
from canter.models.layers import Norm, Outputs, embed_tokens, gated_mlp, language_head, rms_norm, self_attention
from canter.models.rearranging import NamedWeights, with_whole_norms
from canter.models.scope import Scope

HUB_DEFAULTS = {
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
ALIASES = {"hidden_activation": "hidden_act"}
NAMES = {
    "layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
    "layers.{}.pre_feedforward_layernorm": "blk.{}.ffn_norm",
    "layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
}
GGUF_DEFAULTS = {
    "attention.sliding_window": 4096,
    "attention.sliding_window_pattern": 2,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


def forward(weights: Scope, config: Config, qk_norm: Norm | None = None) -> Outputs:
    x = embed_tokens(weights, config) * sqrt(config.width)
    for block, layer in weights.layers(config):
        update = self_attention(rms_norm(x, block, "attn_norm", config), block, layer, config, qk_norm=qk_norm)
        x += rms_norm(update, block, "post_attention_norm", config)
        update = gated_mlp(rms_norm(x, block, "ffn_norm", config), block, config, gelu)
        x += rms_norm(update, block, "post_ffw_norm", config)
    return language_head(rms_norm(x, weights, "output_norm", config), weights, config)


def hub_config(checkpoint: HubCheckpoint) -> Config:
    return read_hub_keys(hub.text_keys(checkpoint, HUB_DEFAULTS, ALIASES), full_every=2)


def read_hub_keys(keys: Metadata, full_every: int) -> Config:
    sliding = all_but_every(keys.integer("sliding_window_pattern", full_every), hub.layer_count(keys))
    return replace(
        hub.read_config(keys, hub.attention_layers(keys, sliding), hub.TANH_GELU),
        attention_scale=keys.real("query_pre_attn_scalar") ** -0.5,
        attention_softcap=keys.real("attn_logit_softcapping", 0) or None,
        logit_softcap=keys.real("final_logit_softcapping", 0) or None,
    )


def hub_weights(checkpoint: HubCheckpoint, config: Config) -> NamedWeights:
    return with_whole_norms(hub.read_weights(checkpoint, config, NAMES))


def gguf_config(checkpoint: GgufCheckpoint) -> Config:
    return read_gguf_keys(checkpoint, gguf.model_keys(checkpoint, GGUF_DEFAULTS), layers_of_27b=46)


def read_gguf_keys(checkpoint: GgufCheckpoint, keys: Metadata, layers_of_27b: int) -> Config:
    """A GGUF does not say that the 27B model scales its queries by width / heads, and not by the head size."""
    config = gguf.read_config(checkpoint, keys, gguf.attention_layers(checkpoint, keys))
    if len(config.layers) == layers_of_27b and not config.attention_scale:
        return replace(config, attention_scale=(config.width / config.heads) ** -0.5)
    return config


GEMMA2 = Family(
    architecture="gemma2",
    forward=forward,
    hub=Reader(("gemma2",), hub_config, hub_weights),
    gguf=Reader(("gemma2",), gguf_config, gguf.read_weights),
)
