"""Qwen4, dense or with experts: Qwen3.5's layers on several residual streams, with sparse attention and n-grams."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import prod
from operator import itemgetter
from typing import cast

import numpy as np

from canter.checkpoint import Checkpoint, GgufCheckpoint, HubCheckpoint, Metadata
from canter.errors import ModelError, UnsupportedError
from canter.graph.ngrams import LONGEST, Hashing, embed_ngrams
from canter.graph.ops import convolve, join, normalize, sigmoid, silu, supplied
from canter.graph.sparse import choose_blocks
from canter.graph.streams import match, spread
from canter.graph.tensor import Tensor, expect
from canter.models import gguf, hub
from canter.models.config import MOST_HEAD_SIZE, MOST_TAPS, Layer, read_taps
from canter.models.experts import feed_forward
from canter.models.families import qwen35
from canter.models.family import Family, HeadFamily, Reader
from canter.models.heads import mtp
from canter.models.heads.head import Head
from canter.models.layers import (
    Outputs,
    embed_tokens,
    head_norm,
    language_head,
    project,
    rms_norm,
    self_attention,
)
from canter.models.model import Model
from canter.models.rearranging import NamedWeights, changed, plus, rename, reshaped, unfuse
from canter.models.scope import Scope
from canter.quant import Weight
from canter.quant.integers import integers_in, of_integers

# Sizes that are looped over before any tensor can vouch for them.
MOST_STREAMS, MOST_BUDGET, MOST_NGRAM_HEADS = 64, 1 << 16, 64

ATTENTION_TYPES = ("full_attention", "indexed_attention", "qwen_sparse_attention")  # spellings of one type of layer
INDEXER_DEFAULTS = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
HUB_DEFAULTS = {  # by model_type
    "qwen4": INDEXER_DEFAULTS | {"indexer_n_heads": 16, "intermediate_size": 12_288},
    "qwen4_moe": INDEXER_DEFAULTS | {"indexer_n_heads": 4},
    "qwen4_exp": {},
}
MIXER_NAMES = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
BLOCK_MIXER_NAMES = MIXER_NAMES | {"block_inject_weight": "inject"}
NAMES = {
    **qwen35.NAMES,
    **{f"hyper_connection_mixer.{own}": f"output_hc_{name}" for own, name in MIXER_NAMES.items()},
    **{
        f"layers.{{}}.attn_hyper_connection.{own}": f"blk.{{}}.hc_attn_{name}"
        for own, name in BLOCK_MIXER_NAMES.items()
    },
    **{f"layers.{{}}.mlp_hyper_connection.{own}": f"blk.{{}}.hc_ffn_{name}" for own, name in BLOCK_MIXER_NAMES.items()},
    "layers.{}.self_attn.indexer.index_qk_proj": "blk.{}.indexer.qk_proj",
    "layers.{}.self_attn.indexer.q_layernorm": "blk.{}.indexer.q_norm",
    "layers.{}.self_attn.indexer.k_layernorm": "blk.{}.indexer.k_norm",
    "layers.{}.ple.key_proj": "blk.{}.ple_key",
    "layers.{}.ple.value_proj": "blk.{}.ple_value",
    "layers.{}.ple.norm_key": "blk.{}.ple_norm_key",
    "layers.{}.ple.norm_query": "blk.{}.ple_norm_query",
    "layers.{}.ple.norm_conv": "blk.{}.ple_norm_conv",
    "layers.{}.ple.conv1d": "blk.{}.ple_conv1d",
    "layers.{}.ple.ple_embedding.ngram_embedding": "blk.{}.ple_table",
}
HEAD_NAMES = {
    **qwen35.HEAD_NAMES,
    **{f"mtp.{stored}": name for stored, name in NAMES.items() if stored.startswith("layers.")},
    **{f"mtp.hyper_connection_mixer.{own}": f"blk.0.nextn.hc_head_{name}" for own, name in MIXER_NAMES.items()},
    "mtp.fc_embedding": "blk.0.nextn.e_proj",
    "mtp.fc_hidden": "blk.0.nextn.h_proj",
}
HEAD_HALVES = ("blk.0.nextn.e_proj.weight", "blk.0.nextn.h_proj.weight")  # a GGUF has them as one matrix
NGRAM_NORMS = ("ple_norm_key.weight", "ple_norm_query.weight", "ple_norm_conv.weight")
STREAM_NORMS = ("hc_attn_norm.weight", "hc_ffn_norm.weight", "hc_head_norm.weight", "hc_norm.weight", "hnorm.weight")
# The constants of the hash are tensors of integers in safetensors, and keys in a GGUF.
HASH_NAMES = {
    "layer_multipliers": "layer_multipliers",
    "ngram_heads_offsets": "head_offsets",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
}
GGUF_TABLE = "per_layer_token_embd"


@dataclass(frozen=True, kw_only=True)
class Indexer:
    heads: int
    size: int
    budget: int  # tokens in the chosen blocks


@dataclass(frozen=True, kw_only=True)
class SparseLayer(Layer):
    block: int  # tokens in one


@dataclass(frozen=True, kw_only=True)
class Ngrams:
    layers: tuple[int, ...]  # that each have a table
    longest: int  # in tokens; the convolution's taps are as far apart
    heads: int  # for each length from 2 up
    taps: int
    end_token: int

    def __post_init__(self) -> None:
        if (self.taps - 1) * self.longest >= MOST_TAPS:
            raise UnsupportedError(f"the n-grams' convolution reaches over more than {MOST_TAPS} tokens")


@dataclass(frozen=True, kw_only=True)
class Qwen4Config(qwen35.Qwen35Config):
    streams: int
    mixer_rank: int
    indexer: Indexer
    ngrams: Ngrams | None


def forward(weights: Scope, config: Qwen4Config) -> Outputs:
    streams = join(*[embed_tokens(weights, config)] * config.streams)
    for index, (block, layer) in enumerate(weights.layers(config)):
        if config.ngrams and index in config.ngrams.layers:
            streams += ngram_memory(streams, block, config.ngrams, config)
        streams = decoder_layer(streams, block, layer, config)
    hidden, _ = mix_streams(streams, weights.under("output_hc_"), config)
    return {**language_head(hidden, weights, config), "streams": streams}


def head_forward(weights: Scope, config: Qwen4Config) -> Outputs:
    """The draft head's features are the streams, before their last mix."""
    [(block, layer)] = weights.layers(config)
    nextn = block.under("nextn.")
    token = rms_norm(embed_tokens(weights, config), nextn, "enorm", config)
    normed = stream_norm(supplied("hidden", config.streams * config.width), nextn, "hnorm", config)
    projected = [project(join(token, each), nextn, "eh_proj", config.width) for each in each_stream(normed, config)]
    streams = decoder_layer(join(*projected), block, layer, config)
    hidden, _ = mix_streams(streams, nextn.under("hc_head_"), config)
    return {**language_head(hidden, weights, config), "hidden": streams}


