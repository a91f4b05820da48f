"""Muse Glimmer: a norm on each side of every sublayer, gated attention, and rotation only in layers with a window."""

from dataclasses import dataclass, replace

import numpy as np

from canter.checkpoint import GgufCheckpoint, HubCheckpoint
from canter.graph.ops import normalize, silu
from canter.models import gguf, hub
from canter.models.config import Config, all_but_every
from canter.models.families import gemma2, llama
from canter.models.family import Family, Reader
from canter.models.layers import Outputs, embed_tokens, gated_mlp, head_norm, language_head, rms_norm, self_attention
from canter.models.rearranging import NamedWeights, with_whole_norms
from canter.models.scope import Scope
from canter.quant import Weight

FULL_EVERY = 4
HUB_DEFAULTS = {
    "vocab_size": 202_048,
    "max_position_embeddings": 131_072,
    "hidden_size": 6656,
    "intermediate_size": 19_968,
    "num_hidden_layers": 52,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "sliding_window": 2048,
    "rms_norm_eps": 1e-5,
    "final_logit_softcapping": 20.0,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
}
NAMES = gemma2.NAMES | {"layers.{}.self_attn.gate_proj": "blk.{}.attn_gate"}
TOWER = r"\bvision_(tower|adapter|projection)\."


@dataclass(frozen=True, kw_only=True)
class GlimmerConfig(Config):
    post_eps: float = 1e-8  # of the norms that follow a sublayer


def forward(weights: Scope, config: GlimmerConfig) -> Outputs:
    x = normalize(embed_tokens(weights, config), config.eps)
    for block, layer in weights.layers(config):
        normed = rms_norm(x, block, "attn_norm", config)
        update = self_attention(normed, block, layer, config, qk_norm=head_norm, gated=True)
        x += normalize(update, config.post_eps) * block["post_attention_norm.weight"]
        update = gated_mlp(rms_norm(x, block, "ffn_norm", config), block, config, silu)
        x += normalize(update, config.post_eps) * block["post_ffw_norm.weight"]
    return language_head(rms_norm(x, weights, "output_norm", config), weights, config)


def hub_config(checkpoint: HubCheckpoint) -> GlimmerConfig:
    keys = hub.text_keys(checkpoint, HUB_DEFAULTS, gemma2.ALIASES)
    keys.choice("output_soft_cap_temp", None)  # the sign of an older layout, whose qk_scale_factor has another meaning
    count = hub.layer_count(keys)
    sliding = turned = all_but_every(FULL_EVERY, count + -count % FULL_EVERY)[-count:]  # counted from the last layer
    if "layer_rope_theta" in keys:  # transformers gives the one base to each layer that has any
        base = hub.rope_keys(keys).real("rope_theta", 10_000.0)
        turned = [each.choice("layer_rope_theta", 0, base) != 0 for each in keys.each("layer_rope_theta", count)]
    pairs = zip(hub.attention_layers(keys, sliding), turned, strict=True)
    config = replace(
        hub.read_config(keys, [layer if turns else replace(layer, rotary=None) for layer, turns in pairs]),
        logit_scale=keys.real("output_multiplier"),
        logit_softcap=keys.real("final_logit_softcapping"),
    )
    return GlimmerConfig(**vars(config), post_eps=keys.real("post_norm_eps", GlimmerConfig.post_eps, least=0))


def hub_weights(checkpoint: HubCheckpoint, config: Config) -> NamedWeights:
    """The last norm's weight is stored whole. The heads' norms have none, and get those that a GGUF has."""
    stored = hub.read_weights(checkpoint, config, NAMES, [TOWER])
    weights = stored | with_whole_norms({name: stored[name] for name in stored if name != "output_norm.weight"})
    scales = {"attn_q_norm": hub.text_keys(checkpoint, HUB_DEFAULTS).real("qk_scale_factor"), "attn_k_norm": 1}
    for prefix, _ in config.prefixed_layers():
        for norm, scale in scales.items():
            weights.setdefault(f"{prefix}{norm}.weight", Weight.of(norm, np.full(config.head_size, scale)))
    return weights


def gguf_config(checkpoint: GgufCheckpoint) -> GlimmerConfig:
    keys = gguf.model_keys(checkpoint, {"attention.sliding_window_pattern": FULL_EVERY})
    keys.integer("attention.sliding_window")  # it has no default, and without it no layer would turn
    layers = [each if each.window else replace(each, rotary=None) for each in gguf.attention_layers(checkpoint, keys)]
    config = gguf.read_config(checkpoint, keys.updated({"logit_scale": None}), layers)
    return GlimmerConfig(**vars(replace(config, logit_scale=keys.real("logit_scale"))))


MUSE_GLIMMER = Family(
    architecture="muse-glimmer",
    forward=forward,
    hub=Reader(("muse_glimmer", "muse_glimmer_text"), hub_config, hub_weights),
    gguf=Reader(("muse-glimmer",), gguf_config, llama.gguf_weights),
)
