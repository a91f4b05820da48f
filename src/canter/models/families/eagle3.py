"""EAGLE-3: a draft head for a model of any family. It is one Llama layer that reads a fusion of the model's layers."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from canter.checkpoint import Checkpoint, GgufCheckpoint, HubCheckpoint, Metadata
from canter.errors import ModelError, UnsupportedError
from canter.graph.ops import embed, join, silu, supplied
from canter.graph.tensor import Tensor, expect
from canter.models import gguf, hub
from canter.models.config import MOST_LAYERS, Config
from canter.models.family import HeadFamily
from canter.models.gguf.rope import ROPE_TENSORS
from canter.models.heads.head import Head, shared_matrices
from canter.models.heads.layer_inputs import layer_inputs
from canter.models.hub.weights import USUAL_NAMES
from canter.models.layers import Outputs, gated_mlp, language_head, project, rms_norm, self_attention
from canter.models.model import Model
from canter.models.rearranging import NamedWeights, changed, deinterleaved
from canter.models.scope import Scope
from canter.quant.integers import integers_in

MOST_FUSED_LAYERS = 16  # published heads fuse 3
FUSION = ("fc.", "fc_norm.", "enc.")  # the tensors that run with the target
INTERLEAVED = ("attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias")  # by the converter, as for Llama
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_LAYER_NAMES = {"layers.{}.hidden_norm": "blk.{}.attn_norm_2"} | USUAL_NAMES
NAMES = {  # EAGLE and SpecForge call the layer "midlayer"
    **_LAYER_NAMES,
    **{stored.replace("layers.{}", "midlayer"): name.replace("{}", "0", 1) for stored, name in _LAYER_NAMES.items()},
    "input_norm": "enc.output_norm",
}


@dataclass(frozen=True, kw_only=True)
class EagleConfig(Config):
    target_layers: tuple[int, ...]  # those whose inputs it fuses
    target_width: int
    norm_before_residual: bool
    norm_output: bool  # later guesses read the last norm's result, as in EAGLE-3.1


def forward(weights: Scope, config: EagleConfig) -> Outputs:
    [(block, layer)] = weights.layers(config)
    given = supplied("hidden", config.width)
    normed = rms_norm(given, block, "attn_norm_2", config)
    table = weights["token_embd.weight"]  # of all the target's tokens, where the logits may be of fewer
    token = rms_norm(embed(table, table.rows, config.width), block, "attn_norm", config)
    x = normed if config.norm_before_residual else given
    x += self_attention(join(token, normed), block, layer, config)
    x += gated_mlp(rms_norm(x, block, "ffn_norm", config), block, config, silu)
    outputs = language_head(rms_norm(x, weights, "output_norm", config), weights, config)
    return outputs if config.norm_output else {**outputs, "hidden": x}


def features(outputs: Outputs, target: Model, tensors: NamedWeights, config: EagleConfig) -> Tensor:
    """Some heads normalize each layer's input before the fusion, and some all of them together."""
    weights, inputs = Scope(tensors), layer_inputs(target, outputs)
    parts = [inputs[layer] for layer in config.target_layers]
    if weights.get("fc_norm.0.weight"):
        parts = [rms_norm(part, weights, f"fc_norm.{index}", config) for index, part in enumerate(parts)]
    x = join(*parts)
    if weights.get("enc.output_norm.weight"):
        x = rms_norm(x, weights, "enc.output_norm", config)
    fused = project(x, weights, "fc", config.width)
    weights.refuse_unused("it", "EAGLE-3")
    return fused


def claims(checkpoint: Checkpoint) -> bool:
    """Most folders say that they are Llamas."""
    keys = checkpoint.keys
    if isinstance(checkpoint, GgufCheckpoint):
        return checkpoint.architecture == "eagle3"
    kinds = [keys.raw("architectures"), keys.raw("speculators_model_type")]
    return "draft_vocab_size" in keys or "eagle3" in str(kinds).lower()


def read_head(checkpoint: Checkpoint, target: Model) -> Head:
    if isinstance(checkpoint, HubCheckpoint):
        config = hub_config(checkpoint, target.config)
        weights = hub.read_weights(checkpoint, config, NAMES, skipped=["^d2t$", "^t2d$"])
    else:
        config = gguf_config(checkpoint, target.config)
        weights = checkpoint.weights(lambda name: name not in ("d2t", *ROPE_TENSORS))
        weights = changed(weights, INTERLEAVED, partial(deinterleaved, head_size=config.head_size))
    _check_fit(config, target.config)
    # A head reads a position some steps after its model, when a window would already have let go of the older keys.
    config = replace(config, layers=(replace(config.layers[0], window=None),))
    fusion = {name: weights.pop(name) for name in list(weights) if name.startswith(FUSION)}
    weights |= shared_matrices(weights, target.weights)
    tokens = _guessed_tokens(checkpoint, target.config.vocabulary)
    expect(weights["token_embd.weight"], config.vocabulary, config.width)
    config = config if tokens is None else replace(config, vocabulary=len(tokens))
    return Head(
        name=checkpoint.name,
        config=config,
        weights=weights,
        forward=forward,
        features=partial(features, target=target, tensors=fusion, config=config),
        tokens=tokens,
    )


