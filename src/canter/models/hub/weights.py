"""Safetensors under GGUF's names."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from canter.checkpoint import Checkpoint, HubCheckpoint
from canter.errors import ModelError
from canter.models.config import Config
from canter.models.rearranging import NamedWeights, reshaped, stack, unfused
from canter.quant import Weight

# Hugging Face's usual name for a tensor, less any leading "model.", to GGUF's. "{}" is a layer's or expert's number.
USUAL_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "layers.{}.input_layernorm": "blk.{}.attn_norm",
    "layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
    "layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
    "layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "layers.{}.mlp.down_proj": "blk.{}.ffn_down",
    "layers.{}.mlp.gate": "blk.{}.ffn_gate_inp",
    "layers.{}.mlp.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps",
    "layers.{}.mlp.experts.down_proj": "blk.{}.ffn_down_exps",
    "layers.{}.mlp.experts.{}.gate_proj": "blk.{}.ffn_gate_exps.{}",
    "layers.{}.mlp.experts.{}.up_proj": "blk.{}.ffn_up_exps.{}",
    "layers.{}.mlp.experts.{}.down_proj": "blk.{}.ffn_down_exps.{}",
}
_SAVED_FREQUENCIES = r"rotary_emb\.inv_freq$"  # older versions of transformers kept them among the weights
_CALIBRATION = r"\.activation_scale$"  # for rounding activations to FP8, which Canter never does
_KINDS = {"weight": "weight", "bias": "bias", "weight_scale_inv": "scale"}
_WRAPPERS = r"(?:(?:model|language_model|transformer)\.){0,3}"
_NAME = re.compile(rf"{_WRAPPERS}(?P<stem>.*?)(?:[._](?P<kind>{'|'.join(_KINDS)}))?", re.S)
_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


def read_weights(
    checkpoint: HubCheckpoint, config: Config, names: Mapping[str, str] | None = None, skipped: Sequence[str] = ()
) -> NamedWeights:
    """`read_tensors`, with the usual fused tensors split."""
    return unfused(read_tensors(checkpoint, config, names, skipped), config)


def read_tensors(
    checkpoint: Checkpoint, config: Config, names: Mapping[str, str] | None = None, skipped: Sequence[str] = ()
) -> NamedWeights:
    """`names` adds to `USUAL_NAMES`. `skipped` has patterns for the stored tensors that are no part of this model."""
    unwanted = re.compile("|".join([_SAVED_FREQUENCIES, _CALIBRATION, *skipped]))
    names = {**USUAL_NAMES, **(names or {})}
    weights: NamedWeights = {}
    for weight in checkpoint.weights(lambda name: not unwanted.search(name)).values():
        name = _rename(weight.name, names)
        if name in weights:
            raise ModelError(f"the tensors {weights[name].name} and {weight.name} are both {name}")
        depthwise = len(weight.shape) == 3 and weight.shape[1] == 1 and "conv" in name
        weights[name] = reshaped(weight, weight.shape[0], weight.shape[2]) if depthwise else weight
    if config.tied:
        _tie(weights)
    for prefix, layer in config.prefixed_layers():
        if layer.experts:
            for part in ("gate", "up", "down"):
                _stack_experts(weights, f"{prefix}ffn_{part}_exps", layer.experts.count)
    return weights


def _rename(name: str, names: Mapping[str, str]) -> str:
    """An unknown name stays, to be refused when no op takes it."""
    parts = _NAME.fullmatch(name)
    assert parts
    known = names.get(_NUMBER.sub("{}", parts["stem"]))
    numbers = _NUMBER.findall(parts["stem"])
    if known is None or known.count("{}") != len(numbers):
        return name
    return f"{known.format(*numbers)}.{_KINDS[parts['kind'] or 'weight']}"


def _tie(weights: NamedWeights) -> None:
    """As in transformers, a tied matrix may be stored under either name or both, and two that differ are not tied."""
    if output := weights.get("output.weight"):
        embedding = weights.setdefault("token_embd.weight", output)
        if embedding is output or _equal(embedding, output):
            del weights["output.weight"]


def _equal(one: Weight, other: Weight) -> bool:
    """Every row counts, since a fine-tune may have trained only those of its new tokens."""
    if (one.format, one.shape) != (other.format, other.shape):
        return False
    # In pieces, so that matrices which differ are told apart without reading them whole.
    return all(map(np.array_equal, np.array_split(one.read(), 256), np.array_split(other.read(), 256)))


def _stack_experts(weights: NamedWeights, name: str, count: int) -> None:
    """Some checkpoints have a tensor for each expert."""
    if f"{name}.0.weight" not in weights or f"{name}.weight" in weights:
        return
    try:
        matrices = [weights.pop(f"{name}.{expert}.weight") for expert in range(count)]
    except KeyError as error:
        raise ModelError(f"the model lacks the tensor {error.args[0]}") from None
    weights[f"{name}.weight"] = stack(matrices)
