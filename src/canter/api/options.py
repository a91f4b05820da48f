"""A request's options, checked and filled in with the model's defaults."""

import hashlib
import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any, TypedDict

from canter.api.protocol import Options
from canter.checkpoint import GenerationConfig
from canter.decoding.job import Sampling
from canter.errors import RequestError

DEFAULT_TEMPERATURE = 0.7  # for a model that names none
MAX_SAMPLES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

# The bounds keep every processed logit finite in float32.
_COLDEST = 1e-6
_MAX_BIAS = 1e12
_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


class OptionKeywords(TypedDict, total=False):
    """`Options` as keyword arguments."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logit_bias: Mapping[int, float] | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    repetition_window: int | None
    logprobs: int | None
    json_schema: Any
    regex: str | None
    grammar: str | None
    reasoning_budget: int | None
    cache_salt: str | None


def options_from(keywords: Mapping[str, Any]) -> Options:
    names = [option.name for option in fields(Options)]
    for name in keywords:
        if name not in names:
            raise RequestError(f"{name} is not an option; the options are {', '.join(names)}", name)
    return Options(**keywords)


def integer(field: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise RequestError(f"{field} must be an integer, not {brief(value)}", field)
    if not low <= int(value) <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{field} must be {bounds}, not {brief(value)}", field)
    return int(value)


def token_ids(field: str, values: Any) -> list[int]:
    """Their range is for the engine or the tokenizer to check."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise RequestError(f"{field} must be a list of token ids, not {brief(values)}", field)
    ids = list(values)
    for value in ids:
        if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
            raise RequestError(f"{field} has {brief(value)}, which is not a token id", field)
    return [int(value) for value in ids]


def sampling_from(options: Options, defaults: GenerationConfig, vocabulary: int) -> Sampling:
    chosen: dict[str, Any] = {"temperature": DEFAULT_TEMPERATURE}
    for name in ("top_k", *_RANGES):
        given, default = getattr(options, name), getattr(defaults, name, None)
        if (value := default if given is None else given) is not None:
            chosen[name] = _number(name, value, *_RANGES[name]) if name in _RANGES else integer(name, value, -1)
    if chosen["temperature"] < _COLDEST or chosen.get("top_p") == 0:
        chosen.update(temperature=0.0, top_p=1.0)
    if not 0 < chosen.get("top_k", 0) < vocabulary:  # clients write 0 or -1 for no limit
        chosen["top_k"] = 0
    if options.repetition_window is not None:
        chosen["repetition_window"] = min(integer("repetition_window", options.repetition_window, -1), 2**62)
    return Sampling(**chosen)


def seed_from(options: Options) -> int:
    return secrets.randbits(64) if options.seed is None else integer("seed", options.seed) % 2**64


def logit_bias_from(options: Options, vocabulary: int) -> dict[int, float]:
    return {} if options.logit_bias is None else _logit_bias(options.logit_bias, vocabulary)


def sample_seed(seed: int, index: int) -> int:
    """The first sample keeps the seed. The others are hashed, so that neighbouring seeds share no sample."""
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:8]) if index else seed


def stops_from(options: Options) -> tuple[str, ...]:
    stops = () if options.stop is None else (options.stop,) if isinstance(options.stop, str) else options.stop
    if not isinstance(stops, Sequence) or not all(isinstance(stop, str) for stop in stops):
        raise RequestError(f"stop must be a string or a list of strings, not {brief(stops)}", "stop")
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise RequestError(f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters", "stop")
    if any("\ud800" <= character <= "\udfff" for stop in stops for character in stop):
        raise RequestError("stop is not valid Unicode: it has a lone surrogate", "stop")
    return tuple(stop for stop in stops if stop)


def salt_from(options: Options) -> bytes:
    """Of a fixed size, since the cache keeps it."""
    if options.cache_salt is None:
        return b""
    if not isinstance(options.cache_salt, str):
        raise RequestError(f"cache_salt must be a string, not {brief(options.cache_salt)}", "cache_salt")
    return hashlib.sha256(options.cache_salt.encode(errors="surrogatepass")).digest()


def _number(field: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not (value <= high and not value < low):
        raise RequestError(f"{field} must be a number from {low:g} to {high:g}, not {brief(value)}", field)
    return float(value)


def _logit_bias(biases: object, vocabulary: int) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise RequestError(f"logit_bias must map token ids to numbers, not {brief(biases)}", "logit_bias")
    values = [b if b == -math.inf else _number("logit_bias", b, -_MAX_BIAS, _MAX_BIAS) for b in biases.values()]
    if values.count(-math.inf) == vocabulary:
        raise RequestError("logit_bias bans every token", "logit_bias")
    return dict(zip(token_ids("logit_bias", biases), values, strict=True))
