"""Llama, the design that most other families vary. SmolLM and SmolLM2 are Llamas, and in a GGUF so is Mistral."""

import re

from canter.checkpoint import GgufCheckpoint, HubCheckpoint, Metadata
from canter.models import gguf, hub
from canter.models.config import Config
from canter.models.experts import feed_forward
from canter.models.family import Family, Reader
from canter.models.layers import Norm, Outputs, embed_tokens, language_head, rms_norm, self_attention
from canter.models.rearranging import NamedWeights, changed, deinterleaved
from canter.models.scope import Scope

MISTRAL_7B_SIZES = {"embedding_length": 4096, "feed_forward_length": 14_336, "attention.head_count_kv": 8}
MISTRAL_7B_WINDOW = 4096


def forward(weights: Scope, config: Config, qk_norm: Norm | None = None) -> Outputs:
    x = embed_tokens(weights, config)
    for block, layer in weights.layers(config):
        x += self_attention(rms_norm(x, block, "attn_norm", config), block, layer, config, qk_norm=qk_norm)
        x += feed_forward(rms_norm(x, block, "ffn_norm", config), block, layer, config)
    return language_head(rms_norm(x, weights, "output_norm", config), weights, config)


def hub_config(checkpoint: HubCheckpoint) -> Config:
    keys = hub.text_keys(checkpoint, {"max_position_embeddings": 2048})
    return hub.read_config(keys, hub.attention_layers(keys))


def gguf_config(checkpoint: GgufCheckpoint) -> Config:
    keys = gguf.model_keys(checkpoint)
    if _is_first_mistral(checkpoint, keys):
        keys = keys.with_defaults({"attention.sliding_window": MISTRAL_7B_WINDOW})
    return gguf.read_config(checkpoint, keys, gguf.attention_layers(checkpoint, keys))


def gguf_weights(checkpoint: GgufCheckpoint, config: Config) -> NamedWeights:
    """The converter interleaves the two halves of each head of the queries and keys."""
    gguf.model_keys(checkpoint).choice("rope.dimension_count", config.head_size)
    interleaved = (".attn_q.weight", ".attn_q.bias", ".attn_k.weight", ".attn_k.bias")
    weights = gguf.read_weights(checkpoint, config)
    return changed(weights, interleaved, lambda weight: deinterleaved(weight, config.head_size))


def _is_first_mistral(checkpoint: GgufCheckpoint, keys: Metadata) -> bool:
    """The converter drops the window of Mistral 7B v0.1. Later models of its sizes have another rope, and no window."""
    if keys.raw("rope.freq_base") not in (None, 10_000) or keys.raw("rope.scaling.factor") not in (None, 0, 1):
        return False
    named = re.search(r"mistral.7b.{,20}v0\.1", checkpoint.keys.text("general.name", ""), re.IGNORECASE)
    return bool(named) or all(keys.raw(key) == size for key, size in MISTRAL_7B_SIZES.items())


LLAMA = Family(
    architecture="llama",
    forward=forward,
    hub=Reader(("llama",), hub_config, hub.read_weights),
    gguf=Reader(("llama",), gguf_config, gguf_weights),
)
