"""GLM-4.7-Flash: DeepSeek's design. llama.cpp's converter calls it deepseek2, and Ollama's called it glm4moelite."""

from canter.checkpoint import GgufCheckpoint, HubCheckpoint
from canter.models import gguf, hub
from canter.models.families import deepseek2
from canter.models.families.deepseek2 import LatentConfig
from canter.models.family import Family, Reader

DEFAULTS = deepseek2.DEFAULTS | {
    "q_lora_rank": 768,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.8,
    "n_group": 1,
    "rms_norm_eps": 1e-5,
}


def hub_config(checkpoint: HubCheckpoint) -> LatentConfig:
    return deepseek2.read_hub_keys(hub.text_keys(checkpoint, DEFAULTS, deepseek2.ALIASES))


def gguf_config(checkpoint: GgufCheckpoint) -> LatentConfig:
    """Ollama gives a head's sizes in the plain keys and the latent's in those that end in _mla: the other way round."""
    keys = gguf.model_keys(checkpoint).updated({"attention.key_length_mla": None, "attention.value_length_mla": None})
    return deepseek2.read_gguf_keys(checkpoint, keys)


GLM4_MOE_LITE = Family(
    architecture="deepseek2",
    forward=deepseek2.forward,
    hub=Reader(("glm4_moe_lite",), hub_config, deepseek2.hub_weights),
    gguf=Reader(("glm4moelite",), gguf_config, deepseek2.gguf_weights),
    head=deepseek2.HEAD,
)
