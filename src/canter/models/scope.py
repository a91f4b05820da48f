"""A model's tensors, as a forward function takes them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from canter.errors import ModelError, UnsupportedError
from canter.graph.tensor import expect
from canter.models.config import Config, Layer
from canter.quant import Weight


@dataclass(frozen=True)
class Scope:
    """The tensors under `prefix`. It notes which are taken: one left over means that the model would run wrongly."""

    tensors: Mapping[str, Weight]
    prefix: str = ""
    taken: set[str] = field(default_factory=set)

    def get(self, name: str) -> Weight | None:
        self.taken.add(self.prefix + name)
        return self.tensors.get(self.prefix + name)

    def __getitem__(self, name: str) -> Weight:
        if weight := self.get(name):
            return weight
        raise ModelError(f"the model lacks the tensor {self.prefix}{name}")

    def factor(self, name: str) -> float | None:
        """The one number that the matrix `name` is to be multiplied by, if its file has taken one out."""
        scale = self.tensors.get(f"{self.prefix}{name}.scale")
        if scale is None or scale.rows * scale.columns != 1:
            return None
        return float(self[f"{name}.scale"].values().item())

    def shaped(self, name: str, *shape: int) -> Weight:
        expect(self[name], *shape)
        return self[name]

    def under(self, prefix: str) -> "Scope":
        return replace(self, prefix=self.prefix + prefix)

    def layers(self, config: Config) -> Iterator[tuple["Scope", Layer]]:
        return ((self.under(prefix), layer) for prefix, layer in config.prefixed_layers())

    def refuse_unused(self, owner: str, design: str) -> None:
        if unused := [weight.name for name, weight in self.tensors.items() if name not in self.taken]:
            listed = ", ".join(unused[:3]) + (f" and {len(unused) - 3} more" if len(unused) > 3 else "")
            raise UnsupportedError(f"{owner} has tensors that {design} has no place for: {listed}")
