"""Gemma 3: Gemma 2 with norms on each head in place of the soft caps, and five layers with a window to each without."""

from dataclasses import replace

from canter.checkpoint import GgufCheckpoint, HubCheckpoint, Metadata
from canter.models import gguf, hub
from canter.models.config import Config
from canter.models.families import gemma2
from canter.models.family import Family, Reader
from canter.models.layers import Outputs, head_norm
from canter.models.rearranging import NamedWeights, with_whole_norms
from canter.models.scope import Scope

FULL_EVERY = 6
LONG_CONTEXT = 131_072  # of the models from 4B up, which reach it by a linear scaling
HUB_DEFAULTS = gemma2.HUB_DEFAULTS | {
    "vocab_size": 262_208,
    "max_position_embeddings": LONG_CONTEXT,
    "rope_theta": 1e6,
    "final_logit_softcapping": None,
}
GGUF_DEFAULTS = {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, "attention.sliding_window_pattern": FULL_EVERY}
EPSILON = "attention.layer_norm_rms_epsilon"


def forward(weights: Scope, config: Config) -> Outputs:
    return gemma2.forward(weights, config, qk_norm=head_norm)


def hub_config(checkpoint: HubCheckpoint) -> Config:
    keys = hub.text_keys(checkpoint, HUB_DEFAULTS, gemma2.ALIASES)
    # transformers takes a cap on attention in this config, and never applies it.
    keys = keys.updated({"rope_scaling": _ropes_by_layer_type(keys), "attn_logit_softcapping": None})
    config = gemma2.read_hub_keys(keys.updated({"use_bidirectional_attention": None}), FULL_EVERY)
    return _both_ways(config) if keys.flag("use_bidirectional_attention", False) else config


def hub_weights(checkpoint: HubCheckpoint, config: Config) -> NamedWeights:
    tower = [r"\bvision_tower\.", r"\bmulti_modal_projector\."]
    return with_whole_norms(hub.read_weights(checkpoint, config, gemma2.NAMES, tower))


def gguf_config(checkpoint: GgufCheckpoint) -> Config:
    keys = gguf.model_keys(checkpoint, GGUF_DEFAULTS).updated({"attn_logit_softcapping": None})
    if _is_ollamas(checkpoint, keys):
        keys = _repaired(checkpoint, keys)
    return gemma2.read_gguf_keys(checkpoint, keys, layers_of_27b=62)


def embedder_gguf_config(checkpoint: GgufCheckpoint) -> Config:
    keys = gguf.model_keys(checkpoint, GGUF_DEFAULTS).updated({"attention.causal": None})
    return _both_ways(gguf.read_config(checkpoint, keys, gguf.attention_layers(checkpoint, keys)))


def _both_ways(config: Config) -> Config:
    """EmbeddingGemma has half of each window on either side of a token."""
    layers = tuple(replace(layer, window=layer.window and layer.window // 2 + 1) for layer in config.layers)
    return replace(config, layers=layers, both_ways=True)


def _ropes_by_layer_type(keys: Metadata) -> dict[str, object]:
    """In transformers 4 the parameters are those of full attention, and the windows have only a base."""
    ropes = hub.rope_parameters(keys)
    if hub.FULL not in ropes and hub.SLIDING not in ropes:
        ropes = {hub.FULL: ropes}
    sliding = {"rope_theta": keys.raw("rope_local_base_freq")} | Metadata(ropes, keys.origin).section(hub.SLIDING)
    return ropes | {hub.SLIDING: sliding}


def _is_ollamas(checkpoint: GgufCheckpoint, keys: Metadata) -> bool:
    """Each version of its converter left at least one of these marks."""
    own_keys = ("rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image")
    own_token_keys = ("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token")
    return (
        gguf.has_tower(checkpoint)
        or EPSILON not in keys
        or any(key in keys for key in own_keys)
        or any(key in checkpoint.keys for key in own_token_keys)
    )


def _repaired(checkpoint: GgufCheckpoint, keys: Metadata) -> Metadata:
    keys = keys.with_defaults({EPSILON: 1e-6})
    context = keys.integer("context_length")
    # Its files state Gemma 2's cap. The models that really have one share this architecture, but have no windows.
    if 0 < keys.integer("attention.sliding_window", 0, least=0) < context:
        keys = keys.updated({"final_logit_softcapping": None})
    if context >= LONG_CONTEXT or gguf.has_tower(checkpoint):  # 1B has neither
        keys = keys.with_defaults({"rope.scaling.type": "linear", "rope.scaling.factor": 8.0})
    return keys


GEMMA3 = Family(
    architecture="gemma3",
    forward=forward,
    hub=Reader(("gemma3", "gemma3_text"), hub_config, hub_weights),
    gguf=Reader(("gemma3",), gguf_config, gguf.read_weights),
)
EMBEDDING_GEMMA = Family(
    architecture="gemma-embedding",
    forward=forward,
    gguf=Reader(("gemma-embedding",), embedder_gguf_config, gguf.read_weights),
)
