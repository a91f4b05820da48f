"""What families share in reading a GGUF."""

from canter.models.gguf.config import (
    attention_layers,
    each_layer,
    keyless_layers,
    layer_count,
    model_keys,
    read_config,
    read_experts,
)
from canter.models.gguf.weights import has_tower, read_tensors, read_weights

__all__ = [
    "attention_layers",
    "each_layer",
    "has_tower",
    "keyless_layers",
    "layer_count",
    "model_keys",
    "read_config",
    "read_experts",
    "read_tensors",
    "read_weights",
]