def decoder_layer(streams: Tensor, weights: Scope, layer: Layer, config: Qwen4Config) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        if layer.recurrent:
            return qwen35.gated_delta_net(x, weights, config.delta_net, config)
        chosen = best_blocks(x, weights.under("indexer."), layer, config)
        return self_attention(x, weights, layer, config, qk_norm=head_norm, gated=True, chosen=chosen)

    streams = add_to_streams(streams, attend, weights.under("hc_attn_"), config)
    return add_to_streams(streams, lambda x: feed_forward(x, weights, layer, config), weights.under("hc_ffn_"), config)


def add_to_streams(
    streams: Tensor, function: Callable[[Tensor], Tensor], weights: Scope, config: Qwen4Config
) -> Tensor:
    """`function` reads a mix of the streams, and each gains its own share of the result."""
    mixed, normed = mix_streams(streams, weights, config)
    shares = sigmoid(project(normed, weights, "inject", config.streams) * (1 / config.streams)) * 2.0
    return streams + spread(function(mixed), shares)


def mix_streams(streams: Tensor, weights: Scope, config: Qwen4Config) -> tuple[Tensor, Tensor]:
    """The mean of the normed streams, each behind a gate; and the normed streams."""
    normed = stream_norm(streams, weights, "norm", config)
    low = silu(project(normed, weights, "down", config.mixer_rank) * (1 / config.streams))
    gated = sigmoid(project(low, weights, "up", streams.width)) * normed
    return reduce(Tensor.__add__, each_stream(gated, config)) * (1 / config.streams), normed


