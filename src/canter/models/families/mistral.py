"""Mistral: Llama with a sliding window. Mistral Small 3.1 and 3.2 add a vision tower, under the name mistral3.

Ministral 3 and Devstral 2 go by that name too. Past their original context, they sharpen attention step by step.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from canter.checkpoint import GgufCheckpoint, HubCheckpoint
from canter.graph.ops import embed, repeat
from canter.graph.tensor import Tensor
from canter.models import gguf, hub
from canter.models.config import Config
from canter.models.experts import feed_forward
from canter.models.families import llama
from canter.models.family import Family, Reader
from canter.models.layers import Outputs, embed_tokens, language_head, rms_norm, self_attention
from canter.models.rearranging import NamedWeights
from canter.models.rotary import yarn_magnitude
from canter.models.scope import Scope
from canter.quant import F32, Weight

DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}
BETA, ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"
MINISTRAL_DEFAULTS = {
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
}
MINISTRAL_ROPE = {"type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1}
MINISTRAL_ROPE |= {ORIGINAL: 16_384, BETA: 0.1}


@dataclass(frozen=True, kw_only=True)
class MistralConfig(Config):
    sharpening: float = 0.0  # queries are multiplied by 1 + sharpening × log(1 + position // original_context)
    original_context: int = 1


def forward(weights: Scope, config: MistralConfig) -> Outputs:
    x, scale = embed_tokens(weights, config), query_scale(config)
    for block, layer in weights.layers(config):
        x += self_attention(rms_norm(x, block, "attn_norm", config), block, layer, config, query_scale=scale)
        x += feed_forward(rms_norm(x, block, "ffn_norm", config), block, layer, config)
    return language_head(rms_norm(x, weights, "output_norm", config), weights, config)


def query_scale(config: MistralConfig) -> Tensor | None:
    """Each row's factor, looked up by its position, for all the layers. Within the original context it is exactly 1."""
    context, original = config.context, config.original_context
    if not config.sharpening or context <= original:
        return None

    def read() -> NDArray[np.uint8]:
        steps = [1 + config.sharpening * math.log(1 + step) for step in range(-(-context // original))]
        return np.repeat(np.array(steps, np.float32), original)[:context, None].view(np.uint8)

    factors = embed(Weight("the queries' factors", F32, (context, 1), read), context, 1, by_position=True)
    return repeat(factors, config.heads * config.head_size)


def hub_config(checkpoint: HubCheckpoint) -> MistralConfig:
    tied = {"tie_word_embeddings": checkpoint.architecture == "mistral3"}
    keys = hub.text_keys(checkpoint, DEFAULTS | tied)
    # Other text models stand behind the same tower.
    if keys.choice("model_type", "mistral", "mistral3", "ministral3") != "ministral3":
        return MistralConfig(**vars(hub.read_config(keys, hub.attention_layers(keys, sliding=True))))
    keys = hub.text_keys(checkpoint, MINISTRAL_DEFAULTS | tied)
    rope = keys.updated({"rope_scaling": hub.rope_parameters(keys) or MINISTRAL_ROPE}).nested("rope_scaling")
    keys = keys.updated({"rope_scaling": {**rope.values, BETA: None}})
    config = hub.read_config(keys, hub.attention_layers(keys, sliding=True))
    return MistralConfig(**vars(config), sharpening=rope.real(BETA, least=0), original_context=rope.integer(ORIGINAL))


def hub_weights(checkpoint: HubCheckpoint, config: Config) -> NamedWeights:
    return hub.read_weights(checkpoint, config, skipped=[r"\bvision_tower\.", r"\bmulti_modal_projector\."])


def gguf_config(checkpoint: GgufCheckpoint) -> MistralConfig:
    keys = gguf.model_keys(checkpoint)
    sharpening = keys.real("attention.temperature_scale", 0, least=0)
    original = keys.integer("rope.scaling.original_context_length", keys.integer("context_length"))
    # As in llama.cpp, YaRN's magnitude is divided by a second one. Ministral's two cancel.
    under = keys.real("rope.scaling.yarn_log_multiplier", 0, least=0)
    magnitude = keys.real("rope.scaling.attn_factor", 1.0)
    if keys.raw("rope.scaling.type") == "yarn":
        keys.choice("rope.scaling.mscale", 1)  # only Ollama states the first one's weight
        magnitude /= yarn_magnitude(keys.real("rope.scaling.factor", 1, least=0), under)
    read = {"attention.temperature_scale": None, "rope.scaling.yarn_log_multiplier": None}
    keys = keys.updated(read | {"rope.scaling.attn_factor": magnitude})
    config = gguf.read_config(checkpoint, keys, gguf.attention_layers(checkpoint, keys))
    return MistralConfig(**vars(config), sharpening=sharpening, original_context=original)


MISTRAL = Family(architecture="llama", forward=forward, hub=Reader(("mistral",), hub_config, hub_weights))
MISTRAL3 = Family(
    architecture="mistral3",
    forward=forward,
    hub=Reader(("mistral3", "ministral3"), hub_config, hub_weights),
    gguf=Reader(("mistral3",), gguf_config, llama.gguf_weights),
)
