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
from canter.models.heads.head import Head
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
    checkpoint: Checkpoint = field(repr=False)  # a draft head is read from it only when one is wanted

    @property
    def generates(self) -> bool:
        """Or else it embeds or reranks, as `models.encoding` reads it."""
        return not (self.config.both_ways or self.config.question or self.checkpoint.pools)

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
    return read_model(open_checkpoint(model, check_model, progress))


def read_model(checkpoint: Checkpoint) -> Model:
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
        checkpoint=checkpoint,
    )


def trace(model: Model, context: int, head: Head | None = None, *, wanted: Sequence[str] = ("logits",)) -> Graph:
    """The graph of the `wanted` outputs, for sequences of up to `context` tokens.

    With a draft head it also gives "features": for every row, what the head takes as its "hidden".
    """
    if not model.generates:
        raise UnsupportedError(f"{model.name} embeds or reranks, and cannot generate text")
    weights = Scope(model.weights)
    outputs = model.family.forward(weights, replace(model.config, context=context))
    weights.refuse_unused(model.name, model.family.architecture)
    features = {"features": head.features(outputs)} if head else {}
    return Graph({name: outputs[name] for name in wanted} | features)


def check_model(checkpoint: Checkpoint) -> None:
    """Refuse all that can be refused without the weights."""
    _, reader = find_family(checkpoint)
    config = reader.config(checkpoint)
    if isinstance(checkpoint, GgufCheckpoint):
        gguf.read_tensors(checkpoint, config)  # the header has their formats
