"""The layers that architectures share. Each adds its bias if the checkpoint has one."""

from collections.abc import Callable, Mapping

import numpy as np

from canter.graph.ops import attention, convolve, embed, exp, linear, normalize, repeat, sigmoid, tanh, wanted
from canter.graph.sparse import sparse
from canter.graph.tensor import Tensor, Vector
from canter.models.config import Config, Layer
from canter.models.scope import Scope
from canter.quant import Weight

Outputs = Mapping[str, Tensor]  # what a forward function gives, by name
Norm = Callable[[Tensor, Scope, str, Config], Tensor]


def embed_tokens(weights: Scope, config: Config) -> Tensor:
    rows = embed(weights["token_embd.weight"], config.vocabulary, config.width)
    factor = weights.factor("token_embd")
    return rows if factor is None else _times(rows, factor)


def vector(weights: Scope, name: str, width: int) -> Tensor:
    return Tensor(Vector(weights.shaped(name, width)), (), width)


def project(x: Tensor, weights: Scope, name: str, outputs: int) -> Tensor:
    matrix, bias = weights.shaped(f"{name}.weight", outputs, x.width), weights.get(f"{name}.bias")
    if (factor := weights.factor(name)) is None:
        return linear(x, matrix, bias)
    scaled = _times(linear(x, matrix), factor)
    return scaled + bias if bias else scaled


def _times(x: Tensor, factor: float) -> Tensor:
    """A constant would be compiled in, and then no two layers could share their kernels."""
    return x * Weight.of("a matrix's factor", np.full(x.width, factor))


def short_convolution(x: Tensor, weights: Scope, name: str, taps: int) -> Tensor:
    mixed = convolve(x, weights.shaped(f"{name}.weight", x.width, taps))
    return mixed + bias if (bias := weights.get(f"{name}.bias")) else mixed


def log_decays(weights: Scope, heads: int) -> Tensor:
    """Of each recurrent head, for a step of 1. Safetensors hold the logarithm of its negative."""
    if weights.get("ssm_a"):
        return vector(weights, "ssm_a", heads)
    return exp(vector(weights, "ssm_a_log.weight", heads)) * -1.0


def rms_norm(x: Tensor, weights: Scope, name: str, config: Config) -> Tensor:
    return normalize(x, config.eps) * weights[f"{name}.weight"]


def head_norm(x: Tensor, weights: Scope, name: str, config: Config, size: int | None = None) -> Tensor:
    """Each head is normalized alone, and all share one weight."""
    size = size or config.head_size
    weight = weights.shaped(f"{name}.weight", size)
    repeated = Weight.of(weight.name, np.tile(weight.values(), x.width // size))
    return normalize(x, config.eps, group=size) * repeated


def self_attention(
    x: Tensor,
    weights: Scope,
    layer: Layer,
    config: Config,
    *,
    qk_norm: Norm | None = None,
    gated: bool = False,
    query_scale: Tensor | None = None,
    chosen: Tensor | None = None,
    sinks: Weight | None = None,
) -> Tensor:
    """Given the `chosen` blocks, it is sparse."""
    queries = project(x, weights, "attn_q", config.heads * config.head_size)
    keys = project(x, weights, "attn_k", config.kv_heads * config.head_size)
    values = project(x, weights, "attn_v", config.kv_heads * config.head_size)
    if qk_norm:
        queries = qk_norm(queries, weights, "attn_q_norm", config)
        keys = qk_norm(keys, weights, "attn_k_norm", config)
    mixed = attention(
        queries * query_scale if query_scale else queries,
        keys,
        values,
        head_size=config.head_size,
        scale=config.attention_scale,
        rope=layer.rotary,
        window=layer.window if layer.window and layer.window < config.context else None,
        softcap=config.attention_softcap,
        sinks=sinks,
    )
    if chosen:
        mixed = sparse(mixed, chosen)
    if gated:
        mixed *= attention_gate(x, weights, config)
    return project(mixed, weights, "attn_output", config.width)


def attention_gate(x: Tensor, weights: Scope, config: Config) -> Tensor:
    """Models have one for each head, or for each of its elements."""
    if weights["attn_gate.weight"].rows == config.heads:
        return repeat(sigmoid(project(x, weights, "attn_gate", config.heads)), config.head_size)
    return sigmoid(project(x, weights, "attn_gate", config.heads * config.head_size))


def gated_mlp(x: Tensor, weights: Scope, config: Config, activation: Callable[[Tensor], Tensor]) -> Tensor:
    gate = activation(project(x, weights, "ffn_gate", config.mlp_width))
    return project(gate * project(x, weights, "ffn_up", config.mlp_width), weights, "ffn_down", config.width)


def language_head(hidden: Tensor, weights: Scope, config: Config) -> Outputs:
    """The last hidden state of every row, and the logits of the rows that want them."""
    logits = project(wanted(hidden), weights, "token_embd" if config.tied else "output", config.vocabulary)
    if config.logit_scale != 1:
        logits *= config.logit_scale
    if cap := config.logit_softcap:
        logits = tanh(logits * (1 / cap)) * cap
    return {"hidden": hidden, "logits": logits}
