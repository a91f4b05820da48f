"""nomic-embed-text: BERT with rotary positions and a gated MLP."""

from dataclasses import replace

from canter.checkpoint import GgufCheckpoint, HubCheckpoint
from canter.graph.ops import silu
from canter.models import gguf, hub
from canter.models.config import Config
from canter.models.families import bert, gpt2
from canter.models.families.gpt2 import layer_norm
from canter.models.family import Family, Reader
from canter.models.layers import Outputs, embed_tokens, gated_mlp, self_attention
from canter.models.rearranging import NamedWeights
from canter.models.scope import Scope

DEFAULTS = {"rms_norm_eps": 1e-12, "max_position_embeddings": 2048, "rope_theta": 1000.0}
ALIASES = {
    **{own: usual for own, usual in gpt2.ALIASES.items() if own not in ("n_positions", "activation_function")},
    **bert.ALIASES,
    "max_trained_positions": "max_position_embeddings",  # beyond it, the model's own code stretches the rope
    "rotary_emb_base": "rope_theta",
}
FIXED_OPTIONS = {
    "activation_function": "swiglu",
    "prenorm": False,
    "causal": False,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "moe_every_n_layers": 0,
}
NAMES = bert.EMBEDDING_NAMES | {
    "emb_ln": "token_embd_norm",
    "encoder.layers.{}.attn.Wqkv": "blk.{}.attn_qkv",
    "encoder.layers.{}.attn.out_proj": "blk.{}.attn_output",
    "encoder.layers.{}.norm1": "blk.{}.attn_output_norm",
    "encoder.layers.{}.mlp.fc11": "blk.{}.ffn_up",
    "encoder.layers.{}.mlp.fc12": "blk.{}.ffn_gate",
    "encoder.layers.{}.mlp.fc2": "blk.{}.ffn_down",
    "encoder.layers.{}.norm2": "blk.{}.layer_output_norm",
    "layers.{}.post_attention_layernorm": "blk.{}.attn_output_norm",
    "layers.{}.post_mlp_layernorm": "blk.{}.layer_output_norm",
}


def forward(weights: Scope, config: Config) -> Outputs:
    x = layer_norm(bert.with_types(embed_tokens(weights, config), weights), weights, "token_embd_norm", config)
    for block, layer in weights.layers(config):
        x = layer_norm(x + self_attention(x, block, layer, config), block, "attn_output_norm", config)
        x = layer_norm(x + gated_mlp(x, block, config, silu), block, "layer_output_norm", config)
    return {"hidden": x}


def hub_config(checkpoint: HubCheckpoint) -> Config:
    keys = hub.text_keys(checkpoint, DEFAULTS, ALIASES)
    keys.require(FIXED_OPTIONS)
    return replace(hub.read_config(keys, hub.attention_layers(keys)), tied=False, both_ways=True)


def hub_weights(checkpoint: HubCheckpoint, config: Config) -> NamedWeights:
    return hub.read_weights(checkpoint, config, NAMES, bert.PRETRAINING)


def gguf_config(checkpoint: GgufCheckpoint) -> Config:
    keys = bert.gguf_keys(checkpoint)
    return replace(gguf.read_config(checkpoint, keys, gguf.attention_layers(checkpoint, keys)), both_ways=True)


NOMIC_BERT = Family(
    architecture="nomic-bert",
    forward=forward,
    hub=Reader(("nomic_bert",), hub_config, hub_weights),
    gguf=Reader(("nomic-bert",), gguf_config, gguf.read_weights),
)
