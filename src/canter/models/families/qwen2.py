"""Qwen2 and Qwen2.5: Llama with biases in attention, and windows that can be switched on in its later layers."""

from canter.checkpoint import GgufCheckpoint, HubCheckpoint, Metadata
from canter.models import gguf, hub
from canter.models.config import Config, Layer
from canter.models.families import llama
from canter.models.family import Family, Reader

HUB_DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}
GGUF_DEFAULTS = {"rope.freq_base": 1e6}


def hub_config(checkpoint: HubCheckpoint) -> Config:
    keys = hub.text_keys(checkpoint, HUB_DEFAULTS)
    return hub.read_config(keys, hub_layers(keys))


def hub_layers(keys: Metadata) -> list[Layer]:
    if not keys.flag("use_sliding_window", False):
        return hub.attention_layers(keys.updated({"sliding_window": None}))
    first = keys.integer("max_window_layers", least=0)
    return hub.attention_layers(keys, [index >= first for index in range(hub.layer_count(keys))])


def gguf_config(checkpoint: GgufCheckpoint) -> Config:
    keys = gguf.model_keys(checkpoint, GGUF_DEFAULTS)
    return gguf.read_config(checkpoint, keys, gguf.attention_layers(checkpoint, keys))


QWEN2 = Family(
    architecture="qwen2",
    forward=llama.forward,
    hub=Reader(("qwen2",), hub_config, hub.read_weights),
    gguf=Reader(("qwen2",), gguf_config, gguf.read_weights),
)
