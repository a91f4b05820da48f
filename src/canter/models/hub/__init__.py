"""What families share in reading a Hugging Face folder."""

from canter.models.hub.config import (
    SILU,
    TANH_GELU,
    attention_layers,
    hybrid_layers,
    layer_count,
    layers_of_type,
    read_config,
    read_experts,
    text_keys,
)
from canter.models.hub.rope import FULL, SLIDING, rope_keys, rope_parameters
from canter.models.hub.weights import read_tensors, read_weights

__all__ = [
    "FULL",
    "SILU",
    "SLIDING",
    "TANH_GELU",
    "attention_layers",
    "hybrid_layers",
    "layer_count",
    "layers_of_type",
    "read_config",
    "read_experts",
    "read_tensors",
    "read_weights",
    "rope_keys",
    "rope_parameters",
    "text_keys",
]
