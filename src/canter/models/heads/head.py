"""A draft head, and the matrices that it shares with the model that it drafts for, its target."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.graph.graph import Graph
from canter.graph.ops import wanted
from canter.graph.tensor import Tensor
from canter.models.config import Config
from canter.models.layers import Outputs
from canter.models.scope import Scope
from canter.quant import Weight
from canter.quant.decode import decode

SAMPLED_ROWS = 64
FLOAT_ERROR = 0.01  # relative; rounding to bfloat16 stays well below it


@dataclass(frozen=True, kw_only=True)
class Head:
    """The target gives it features for each position. From those and the next token, it guesses the one after."""

    name: str  # printable text
    config: Config
    weights: Mapping[str, Weight] = field(repr=False)  # those that `forward` takes, the target's among them
    forward: Callable[[Scope, Any], Outputs]  # from the supplied "hidden", to "logits" and the next step's "hidden"
    features: Callable[[Outputs], Tensor] = itemgetter("hidden")  # from the outputs of the target's forward function
    tokens: NDArray[np.int32] | None = field(default=None, repr=False)  # the target's id for each logit, if they differ

    def trace(self, context: int) -> Graph:
        """The graph of "logits" and "hidden", both for the wanted rows alone.

        Row i takes the token of position i + 1. Its supplied "hidden" is the target's features of position i or, for a
        later guess, what the head gave for the row before. A head that reads the target's keys differs: a row is at
        the position of the first token that the target has yet to read, and only wanted rows need features.
        """
        weights = Scope(self.weights)
        outputs = self.forward(weights, replace(self.config, context=context))
        weights.refuse_unused("it", "a draft head")
        return Graph({"logits": outputs["logits"], "hidden": wanted(outputs["hidden"])})


def shared_matrices(own: Mapping[str, Weight], target: Mapping[str, Weight]) -> dict[str, Weight]:
    """A head's embedding and output matrix: the target's, unless it has its own and that is more than a copy."""
    embedding = target["token_embd.weight"]
    shared = {"token_embd.weight": embedding, "output.weight": target.get("output.weight", embedding)}
    return shared | {name: own[name] for name in shared if name in own and not _is_copy(own[name], shared[name])}


def _is_copy(one: Weight, other: Weight) -> bool:
    """Whether some rows differ by no more than their formats explain. A mistake here can cost only guesses."""
    if one.shape != other.shape:
        return False
    rows = np.linspace(0, one.rows - 1, SAMPLED_ROWS).astype(int)
    first, second = (decode(weight.format, weight.read()[rows]).astype(np.float64) for weight in (one, other))
    # With b bits for each number, quantization errs by about twice 2^-b of their size. This allows double that.
    error = sum(4 * 2 ** (-8 * weight.format.block_bytes / weight.format.size) for weight in (one, other))
    return bool(np.linalg.norm(first - second) <= (FLOAT_ERROR + error) * np.linalg.norm(second))