def hub_config(checkpoint: HubCheckpoint, target: Config) -> EagleConfig:
    """vLLM's speculators nest the layer's keys."""
    keys = checkpoint.keys.with_defaults(checkpoint.keys.section("transformer_layer_config"))
    keys.nested("eagle_config").choice("use_aux_hidden_state", True)
    keys.require({"parallel_drafting": False, "logit_scale": 1})
    config = hub.read_config(keys, hub.attention_layers(keys))
    return EagleConfig(
        **vars(replace(config, tied=False)),
        target_layers=_hub_target_layers(keys, len(target.layers)),
        target_width=keys.integer("target_hidden_size", target.width),
        norm_before_residual=keys.flag("norm_before_residual", False),
        norm_output=keys.flag("norm_output", False),
    )


def gguf_config(checkpoint: GgufCheckpoint, target: Config) -> EagleConfig:
    """The shared reader takes the vocabulary's size from the embedding, which a head need not have."""
    keys = gguf.model_keys(checkpoint)
    embedding = {"token_embd.weight": (keys.integer("vocab_size", target.vocabulary), target.width)}
    whole = replace(checkpoint, shapes={**embedding, **checkpoint.shapes})
    config = gguf.read_config(whole, keys, gguf.attention_layers(checkpoint, keys))
    keys.choice("rope.dimension_count", config.head_size)
    return EagleConfig(
        **vars(replace(config, tied=False)),
        target_layers=_layer_numbers(keys, "target_layers"),
        target_width=keys.integer("target_hidden_size"),
        norm_before_residual=keys.flag("norm_before_residual", False),
        norm_output=False,
    )


def _hub_target_layers(keys: Metadata, count: int) -> tuple[int, ...]:
    """Speculators name the layers whose inputs they read, and SpecForge those whose outputs."""
    if keys.raw(LAYER_IDS):
        return _layer_numbers(keys, LAYER_IDS)
    if (nested := keys.nested("eagle_config")).raw(LAYER_IDS):
        return tuple(number + 1 for number in _layer_numbers(nested, LAYER_IDS))
    return 2, count // 2, count - 3


def _layer_numbers(keys: Metadata, key: str) -> tuple[int, ...]:
    numbers = tuple(each.integer(key, least=0, most=MOST_LAYERS) for each in keys.each(key))
    if not 0 < len(numbers) <= MOST_FUSED_LAYERS:
        raise ModelError(f"{key} in {keys.origin} must name from 1 to {MOST_FUSED_LAYERS} layers")
    return numbers


def _check_fit(config: EagleConfig, target: Config) -> None:
    if len(config.layers) != 1:
        raise UnsupportedError(f"it has {len(config.layers)} layers, and Canter runs EAGLE-3 heads of one")
    if config.target_width != target.width:
        raise ModelError(f"it reads a model of width {config.target_width}, not {target.width}")
    if config.vocabulary != target.vocabulary:
        raise ModelError(f"it is for a vocabulary of {config.vocabulary:,} tokens, not {target.vocabulary:,}")
    if not all(0 <= number <= len(target.layers) for number in config.target_layers):
        raise ModelError(f"it reads the layers {list(config.target_layers)}, of a model that has {len(target.layers)}")


def _guessed_tokens(checkpoint: Checkpoint, vocabulary: int) -> NDArray[np.int32] | None:
    """A GGUF lists their ids. Safetensors list how far each id is from its place in the list."""
    listed = checkpoint.integers(lambda name: name == "d2t").get("d2t")
    if listed is None:
        return None
    if listed.rows * listed.columns > vocabulary:
        raise ModelError(f"its tensor d2t lists more than the model's {vocabulary:,} tokens")
    tokens = np.array(integers_in(listed))
    if isinstance(checkpoint, HubCheckpoint):
        tokens += np.arange(len(tokens))
    if tokens.min() < 0 or tokens.max() >= vocabulary or len(np.unique(tokens)) < len(tokens):
        raise ModelError(f"its tensor d2t does not list distinct tokens among the model's {vocabulary:,}")
    return None if np.array_equal(tokens, np.arange(vocabulary)) else tokens.astype(np.int32)


EAGLE3 = HeadFamily(claims=claims, read=read_head, for_any_model=True)
