"""The tensors of a GGUF that belong to its text model."""

from canter.checkpoint import GgufCheckpoint
from canter.models.config import Config
from canter.models.gguf.config import block_count, model_keys
from canter.models.gguf.rope import ROPE_TENSORS
from canter.models.rearranging import NamedWeights, unfused

# Ollama keeps these in the model's own file.
TOWER = ("v.", "model.vision_tower.", "a.", "mm.")  # the towers for pictures and sound, and their projectors
DRAFT_HEAD = "mtp."
# These size activations, keys and values for floats of four or eight bits, which Canter never rounds them to.
CALIBRATION = (".input_scale", ".k_scale", ".v_scale")


def read_weights(checkpoint: GgufCheckpoint, config: Config) -> NamedWeights:
    """`read_tensors`, with the usual fused tensors split."""
    return unfused(read_tensors(checkpoint, config), config)


def read_tensors(checkpoint: GgufCheckpoint, config: Config) -> NamedWeights:
    """Nothing is read but the header."""
    draft_layers = range(len(config.layers), block_count(model_keys(checkpoint)))
    others = (*TOWER, DRAFT_HEAD, *ROPE_TENSORS, *map(config.layer_prefix.format, draft_layers))
    return checkpoint.weights(lambda name: not name.startswith(others) and not name.endswith(CALIBRATION))


def has_tower(checkpoint: GgufCheckpoint) -> bool:
    return any(name.startswith(TOWER) for name in checkpoint.shapes)
