"""A traced network."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from canter.graph.tensor import Input, Tensor, in_order


@dataclass(frozen=True, eq=False)
class Graph:
    """It is known by its outputs. Its inputs and its state are whatever those need.

    The output of a model that generates is named "logits".
    """

    outputs: Mapping[str, Tensor]

    @cached_property
    def tensors(self) -> list[Tensor]:
        """Each after its inputs."""
        return in_order(*self.outputs.values())

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {tensor.op.name: tensor for tensor in self.tensors if isinstance(tensor.op, Input)}

    def consumers(self) -> dict[Tensor, list[Tensor]]:
        consumers: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in self.tensors}
        for tensor in self.tensors:
            for used in tensor.inputs:
                consumers[used].append(tensor)
        return consumers

    def rebuilt(self, rebuild: Callable[[Tensor, list[Tensor]], Tensor]) -> "Graph":
        """`rebuild` is given each tensor with its rebuilt inputs, and returns what takes its place."""
        new: dict[Tensor, Tensor] = {}
        for tensor in self.tensors:
            new[tensor] = rebuild(tensor, [new[used] for used in tensor.inputs])
        return Graph({name: new[tensor] for name, tensor in self.outputs.items()})
