"""BERT and XLM-RoBERTa: learned positions, attention both ways, and a layer norm after each residual sum."""

from dataclasses import replace

from canter.checkpoint import GgufCheckpoint, HubCheckpoint, Metadata
from canter.errors import ModelError, UnsupportedError
from canter.graph.ops import erf_gelu, repeat, supplied
from canter.graph.tensor import Tensor, expect
from canter.graph.texts import SECOND
from canter.models import gguf, hub
from canter.models.config import Config, Layer
from canter.models.families.gpt2 import embed_positions, layer_norm
from canter.models.family import Family, Reader
from canter.models.layers import Outputs, embed_tokens, project, self_attention
from canter.models.rearranging import NamedWeights
from canter.models.scope import Scope
from canter.quant import Weight

ROBERTAS = ("xlm-roberta", "roberta")
DEFAULTS = {"rms_norm_eps": 1e-12, "max_position_embeddings": 512, "pad_token_id": 1}
ALIASES = {"layer_norm_eps": "rms_norm_eps"}
EMBEDDING_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
}
_BODY_NAMES = EMBEDDING_NAMES | {
    "encoder.layer.{}.attention.self.query": "blk.{}.attn_q",
    "encoder.layer.{}.attention.self.key": "blk.{}.attn_k",
    "encoder.layer.{}.attention.self.value": "blk.{}.attn_v",
    "encoder.layer.{}.attention.output.dense": "blk.{}.attn_output",
    "encoder.layer.{}.attention.output.LayerNorm": "blk.{}.attn_output_norm",
    "encoder.layer.{}.intermediate.dense": "blk.{}.ffn_up",
    "encoder.layer.{}.output.dense": "blk.{}.ffn_down",
    "encoder.layer.{}.output.LayerNorm": "blk.{}.layer_output_norm",
}
NAMES = {
    **{wrapper + name: usual for wrapper in ("", "bert.", "roberta.") for name, usual in _BODY_NAMES.items()},
    "bert.pooler.dense": "cls",
    "classifier": "cls.output",
    "classifier.dense": "cls",
    "classifier.out_proj": "cls.output",
}
PRETRAINING = (r"embeddings\.(position|token_type)_ids$", r"^(cls|lm_head)\.")


def forward(weights: Scope, config: Config) -> Outputs:
    x = with_types(embed_tokens(weights, config), weights) + embed_positions(weights, config)
    x = layer_norm(x, weights, "token_embd_norm", config)
    for block, layer in weights.layers(config):
        x = layer_norm(x + self_attention(x, block, layer, config), block, "attn_output_norm", config)
        hidden = erf_gelu(project(x, block, "ffn_up", config.mlp_width))
        x = layer_norm(x + project(hidden, block, "ffn_down", config.width), block, "layer_output_norm", config)
    return {"hidden": x}


def with_types(x: Tensor, weights: Scope) -> Tensor:
    """Each token is of the first type, except in the second text of a pair, which only a reranker is given."""
    table = weights["token_types.weight"]
    types = table.values().reshape(table.rows, -1)
    x += Weight.of(table.name, types[0])
    if len(types) == 1 or "cls.output.weight" not in weights.tensors:
        return x
    return x + repeat(supplied(SECOND, 1), x.width) * Weight.of(table.name, types[1] - types[0])


def hub_config(checkpoint: HubCheckpoint) -> Config:
    keys = hub.text_keys(checkpoint, DEFAULTS, ALIASES)
    keys.require({"position_embedding_type": "absolute", "is_decoder": False})
    positions = keys.integer("max_position_embeddings", least=_skipped_positions(checkpoint) + 1)
    config = hub.read_config(keys, [Layer()] * hub.layer_count(keys), ("gelu",))
    return replace(config, context=positions - _skipped_positions(checkpoint), tied=False, both_ways=True)


def _skipped_positions(checkpoint: HubCheckpoint) -> int:
    """RoBERTa counts from the one after its padding token's number."""
    return checkpoint.keys.integer("pad_token_id", 1, least=0) + 1 if checkpoint.architecture in ROBERTAS else 0


def hub_weights(checkpoint: HubCheckpoint, config: Config) -> NamedWeights:
    """Only BERT's own classifier uses the pooler."""
    pooler = r"^(roberta\.)?pooler\." if checkpoint.classifies else r"\bpooler\."
    weights = hub.read_tensors(checkpoint, config, NAMES, [*PRETRAINING, pooler])
    if "position_embd.weight" not in weights:
        raise ModelError("the model lacks the tensor position_embd.weight")
    table, skipped = weights["position_embd.weight"], _skipped_positions(checkpoint)
    expect(table, skipped + config.context, config.width)
    return weights | {"position_embd.weight": table.take(range(skipped, table.rows))}


def gguf_keys(checkpoint: GgufCheckpoint) -> Metadata:
    """As the shared readers expect them."""
    keys = gguf.model_keys(checkpoint)
    keys.choice("attention.causal", False)
    eps = keys.real("attention.layer_norm_epsilon", least=0)
    return keys.updated({"attention.causal": None, "attention.layer_norm_rms_epsilon": eps})


def gguf_config(checkpoint: GgufCheckpoint) -> Config:
    if "cls.output.weight" in checkpoint.shapes and "cls.weight" not in checkpoint.shapes:
        raise UnsupportedError(
            f"{checkpoint.name} lacks the pooler that its scores are made with, which llama.cpp's converter drops from"
            " BERT's rerankers; use the model's Hugging Face folder or hub id"
        )
    keys = gguf_keys(checkpoint)
    return replace(gguf.read_config(checkpoint, keys, [Layer()] * gguf.layer_count(keys)), both_ways=True)


BERT = Family(
    architecture="bert",
    forward=forward,
    hub=Reader(("bert", *ROBERTAS), hub_config, hub_weights),
    gguf=Reader(("bert",), gguf_config, gguf.read_weights),
)