def each_stream(streams: Tensor, config: Qwen4Config) -> list[Tensor]:
    return [streams.columns(start, start + config.width) for start in range(0, streams.width, config.width)]


def stream_norm(streams: Tensor, weights: Scope, name: str, config: Qwen4Config) -> Tensor:
    return normalize(streams, config.eps, group=config.width) * weights[f"{name}.weight"]


def best_blocks(x: Tensor, weights: Scope, layer: Layer, config: Qwen4Config) -> Tensor | None:
    if not isinstance(layer, SparseLayer):  # a GGUF has an indexer even for a layer that it calls dense
        for name in ("q_proj", "k_proj", "q_norm", "k_norm"):
            weights.get(f"{name}.weight")
        return None
    indexer = config.indexer
    if indexer.budget % layer.block:
        raise ModelError(f"the indexer's budget of {indexer.budget} tokens is not whole blocks of {layer.block}")
    queries = project(x, weights, "q_proj", indexer.heads * indexer.size)
    return choose_blocks(
        head_norm(queries, weights, "q_norm", config, indexer.size),
        project(x, weights, "k_proj", indexer.size),
        weights["k_norm.weight"],
        count=indexer.budget // layer.block,
        block=layer.block,
        eps=config.eps,
        rope=layer.rotary,
    )


def ngram_memory(streams: Tensor, weights: Scope, ngrams: Ngrams, config: Qwen4Config) -> Tensor:
    """What the table holds for the latest tokens. Each stream takes as much as it matches that."""
    weights = weights.under("ple_")
    heads = (ngrams.longest - 1) * ngrams.heads
    hashing = Hashing(
        multipliers=integers_in(weights.shaped("layer_multipliers", ngrams.longest)),
        offsets=integers_in(weights.shaped("head_offsets", heads)),
        sizes=integers_in(weights.shaped("head_vocab_sizes", heads)),
        end_token=ngrams.end_token,
    )
    found = embed_ngrams(weights["table.weight"], hashing, config.vocabulary)
    if weights.get("table.scale"):
        found *= weights.shaped("table.scale", 1).values().item()
    keys = stream_norm(project(found, weights, "key", streams.width), weights, "norm_key", config)
    shares = sigmoid(match(stream_norm(streams, weights, "norm_query", config), keys, config.streams))
    values = spread(project(found, weights, "value", config.width), shares)
    taps = _dilated(weights.shaped("conv1d.weight", streams.width, ngrams.taps), ngrams.longest)
    return values + silu(convolve(stream_norm(values, weights, "norm_conv", config), taps))


def _dilated(taps: Weight, dilation: int) -> Weight:
    """With zeros between the taps. The state is the same size as it would be without them."""
    spaced = np.zeros((taps.rows, (taps.columns - 1) * dilation + 1), np.float32)
    spaced[:, ::dilation] = taps.values()
    return Weight.of(taps.name, spaced)


def hub_config(checkpoint: HubCheckpoint) -> Qwen4Config:
    model_type = checkpoint.architecture.removesuffix("_text")
    keys = hub.text_keys(checkpoint, qwen35.HUB_DEFAULTS | HUB_DEFAULTS[model_type])
    keys.require({"indexer_kv_heads": 1})
    if "layer_types" in keys:
        stated = [each.choice("layer_types", "linear_attention", *ATTENTION_TYPES) for each in keys.each("layer_types")]
        types = [hub.FULL if name in ATTENTION_TYPES else name for name in stated]
        keys = keys.updated({"layer_types": types})
    config = qwen35.read_hub_config(keys, dense=model_type == "qwen4")
    indexer = Indexer(
        heads=keys.integer("indexer_n_heads"),
        size=keys.integer("indexer_head_dim", most=MOST_HEAD_SIZE),
        budget=keys.integer("indexer_budget", most=MOST_BUDGET),
    )
    config = _with_blocks(config, [keys.integer("indexer_compress_ratio")] * len(config.layers))
    return Qwen4Config(
        **vars(config),
        streams=keys.integer("hc_count", 4, least=2, most=MOST_STREAMS),
        mixer_rank=keys.integer("hc_lowrank", 320),
        indexer=indexer,
        ngrams=_hub_ngrams(keys, len(config.layers)) if keys.raw("ple_layer_ids") else None,
    )


