"""What a family's module declares, and how the module is found."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import takewhile
from pkgutil import iter_modules
from typing import Any, Generic, TypeVar

from canter.checkpoint import Checkpoint, GgufCheckpoint, HubCheckpoint
from canter.errors import UnsupportedError
from canter.models import families
from canter.models.config import Config
from canter.models.layers import Outputs
from canter.models.rearranging import NamedWeights
from canter.models.scope import Scope

Kind = TypeVar("Kind", HubCheckpoint, GgufCheckpoint)
OwnConfig = TypeVar("OwnConfig", bound=Config)


@dataclass(frozen=True)
class Reader(Generic[Kind, OwnConfig]):
    """How a family reads one kind of checkpoint. `config` also runs before a download, when there are no weights."""

    names: tuple[str, ...]  # its values of config.json's model_type, or of a GGUF's general.architecture
    config: Callable[[Kind], OwnConfig]
    weights: Callable[[Kind, OwnConfig], NamedWeights]


@dataclass(frozen=True, kw_only=True)
class Family(Generic[OwnConfig]):
    architecture: str  # GGUF's name for it, where it has one
    forward: Callable[[Scope, OwnConfig], Outputs]
    hub: Reader[HubCheckpoint, OwnConfig] | None = None
    gguf: Reader[GgufCheckpoint, OwnConfig] | None = None


def find_family(checkpoint: Checkpoint) -> tuple[Family[Any], Reader[Any, Any]]:
    """The family that claims a checkpoint, and its reader for that kind."""
    name, known = checkpoint.architecture, set[str]()
    for family in _families(name):
        if reader := family.hub if isinstance(checkpoint, HubCheckpoint) else family.gguf:
            if name in reader.names:
                return family, reader
            known.update(reader.names)
    raise UnsupportedError(f"the architecture {name[:64]!r} is not supported; Canter runs {', '.join(sorted(known))}")


def _families(name: str) -> Iterator[Family[Any]]:
    """Every family, from the modules named most like `name` to the least. A launch imports only as far as it reads."""

    def likeness(module: str) -> int:
        letters = zip(module.replace("_", ""), name.replace("_", ""), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], letters)))

    for module in sorted((found.name for found in iter_modules(families.__path__)), key=likeness, reverse=True):
        declared = vars(import_module(f"{families.__name__}.{module}")).values()
        yield from (value for value in declared if isinstance(value, Family))
