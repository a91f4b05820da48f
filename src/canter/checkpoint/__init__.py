"""A model's files, whatever its architecture: the hub, GGUF and safetensors."""

from canter.checkpoint.generation import GenerationConfig
from canter.checkpoint.kinds import Checkpoint, GgufCheckpoint, HubCheckpoint
from canter.checkpoint.metadata import Metadata
from canter.checkpoint.opening import open_checkpoint, open_sidecar, open_text
from canter.checkpoint.source import GgufText, HubText, TextSource

__all__ = [
    "Checkpoint",
    "GenerationConfig",
    "GgufCheckpoint",
    "GgufText",
    "HubCheckpoint",
    "HubText",
    "Metadata",
    "TextSource",
    "open_checkpoint",
    "open_sidecar",
    "open_text",
]
