"""DeepSeek's design, as in Moonlight and GLM-4.7-Flash: latent attention, and experts beside a shared one."""

from canter.checkpoint import Config, Latent, Layer
from canter.errors import UnsupportedError
from canter.graph.ops import attention, block_diagonal, join, normalize
from canter.graph.tensor import Tensor
from canter.models.experts import feed_forward
from canter.models.layers import embed_tokens, project, rms_norm, unembed
from canter.models.weights import Weights

LATENT_EPS = 1e-6  # transformers does not give the config's to these norms


def forward(weights: Weights, config: Config) -> Tensor:
    assert config.latent
    x = embed_tokens(weights, config)
    for block, layer in weights.layers(config):
        x += latent_attention(rms_norm(x, block, "attn_norm", config), block, layer, config.latent, config)
        x += feed_forward(rms_norm(x, block, "ffn_norm", config), block, layer, config)
    return unembed(rms_norm(x, weights, "output_norm", config), weights, config)


def latent_attention(x: Tensor, weights: Weights, layer: Layer, latent: Latent, config: Config) -> Tensor:
    """Keys and values are never expanded: queries are mapped into the latent space, and the result out of it."""
    if layer.window or not layer.rotary:
        raise UnsupportedError("latent attention with a sliding window, or with no rotary embedding, is not supported")
    heads = config.heads
    source = compress(x, weights, "attn_q_a", latent.query_rank) if latent.query_rank else x
    plain = project(source, weights, "attn_q_plain", heads * latent.plain_size)
    absorbed = block_diagonal(plain, weights.shaped("attn_k_b.weight", heads, latent.rank, latent.plain_size))
    mixed = attention(
        join(project(source, weights, "attn_q_rope", heads * latent.rotary_size), absorbed, heads=heads),
        join(project(x, weights, "attn_k_rope", latent.rotary_size), compress(x, weights, "attn_kv_a", latent.rank)),
        latent.rank,
        head_size=latent.rotary_size + latent.rank,
        scale=config.attention_scale or config.head_size**-0.5,
        rope=layer.rotary,
    )
    values = block_diagonal(mixed, weights.shaped("attn_v_b.weight", heads, latent.value_size, latent.rank))
    return project(values, weights, "attn_output", config.width)


def compress(x: Tensor, weights: Weights, name: str, rank: int) -> Tensor:
    return normalize(project(x, weights, name, rank), LATENT_EPS) * weights[f"{name}_norm.weight"]
