"""From a request's checked options to what its job samples by."""

import hashlib
import math
import secrets
from collections.abc import Mapping
from typing import Any

from canter.api.options import Options
from canter.api.values import checked
from canter.checkpoint import GenerationConfig
from canter.decoding.job import Sampling
from canter.errors import RequestError

DEFAULT_TEMPERATURE = 0.7  # for a model that names none
_COLDEST = 1e-6  # any colder, and a logit could overflow
_WIDEST_WINDOW = 2**62  # kernels count in 64 bits


def sampling_from(options: Mapping[str, Any], defaults: GenerationConfig, vocabulary: int) -> Sampling:
    """The kernels' record, filled by name: from the request, or else from the model's files."""
    given = {name: options.get(name, getattr(defaults, name, None)) for name in Sampling._fields}
    sampling = Sampling(temperature=DEFAULT_TEMPERATURE)._replace(**checked(Options, given))
    if sampling.temperature < _COLDEST or sampling.top_p == 0:
        sampling = sampling._replace(temperature=0.0, top_p=1.0)
    if not 0 < sampling.top_k < vocabulary:
        sampling = sampling._replace(top_k=0)
    return sampling._replace(repetition_window=min(sampling.repetition_window, _WIDEST_WINDOW))


def seed_from(options: Mapping[str, Any]) -> int:
    seed: int = options.get("seed", secrets.randbits(64))
    return seed % 2**64


def sample_seed(seed: int, index: int) -> int:
    """The first sample keeps the seed. The others are hashed, so that neighbouring seeds share no sample."""
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:8]) if index else seed


def logit_bias_from(options: Mapping[str, Any], defaults: GenerationConfig, vocabulary: int) -> dict[int, float]:
    """The model's files may ban tokens, which a request's own bias for one overrides."""
    biases = {token: -math.inf for token in defaults.suppressed_tokens if token < vocabulary}
    biases |= options.get("logit_bias", {})
    if list(biases.values()).count(-math.inf) == vocabulary:
        raise RequestError("logit_bias bans every token", "logit_bias")
    return biases


def salt_from(options: Mapping[str, Any]) -> bytes:
    """Of a fixed size, since the cache keeps it."""
    if "cache_salt" not in options:
        return b""
    return hashlib.sha256(options["cache_salt"].encode(errors="surrogatepass")).digest()
