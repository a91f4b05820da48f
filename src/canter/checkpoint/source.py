"""Where a model's tokenizer and chat template come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias


@dataclass(frozen=True)
class HubText:
    """A folder that holds tokenizer.json, tokenizer_config.json, chat_template.jinja and so on."""

    folder: Path


@dataclass(frozen=True)
class GgufText:
    """Every key of a GGUF file. Arrays of strings are lists, and arrays of numbers are NumPy's."""

    metadata: Mapping[str, Any] = field(repr=False)


TextSource: TypeAlias = HubText | GgufText
