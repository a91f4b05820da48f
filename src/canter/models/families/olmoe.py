"""OLMoE: Llama with experts, and a norm on the whole of the queries and of the keys."""

from canter.checkpoint import GgufCheckpoint, HubCheckpoint
from canter.models import gguf, hub
from canter.models.config import Config, with_experts
from canter.models.families import llama
from canter.models.family import Family, Reader
from canter.models.layers import Outputs, rms_norm
from canter.models.scope import Scope


def forward(weights: Scope, config: Config) -> Outputs:
    return llama.forward(weights, config, qk_norm=rms_norm)


def hub_config(checkpoint: HubCheckpoint) -> Config:
    keys = hub.text_keys(checkpoint, {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5})
    keys.choice("clip_qkv", None)
    return hub.read_config(keys, with_experts(hub.attention_layers(keys), hub.read_experts(keys, "intermediate_size")))


def gguf_config(checkpoint: GgufCheckpoint) -> Config:
    keys = gguf.model_keys(checkpoint)
    layers = with_experts(gguf.attention_layers(checkpoint, keys), gguf.read_experts(checkpoint, keys))
    return gguf.read_config(checkpoint, keys, layers)


OLMOE = Family(
    architecture="olmoe",
    forward=forward,
    hub=Reader(("olmoe",), hub_config, hub.read_weights),
    gguf=Reader(("olmoe",), gguf_config, gguf.read_weights),
)
