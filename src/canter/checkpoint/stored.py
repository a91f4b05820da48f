"""A model that is on this machine already."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    name: str
    store: Literal["hub", "ollama"]
    path: Path  # which opens it with no request
    size: int  # of its files
    modified: float
