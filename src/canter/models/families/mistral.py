"""Mistral: Llama with a sliding window. Mistral Small 3.1 and 3.2 add a vision tower, under the name mistral3."""

from canter.checkpoint import HubCheckpoint
from canter.models import hub
from canter.models.config import Config
from canter.models.families import llama
from canter.models.family import Family, Reader
from canter.models.rearranging import NamedWeights

DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}


def hub_config(checkpoint: HubCheckpoint) -> Config:
    keys = hub.text_keys(checkpoint, DEFAULTS | {"tie_word_embeddings": checkpoint.architecture == "mistral3"})
    layers = hub.attention_layers(keys, sliding=True)
    keys.choice("model_type", "mistral", "mistral3")  # other text models stand behind the same tower
    return hub.read_config(keys, layers)


def hub_weights(checkpoint: HubCheckpoint, config: Config) -> NamedWeights:
    return hub.read_weights(checkpoint, config, skipped=[r"\bvision_tower\.", r"\bmulti_modal_projector\."])


MISTRAL = Family(architecture="llama", forward=llama.forward, hub=Reader(("mistral",), hub_config, hub_weights))
MISTRAL3 = Family(
    architecture="mistral3",
    forward=llama.forward,
    hub=Reader(("mistral3",), hub_config, hub_weights),
    gguf=Reader(("mistral3",), llama.gguf_config, llama.gguf_weights),
)