def _hub_ngrams(keys: Metadata, layers: int) -> Ngrams:
    first_end, *_ = keys.each("eos_token_id") or [keys]
    return Ngrams(
        layers=tuple(sorted({number - 1 for number in _integers(keys, "ple_layer_ids", 1, layers)})),
        longest=keys.integer("ngram_size", 3, least=2, most=LONGEST),
        heads=keys.integer("heads_per_ngram", 8, most=MOST_NGRAM_HEADS),
        taps=read_taps(keys, "ple_conv_kernel_size", 4),
        end_token=first_end.integer("eos_token_id", least=0),
    )


def hub_weights(checkpoint: HubCheckpoint, config: Qwen4Config) -> NamedWeights:
    hashing = tuple(f".ple.ple_embedding.{name}" for name in HASH_NAMES)
    skipped = [r"\bvisual\.", r"\bmtp\.", *(f"{name}$" for name in hashing)]
    weights = hub.read_tensors(checkpoint, config, NAMES, skipped)
    if config.ngrams:
        constants = checkpoint.integers(lambda name: name.endswith(hashing))
        for layer in config.ngrams.layers:
            stored, prefix = f"layers.{layer}.ple.ple_embedding.", config.layer_prefix.format(layer)
            for own, name in HASH_NAMES.items():
                weights |= {
                    f"{prefix}ple_{name}": each for each in constants.values() if each.name.endswith(stored + own)
                }
            _join_shards(weights, f"{stored}ngram_embedding.shard_", f"{prefix}ple_table.weight")
    return _from_hub(weights, config)


def _join_shards(weights: NamedWeights, stem: str, name: str) -> None:
    """Nothing is copied. A shard that is out of the count stays, to be refused."""
    numbered = {stored.partition(stem)[2]: stored for stored in weights if stem in stored}
    shards: list[Weight] = []
    while name not in weights and (stored := numbered.get(f"{len(shards)}.weight")):
        shards.append(weights.pop(stored))
    if shards:
        weights[name] = Weight.joined(f"{shards[0].name} (and the other shards)", shards)


def gguf_config(checkpoint: GgufCheckpoint) -> Qwen4Config:
    keys = gguf.model_keys(checkpoint)
    config = qwen35.gguf_config(checkpoint)
    config = replace(config, delta_net=replace(config.delta_net, sigmoid_gate=True))  # no key says so
    ratios = "attention.compress_ratios"
    indexer = Indexer(
        heads=keys.integer("attention.indexer.head_count"),
        size=keys.integer("attention.indexer.key_length", most=MOST_HEAD_SIZE),
        budget=keys.integer("attention.indexer.top_k", most=MOST_BUDGET),
    )
    config = _with_blocks(config, [each.integer(ratios, 0, least=0) for each in gguf.each_layer(keys, ratios)])
    return Qwen4Config(
        **vars(config),
        streams=keys.integer("hyper_connection.count", least=2, most=MOST_STREAMS),
        mixer_rank=keys.integer("hyper_connection.low_rank"),
        indexer=indexer,
        ngrams=_gguf_ngrams(checkpoint, keys.under("ple."), len(config.layers)) if keys.raw("ple.layers") else None,
    )


def _gguf_ngrams(checkpoint: GgufCheckpoint, keys: Metadata, layers: int) -> Ngrams:
    if f"{GGUF_TABLE}.weight" not in checkpoint.shapes:
        raise UnsupportedError(
            f"{keys.origin} lacks its n-gram table, {GGUF_TABLE}; use a GGUF that was converted without --no-ple"
        )
    [only] = keys.each("layers", 1)  # a GGUF has one table
    return Ngrams(
        layers=(only.integer("layers", least=0, most=layers - 1),),
        longest=keys.integer("ngram_size", least=2, most=LONGEST),
        heads=keys.integer("heads_per_ngram", most=MOST_NGRAM_HEADS),
        taps=read_taps(keys, "conv_kernel"),
        end_token=keys.integer("eos_token_id", least=0),
    )


