"""SmolLM3: Llama with no rotary embedding in every fourth layer."""

from dataclasses import replace

from canter.checkpoint import GgufCheckpoint, HubCheckpoint
from canter.models import gguf, hub
from canter.models.config import Config, all_but_every
from canter.models.families import llama
from canter.models.family import Family, Reader

INTERVAL = 4


def hub_config(checkpoint: HubCheckpoint) -> Config:
    keys = hub.text_keys(checkpoint, {"rope_theta": 2e6, "tie_word_embeddings": True})
    count = hub.layer_count(keys)
    turned = all_but_every(keys.integer("no_rope_layer_interval", INTERVAL), count)
    if "no_rope_layers" in keys:  # despite its name, 1 means rope
        turned = [each.flag("no_rope_layers", True) for each in keys.each("no_rope_layers", count)]
    windowed = keys.flag("use_sliding_window", False)
    layers = hub.attention_layers(keys, [windowed and not turns for turns in turned])
    layers = [layer if turns else replace(layer, rotary=None) for layer, turns in zip(layers, turned, strict=True)]
    return hub.read_config(keys, layers)


def gguf_config(checkpoint: GgufCheckpoint) -> Config:
    keys = gguf.model_keys(checkpoint)
    keys = keys.with_defaults({"attention.rope_pattern": all_but_every(INTERVAL, gguf.layer_count(keys))})
    return gguf.read_config(checkpoint, keys, gguf.attention_layers(checkpoint, keys))


SMOLLM3 = Family(
    architecture="smollm3",
    forward=llama.forward,
    hub=Reader(("smollm3",), hub_config, hub.read_weights),
    gguf=Reader(("smollm3",), gguf_config, llama.gguf_weights),
)
