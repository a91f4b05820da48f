"""GPT-2: learned positions, layer norms, and an MLP with no gate."""

from canter.checkpoint import GgufCheckpoint, HubCheckpoint
from canter.errors import RequestError
from canter.graph.ops import embed, gelu, normalize
from canter.graph.tensor import Tensor
from canter.models import gguf, hub
from canter.models.config import Config, Layer
from canter.models.family import Family, Reader
from canter.models.layers import (
    Outputs,
    embed_tokens,
    language_head,
    project,
    self_attention,
)
from canter.models.rearranging import (
    NamedWeights,
    changed,
    transposed,
    unfused,
)
from canter.models.scope import Scope

DEFAULTS = {"rms_norm_eps": 1e-5, "tie_word_embeddings": True}
ALIASES = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "layer_norm_epsilon": "rms_norm_eps",
    "activation_function": "hidden_act",
}
NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "h.{}.ln_1": "blk.{}.attn_norm",
    "h.{}.attn.c_attn": "blk.{}.attn_qkv",
    "h.{}.attn.c_proj": "blk.{}.attn_output",
    "h.{}.ln_2": "blk.{}.ffn_norm",
    "h.{}.mlp.c_fc": "blk.{}.ffn_up",
    "h.{}.mlp.c_proj": "blk.{}.ffn_down",
}


def forward(weights: Scope, config: Config) -> Outputs:
    x = embed_tokens(weights, config) + embed_positions(weights, config)
    for block, layer in weights.layers(config):
        x += self_attention(layer_norm(x, block, "attn_norm", config), block, layer, config)
        hidden = gelu(project(layer_norm(x, block, "ffn_norm", config), block, "ffn_up", config.mlp_width))
        x += project(hidden, block, "ffn_down", config.width)
    return language_head(layer_norm(x, weights, "output_norm", config), weights, config)


def embed_positions(weights: Scope, config: Config) -> Tensor:
    positions = weights["position_embd.weight"]
    if config.context > positions.rows:
        raise RequestError(f"context is {config.context}, but the model has only {positions.rows} positions", "context")
    return embed(positions, positions.rows, config.width, by_position=True)


def layer_norm(x: Tensor, weights: Scope, name: str, config: Config) -> Tensor:
    return normalize(x, config.eps, centred=True) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def hub_config(checkpoint: HubCheckpoint) -> Config:
    keys = hub.text_keys(checkpoint, DEFAULTS, ALIASES)
    keys.require({"add_cross_attention": False, "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False})
    keys = keys.with_defaults({"intermediate_size": 4 * keys.integer("hidden_size")})
    return hub.read_config(keys, [Layer()] * hub.layer_count(keys), hub.TANH_GELU)


def hub_weights(checkpoint: HubCheckpoint, config: Config) -> NamedWeights:
    """A layer's matrices are stored as (inputs, outputs), and older files keep the causal mask beside them."""
    weights = hub.read_tensors(checkpoint, config, NAMES, skipped=[r"\.attn\.(masked_)?bias$"])
    matrices = ("attn_qkv.weight", "attn_output.weight", "ffn_up.weight", "ffn_down.weight")
    return unfused(changed(weights, matrices, transposed), config)


def gguf_config(checkpoint: GgufCheckpoint) -> Config:
    keys = gguf.model_keys(checkpoint)
    keys = keys.updated({"attention.layer_norm_rms_epsilon": keys.real("attention.layer_norm_epsilon", least=0)})
    return gguf.read_config(checkpoint, keys, [Layer()] * gguf.layer_count(keys))


GPT2 = Family(
    architecture="gpt2",
    forward=forward,
    hub=Reader(("gpt2",), hub_config, hub_weights),
    gguf=Reader(("gpt2",), gguf_config, gguf.read_weights),
    stores_transposed=True,
)
