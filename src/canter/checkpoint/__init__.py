"""A model's files, whatever its architecture: the hub, GGUF and safetensors."""

from canter.checkpoint.generation import GenerationConfig
from canter.checkpoint.kinds import Checkpoint, GgufCheckpoint, HubCheckpoint
from canter.checkpoint.metadata import Metadata
from canter.checkpoint.opening import find_local, open_checkpoint, open_newest, open_sidecar, open_text, stored_models
from canter.checkpoint.source import GgufText, HubText, TextSource
from canter.checkpoint.stored import StoredModel

__all__ = [
    "Checkpoint",
    "GenerationConfig",
    "GgufCheckpoint",
    "GgufText",
    "HubCheckpoint",
    "HubText",
    "Metadata",
    "StoredModel",
    "TextSource",
    "find_local",
    "open_checkpoint",
    "open_newest",
    "open_sidecar",
    "open_text",
    "stored_models",
]
