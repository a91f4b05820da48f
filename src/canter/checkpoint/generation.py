"""A model's own sampling defaults and end tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from canter.checkpoint.metadata import Metadata

USUAL_WINDOW = 64  # the tokens that llama.cpp and Ollama penalize unless told otherwise
_NO_TOKEN = (None, -1, 0xFFFFFFFF)  # some files say "none" with -1, or with its unsigned twin


@dataclass(frozen=True)
class GenerationConfig:
    """`None` stands where the model states nothing."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    end_tokens: tuple[int, ...] = ()
    suppressed_tokens: tuple[int, ...] = ()  # that it must not write
    # An Ollama model may also state these.
    options: Mapping[str, Any] = field(
        default_factory=dict
    )  # unchecked; a request's among them come before those above
    adapters: Mapping[str, Path] = field(default_factory=dict)  # which are loaded with it
    system: str = ""  # for a chat that has no system message
    examples: Sequence[Mapping[str, str]] = ()  # messages that every chat begins with


def from_hub(stated: Metadata, config: Metadata) -> GenerationConfig:
    """From generation_config.json and config.json. In a multimodal config, the outer list of end tokens is fuller."""
    model_ends = _token_ids(config, "eos_token_id") or _token_ids(config.nested("text_config"), "eos_token_id")
    generation = _read(stated, "temperature", "repetition_penalty", _token_ids(stated, "eos_token_id") + model_ends)
    generation = replace(generation, suppressed_tokens=tuple(_token_ids(stated, "suppress_tokens")))
    return generation if stated.flag("do_sample", True) else replace(generation, temperature=0.0)


def from_gguf(keys: Metadata) -> GenerationConfig:
    names = ("eos_token_id", "eot_token_id", "eom_token_id", "eos_token_ids")  # only Ollama writes the list
    ends = [token for name in names for token in _token_ids(keys.under("tokenizer.ggml."), name)]
    generation = _read(keys.under("general.sampling."), "temp", "penalty_repeat", ends)
    return replace(generation, suppressed_tokens=tuple(_token_ids(keys, "tokenizer.ggml.suppress_tokens")))


def _read(keys: Metadata, temperature: str, penalty: str, end_tokens: Iterable[int]) -> GenerationConfig:
    return GenerationConfig(
        temperature=keys.real(temperature, least=0) if temperature in keys else None,
        top_k=max(keys.integer("top_k", least=-1), 0) if "top_k" in keys else None,
        top_p=keys.real("top_p", least=0, most=1) if "top_p" in keys else None,
        min_p=keys.real("min_p", least=0, most=1) if "min_p" in keys else None,
        repetition_penalty=keys.real(penalty) if penalty in keys else None,
        end_tokens=tuple(dict.fromkeys(end_tokens)),
    )


def _token_ids(keys: Metadata, key: str) -> list[int]:
    return [each.integer(key, least=0) for each in keys.each(key) if each.raw(key) not in _NO_TOKEN]
