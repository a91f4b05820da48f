"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and often LongRoPE."""

from canter.checkpoint import GgufCheckpoint, HubCheckpoint
from canter.models import gguf, hub
from canter.models.config import Config
from canter.models.families import llama
from canter.models.family import Family, Reader
from canter.models.rearranging import NamedWeights, unfuse

NAMES = {"layers.{}.self_attn.qkv_proj": "blk.{}.attn_qkv", "layers.{}.mlp.gate_up_proj": "blk.{}.ffn_up"}


def hub_config(checkpoint: HubCheckpoint) -> Config:
    keys = hub.text_keys(checkpoint, {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096})
    if hub.rope_keys(keys).raw("rope_type") in ("su", "yarn"):  # its first names for LongRoPE
        keys = keys.updated({"rope_scaling": hub.rope_parameters(keys) | {"rope_type": "longrope"}})
    return hub.read_config(keys, hub.attention_layers(keys, sliding=True))


def hub_weights(checkpoint: HubCheckpoint, config: Config) -> NamedWeights:
    return _split_mlps(hub.read_weights(checkpoint, config, NAMES), config)


def gguf_config(checkpoint: GgufCheckpoint) -> Config:
    keys = gguf.model_keys(checkpoint)
    return gguf.read_config(checkpoint, keys, gguf.attention_layers(checkpoint, keys))


def gguf_weights(checkpoint: GgufCheckpoint, config: Config) -> NamedWeights:
    return _split_mlps(gguf.read_weights(checkpoint, config), config)


def _split_mlps(weights: NamedWeights, config: Config) -> NamedWeights:
    for prefix, _ in config.prefixed_layers():
        unfuse(weights, prefix, "ffn_up", {"ffn_gate": config.mlp_width, "ffn_up": config.mlp_width})
    return weights


PHI3 = Family(
    architecture="phi3",
    forward=llama.forward,
    hub=Reader(("phi3",), hub_config, hub_weights),
    gguf=Reader(("phi3",), gguf_config, gguf_weights),
)
