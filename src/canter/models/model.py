"""From a model's name to its config and weights, and from those to its graph."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

from canter.checkpoint import Checkpoint, GenerationConfig, GgufCheckpoint, TextSource, open_checkpoint
from canter.errors import UnsupportedError
from canter.graph.graph import Graph
from canter.models import gguf
from canter.models.config import Config
from canter.models.family import Family, find_family
from canter.models.scope import Scope
from canter.quant import FORMATS, Float, Weight


@dataclass(frozen=True, kw_only=True)
class Model:
    """A checkpoint as its family reads it, which is the same for both kinds."""

    name: str  # printable text
    family: Family[Any]
    config: Config
    weights: Mapping[str, Weight] = field(repr=False)  # named and laid out as `rearranging` says
    generation: GenerationConfig
    text: TextSource

    def parameters(self) -> Counter[str]:
        """How many each format holds. Tied weights count once."""
        counts: Counter[str] = Counter()
        for weight in self.weights.values():
            counts[weight.format.name] += prod(weight.shape)
        return counts

    def main_format(self, quantize: str | None) -> str:
        """The format that holds most parameters once they are loaded. Only floats can be quantized."""
        [(stored, _)] = self.parameters().most_common(1)
        return quantize.upper() if quantize and isinstance(FORMATS[stored], Float) else stored


def open_model(model: str | Path, progress: bool = False) -> Model:
    """Read a GGUF file, a Hugging Face folder or a hub id. Weights stay on disk until they are asked for."""
    checkpoint = open_checkpoint(model, _check, progress)
    family, reader = find_family(checkpoint)
    config = reader.config(checkpoint)
    weights = reader.weights(checkpoint, config)
    return Model(
        name=checkpoint.name,
        family=family,
        config=replace(config, tied=config.tied and "output.weight" not in weights),
        weights=weights,
        generation=checkpoint.generation(),
        text=checkpoint.text,
    )


def trace(model: Model, context: int, wanted: Sequence[str] = ("logits",)) -> Graph:
    """The graph of the `wanted` outputs, for sequences of up to `context` tokens."""
    weights = Scope(model.weights)
    outputs = model.family.forward(weights, replace(model.config, context=context))
    if unused := weights.unused():
        listed = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if len(unused) > 3 else "")
        raise UnsupportedError(f"{model.name} has tensors that {model.family.architecture} has no place for: {listed}")
    return Graph({name: outputs[name] for name in wanted})


def _check(checkpoint: Checkpoint) -> None:
    """Refuse all that can be refused without the weights."""
    _, reader = find_family(checkpoint)
    config = reader.config(checkpoint)
    if isinstance(checkpoint, GgufCheckpoint):
        gguf.read_tensors(checkpoint, config)  # the header has their formats
