"""The residual stream between a model's layers. It is found in the trace, so that no family has to hand it over."""

from canter.errors import UnsupportedError
from canter.graph.ops import Normalize
from canter.graph.tensor import Tensor, Vector, in_order
from canter.models.layers import Outputs
from canter.models.model import Model


def layer_inputs(model: Model, outputs: Outputs) -> list[Tensor]:
    """What each layer takes, which is what its first norm reads, and then what the model's last norm reads."""
    normalized = {  # by each norm's weight, in the order in which they run
        tensor.inputs[1].op.weight: tensor.inputs[0].inputs[0]
        for tensor in in_order(outputs["hidden"])
        if len(tensor.inputs) == 2
        and isinstance(tensor.inputs[0].op, Normalize)
        and isinstance(tensor.inputs[1].op, Vector)
    }
    try:
        firsts = [
            normalized[model.weights[f"{prefix}attn_norm.weight"]] for prefix, _ in model.config.prefixed_layers()
        ]
    except KeyError:
        raise UnsupportedError(
            f"{model.family.architecture} has no single residual stream for a head to read"
        ) from None
    return [*firsts, next(reversed(normalized.values()))]
