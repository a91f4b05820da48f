"""Traced values. A tensor has a row of float32 for each token of a step, and knows the op that makes it."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from canter.errors import ModelError
from canter.quant import Weight

Function: TypeAlias = Literal[
    "add",
    "multiply",
    "at_most",
    "at_least",
    "silu",
    "gelu",
    "erf_gelu",
    "sigmoid",
    "tanh",
    "exp",
    "softplus",
    "squared_relu",
]
Operand: TypeAlias = "Tensor | Weight | float"


class Op:
    """What a tensor is made by. Subclasses are frozen dataclasses that hold the op's weights and settings."""


@dataclass(frozen=True)
class Elementwise(Op):
    function: Function


@dataclass(frozen=True)
class Constant(Op):
    """The same number everywhere."""

    value: float


@dataclass(frozen=True)
class Vector(Op):
    """The same vector in every row."""

    weight: Weight


@dataclass(frozen=True)
class Input(Op):
    """Rows that the graph's caller supplies."""

    name: str


@dataclass(frozen=True)
class Columns(Op):
    start: int


@dataclass(frozen=True)
class Wanted(Op):
    """Only the rows whose logits somebody wants."""


@dataclass(frozen=True, eq=False)
class Tensor:
    op: Op
    inputs: tuple["Tensor", ...]
    width: int

    def __add__(self, other: Operand) -> "Tensor":
        return Tensor(Elementwise("add"), (self, self._operand(other)), self.width)

    def __mul__(self, other: Operand) -> "Tensor":
        return Tensor(Elementwise("multiply"), (self, self._operand(other)), self.width)

    def columns(self, start: int, stop: int) -> "Tensor":
        assert 0 <= start < stop <= self.width
        return Tensor(Columns(start), (self,), stop - start)

    def _operand(self, other: Operand) -> "Tensor":
        if isinstance(other, Tensor):
            if other.width != self.width:
                raise ModelError(f"the model's weights do not fit together: widths {self.width} and {other.width}")
            return other
        if isinstance(other, Weight):
            expect(other, self.width)
            return Tensor(Vector(other), (), self.width)
        return Tensor(Constant(float(other)), (), self.width)

    def __repr__(self) -> str:
        return f"Tensor({self.op}, width={self.width})"


def expect(weight: Weight, *shape: int) -> None:
    """Kernels trust shapes, so every op checks its weights as it is traced."""
    if weight.shape != shape:
        raise ModelError(f"tensor {weight.name} has shape {weight.shape}, but the model's config needs {shape}")


def in_order(*outputs: Tensor) -> list[Tensor]:
    """Every tensor that `outputs` need, each after its inputs. A deep model would overflow a recursive walk."""
    ordered: dict[Tensor, None] = {}
    stack = list(reversed(outputs))
    while stack:
        missing = [tensor for tensor in stack[-1].inputs if tensor not in ordered]
        if missing:
            stack.extend(reversed(missing))
        else:
            ordered[stack.pop()] = None
    return list(ordered)
