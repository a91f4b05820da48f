"""The usual keys of a GGUF."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from canter.checkpoint import GgufCheckpoint, Metadata
from canter.errors import ModelError, UnsupportedError
from canter.models.config import MOST_LAYERS, Config, Experts, Layer, all_but_every, read_head_size
from canter.models.gguf.rope import read_rope, read_sliding_rope

# Ollama's own names for keys, to llama.cpp's.
OLLAMA_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
}
# Options that change the arithmetic, and the one value of each that the shared layers run.
FIXED_OPTIONS = {
    "attention.temperature_scale": 0,
    "attention.causal": True,
    "attention.max_alibi_bias": 0,
    "attention.clamp_kqv": 0,
    "rope.dimension_sections": None,
    "rope.scaling.alpha": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
    "expert_group_count": 1,
}
MULTIPLIERS = ("embedding_scale", "residual_scale", "logit_scale")  # llama.cpp takes 0 for "none"
SOFTMAX, SIGMOID = 1, 2  # as expert_gating_func


def model_keys(checkpoint: GgufCheckpoint, defaults: Mapping[str, Any] | None = None) -> Metadata:
    """The keys under the architecture's name, by llama.cpp's names, with `defaults` for those that the file omits."""
    checkpoint.keys.choice("prism.hadamard.version", None)  # such weights are in a rotated basis
    keys = checkpoint.keys.under(f"{checkpoint.architecture}.")
    renamed = {usual: keys.raw(own) for own, usual in OLLAMA_KEYS.items() if own in keys}
    return keys.with_defaults({**(defaults or {}), **renamed})


def read_config(checkpoint: GgufCheckpoint, keys: Metadata, layers: Sequence[Layer]) -> Config:
    _refuse_other_arithmetic(keys, layers)
    if "token_embd.weight" not in checkpoint.shapes:
        raise ModelError(f"{keys.origin} lacks the tensor token_embd.weight, so it is not a whole model")
    heads = _uniform(keys, "attention.head_count")
    return Config(
        vocabulary=prod(checkpoint.shapes["token_embd.weight"][:-1]),
        context=keys.integer("context_length"),
        width=keys.integer("embedding_length"),
        mlp_width=0 if layers[0].experts else _uniform(keys, "feed_forward_length"),
        heads=heads,
        kv_heads=_uniform(keys, "attention.head_count_kv", heads),
        head_size=_head_size(keys),
        eps=keys.real("attention.layer_norm_rms_epsilon", least=0),
        tied="output.weight" not in checkpoint.shapes,
        layers=tuple(layers),
        attention_scale=keys.real("attention.scale", 0, least=0) or None,
        attention_softcap=keys.real("attn_logit_softcapping", 0, least=0) or None,
        logit_softcap=keys.real("final_logit_softcapping", 0, least=0) or None,
    )


def block_count(keys: Metadata) -> int:
    """The model's own layers, and then any for multi-token prediction."""
    return keys.integer("block_count", most=MOST_LAYERS)


def layer_count(keys: Metadata) -> int:
    blocks = block_count(keys)
    return blocks - keys.integer("nextn_predict_layers", 0, least=0, most=blocks - 1)


def each_layer(keys: Metadata, key: str) -> list[Metadata]:
    """A view for each of the model's own layers, of a key that has one value or lists one for every block."""
    return keys.each(key, block_count(keys))[: layer_count(keys)]


def keyless_layers(keys: Metadata) -> list[bool]:
    """A hybrid marks its recurrent layers by giving them no heads of keys and values."""
    key = "attention.head_count_kv"
    return [each.integer(key, 1, least=0) == 0 for each in each_layer(keys, key)]


def attention_layers(checkpoint: GgufCheckpoint, keys: Metadata) -> list[Layer]:
    """Layers of rotary attention, with windows where the file has them."""
    rope = read_rope(checkpoint, keys, _head_size(keys))
    full = sliding = Layer(rotary=rope)
    if window := keys.integer("attention.sliding_window", 0, least=0):
        sliding = Layer(window=window, rotary=read_sliding_rope(keys, rope))
    layers = [sliding if slides else full for slides in _sliding_pattern(keys)]
    turned = [each.flag("attention.rope_pattern", True) for each in each_layer(keys, "attention.rope_pattern")]
    return [layer if turns else replace(layer, rotary=None) for layer, turns in zip(layers, turned, strict=True)]


def read_experts(checkpoint: GgufCheckpoint, keys: Metadata) -> Experts:
    # Files may name no function, or no width. Only routers with sigmoids have a bias, and the tensors have the width.
    biased = any(name.endswith("exp_probs_b.bias") for name in checkpoint.shapes)
    functions = (SIGMOID, SOFTMAX) if biased else (SOFTMAX, SIGMOID)
    widths = (shape[-1] for name, shape in checkpoint.shapes.items() if shape and name.endswith("down_exps.weight"))
    width = _uniform(keys, "expert_feed_forward_length", next(widths, None))
    return Experts(
        count=keys.integer("expert_count"),
        chosen=keys.integer("expert_used_count"),
        width=width,
        normalized=keys.flag("expert_weights_norm", False),
        scale=keys.real("expert_weights_scale", 0, least=0) or 1.0,
        softmax=keys.choice("expert_gating_func", *functions) == SOFTMAX,
        shared_width=width * keys.integer("expert_shared_count", 0, least=0),
    )


def _refuse_other_arithmetic(keys: Metadata, layers: Sequence[Layer]) -> None:
    keys.require(FIXED_OPTIONS)
    for key in MULTIPLIERS:
        keys.choice(key, 0, 1)
    for key in ("attention.value_length", "attention.key_length_swa", "attention.value_length_swa"):
        keys.choice(key, _head_size(keys))
    if not any(layer.experts for layer in layers):
        keys.choice("expert_count", 0)
    for layer, each in zip(layers, each_layer(keys, "attention.head_count_kv"), strict=True):
        each.integer("attention.head_count_kv", 1, least=0 if layer.recurrent else 1)


def _sliding_pattern(keys: Metadata) -> list[bool]:
    key = "attention.sliding_window_pattern"
    if isinstance(keys.raw(key), list):
        return [each.flag(key, True) for each in each_layer(keys, key)]
    period = keys.integer(key, 0, least=0)
    return all_but_every(period, layer_count(keys)) if period else [True] * layer_count(keys)


def _head_size(keys: Metadata) -> int:
    width, heads = keys.integer("embedding_length"), _uniform(keys, "attention.head_count")
    return read_head_size(keys, "attention.key_length", width, heads)


def _uniform(keys: Metadata, key: str, default: int | None = None) -> int:
    """A size that may be listed layer by layer, with 0 for a layer that has no use for it."""
    sizes = {each.integer(key, default, least=0) for each in keys.each(key, block_count(keys))} - {0}
    if len(sizes) != 1:
        raise UnsupportedError(f"{keys.prefix}{key} in {keys.origin} must be one positive size for all layers")
    return sizes.pop()
