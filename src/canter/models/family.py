"""What a family's module declares, and how the module is found."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import takewhile
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from canter.checkpoint import Checkpoint, GgufCheckpoint, HubCheckpoint
from canter.errors import UnsupportedError
from canter.models import families
from canter.models.config import Config
from canter.models.heads.head import Head
from canter.models.layers import Outputs
from canter.models.rearranging import NamedWeights
from canter.models.scope import Scope

if TYPE_CHECKING:
    from canter.models.model import Model

Declared = TypeVar("Declared")
Kind = TypeVar("Kind", HubCheckpoint, GgufCheckpoint)
OwnConfig = TypeVar("OwnConfig", bound=Config)


@dataclass(frozen=True)
class Reader(Generic[Kind, OwnConfig]):
    """How a family reads one kind of checkpoint. `config` also runs before a download, when there are no weights."""

    names: tuple[str, ...]  # its values of config.json's model_type, or of a GGUF's general.architecture
    config: Callable[[Kind], OwnConfig]
    weights: Callable[[Kind, OwnConfig], NamedWeights]


@dataclass(frozen=True, kw_only=True)
class HeadFamily:
    """A kind of draft head. It lies in its model's own checkpoint, or in one to itself."""

    claims: Callable[[Checkpoint], bool]  # whether this is such a head with no model; it also runs before a download
    read: Callable[[Checkpoint, "Model"], Head | None]  # from a checkpoint that it claims, or from the model's own
    for_any_model: bool = False  # or else only for the families that name it


class AdapterTerm(NamedTuple):
    """What an adapter adds to one of the model's matrices: `up` times `down`."""

    prefix: str  # of the matrix's name, such as blk.0
    part: str  # such as attn_q
    down: NDArray[np.float32]
    up: NDArray[np.float32]
    from_gguf: bool


@dataclass(frozen=True, kw_only=True)
class Family(Generic[OwnConfig]):
    architecture: str  # GGUF's name for it, where it has one
    forward: Callable[[Scope, OwnConfig], Outputs]
    hub: Reader[HubCheckpoint, OwnConfig] | None = None
    gguf: Reader[GgufCheckpoint, OwnConfig] | None = None
    head: HeadFamily | None = None  # the draft head that its models are published with
    stores_transposed: bool = False  # its safetensors hold the layers' matrices as (inputs, outputs)
    # Needed only if llama.cpp's converter reorders some heads, and the GGUF reader leaves them so.
    reorder_adapter: Callable[[AdapterTerm, "Model"], AdapterTerm] = lambda term, model: term


def find_family(checkpoint: Checkpoint) -> tuple[Family[Any], Reader[Any, Any]]:
    """The family that claims a checkpoint, and its reader for that kind."""
    name, known = checkpoint.architecture, set[str]()
    for family in _declared(Family, name):
        if reader := family.hub if isinstance(checkpoint, HubCheckpoint) else family.gguf:
            if name in reader.names:
                return family, reader
            known.update(reader.names)
    raise UnsupportedError(f"the architecture {name[:64]!r} is not supported; Canter runs {', '.join(sorted(known))}")


def find_head_family(checkpoint: Checkpoint) -> HeadFamily | None:
    return next((family for family in _declared(HeadFamily) if family.claims(checkpoint)), None)


def _declared(kind: type[Declared], name: str = "") -> Iterator[Declared]:
    """All of a kind, from the modules named most like `name` to the least. A launch imports only as far as it reads."""

    def likeness(module: str) -> int:
        letters = zip(module.replace("_", ""), name.replace("_", ""), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], letters)))

    for module in sorted((found.name for found in iter_modules(families.__path__)), key=likeness, reverse=True):
        declared = vars(import_module(f"{families.__name__}.{module}")).values()
        yield from (value for value in declared if isinstance(value, kind))
