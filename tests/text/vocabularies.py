"""Small vocabularies, as the keys of a GGUF file."""

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from canter.checkpoint import GgufText
from canter.text.tokenizer import Tokenizer

CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]


def _open(keys, changes, architecture):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items() if value is not None}
    return Tokenizer.open(GgufText(metadata | {"general.architecture": architecture}))


def byte_level(controls=CONTROLS, architecture="llama", **changes):
    """No merge reaches the word "cab"."""
    normal = [*sorted(ByteLevel.alphabet()), "ab", "Ġab", "cab", "12", "ZZ", "ZZZZ"]
    keys = {
        "model": "gpt2",
        "pre": "llama3",
        "tokens": [*controls, "<think>", *normal],
        "token_type": np.array([3] * len(controls) + [4] + [1] * len(normal)),
        "merges": ["a b", "Ġ ab", "1 2", "Z Z", "ZZ ZZ"],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    return _open(keys, changes, architecture)


def sentence_piece(architecture="llama", controls=CONTROLS, more=(), **changes):
    normal = [*more, "▁a", "ab", "▁ab", "ZZ", "▁", "a", "b", "Z"]
    tokens = ["<unk>", *controls, *(f"<0x{byte:02X}>" for byte in range(256)), *normal]
    keys = {
        "model": "llama",
        "tokens": tokens,
        "token_type": np.array([2] + [3] * len(controls) + [6] * 256 + [1] * len(normal)),
        "scores": -np.arange(len(tokens), dtype=np.float32),
    }
    return _open(keys, changes, architecture)


def spelled(tokenizer, tokens):
    return [tokenizer.token_bytes(token).decode(errors="replace") for token in tokens]