def gguf_weights(checkpoint: GgufCheckpoint, config: Qwen4Config) -> NamedWeights:
    weights = qwen35.gguf_weights(checkpoint, config)
    if config.ngrams:
        keys, prefix = gguf.model_keys(checkpoint).under("ple."), config.layer_prefix.format(*config.ngrams.layers)
        for kind in ("weight", "scale"):
            rename(weights, f"{GGUF_TABLE}.{kind}", f"{prefix}ple_table.{kind}")
        for name in HASH_NAMES.values():
            weights[f"{prefix}ple_{name}"] = of_integers(keys.prefix + name, _integers(keys, name, 0, (1 << 63) - 1))
    return _unfused(weights, config)


def read_head(checkpoint: Checkpoint, target: Model) -> Head | None:
    config = cast(Qwen4Config, target.config)
    if isinstance(checkpoint, HubCheckpoint):
        config = mtp.layer_config(config, 0)
        weights = _from_hub(hub.read_tensors(checkpoint, config, HEAD_NAMES, [qwen35.ALL_BUT_THE_HEAD]), config)
        if all(name in weights for name in HEAD_HALVES):
            weights["blk.0.nextn.eh_proj.weight"] = _side_by_side(*map(weights.pop, HEAD_HALVES))
    else:
        config, weights = mtp.gguf_layer(checkpoint, config)
        weights = _unfused(qwen35.from_gguf(weights, config), config)
    head = mtp.head_of(checkpoint.name, target, config, weights, head_forward)
    return head and replace(head, features=itemgetter("streams"))


def _side_by_side(left: Weight, right: Weight) -> Weight:
    both = Weight.joined(left.name, (left, right))
    expect(right, *left.shape)
    return replace(both, shape=(left.rows, 2 * left.columns), read=lambda: np.hstack([left.read(), right.read()]))


def _with_blocks(config: qwen35.Qwen35Config, blocks: Sequence[int]) -> qwen35.Qwen35Config:
    """Each attention layer becomes sparse, unless its blocks have a size of 0."""
    layers = (
        SparseLayer(**vars(layer), block=block) if block and not layer.recurrent else layer
        for layer, block in zip(config.layers, blocks, strict=True)
    )
    return replace(config, layers=tuple(layers))


def _from_hub(weights: NamedWeights, config: Qwen4Config) -> NamedWeights:
    return _unfused(changed(qwen35.from_hub(weights, config), NGRAM_NORMS, lambda weight: plus(weight, 1)), config)


def _unfused(weights: NamedWeights, config: Qwen4Config) -> NamedWeights:
    """And with each norm a vector, where a file has a row for each stream."""
    weights = changed(weights, STREAM_NORMS + NGRAM_NORMS, lambda norm: reshaped(norm, prod(norm.shape)))
    halves = {"q_proj": config.indexer.heads * config.indexer.size, "k_proj": config.indexer.size}
    for prefix, _ in config.prefixed_layers():
        unfuse(weights, f"{prefix}indexer.", "qk_proj", halves)
        for mixer in ("hc_attn_", "hc_ffn_"):
            unfuse(weights, prefix + mixer, "down_inject", {"down": config.mixer_rank, "inject": config.streams})
    return weights


def _integers(keys: Metadata, key: str, least: int, most: int) -> Sequence[int]:
    return [each.integer(key, least=least, most=most) for each in keys.each(key)]


HEAD = HeadFamily(claims=partial(mtp.is_sidecar, architectures=("qwen4exp",)), read=read_head)
QWEN4 = Family(
    architecture="qwen4exp",
    forward=forward,
    hub=Reader(tuple(name + nested for name in HUB_DEFAULTS for nested in ("", "_text")), hub_config, hub_weights),
    gguf=Reader(("qwen4exp",), gguf_config, gguf_weights),
    head=HEAD,
    reorder_adapter=qwen35.reorder_adapter,
)
