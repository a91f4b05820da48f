"""Multi-token prediction (MTP): a head that is one more of its model's own layers, and was trained with it.

It is read as a model of one layer. What surrounds that layer has llama.cpp's names, under the layer's "nextn.".
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from canter.checkpoint import Checkpoint, GgufCheckpoint
from canter.graph.ops import join, supplied
from canter.graph.tensor import Tensor
from canter.models import gguf
from canter.models.config import Config, Layer
from canter.models.family import OwnConfig
from canter.models.heads.head import Head, shared_matrices
from canter.models.layers import Outputs, embed_tokens, language_head, project, rms_norm
from canter.models.model import Model
from canter.models.rearranging import NamedWeights, rename
from canter.models.scope import Scope

DecoderLayer = Callable[[Tensor, Scope, Layer, OwnConfig], Tensor]


def forward(weights: Scope, config: OwnConfig, decoder_layer: DecoderLayer[OwnConfig]) -> Outputs:
    """Its features are the target's last hidden state, after the final norm."""
    [(block, layer)] = weights.layers(config)
    token = rms_norm(embed_tokens(weights, config), block, "nextn.enorm", config)
    hidden = rms_norm(supplied("hidden", config.width), block, "nextn.hnorm", config)
    x = decoder_layer(project(join(token, hidden), block, "nextn.eh_proj", config.width), block, layer, config)
    return language_head(rms_norm(x, block, "nextn.shared_head_norm", config), weights, config)


def layer_config(config: OwnConfig, number: int) -> OwnConfig:
    """The config of a head whose tensors are named as layer `number`. It is like the model's last attention layer."""
    attending = [layer for layer in config.layers if not layer.recurrent] or config.layers
    layer = replace(attending[-1], recurrent=False)
    return replace(config, layers=(layer,), layer_prefix=config.layer_prefix.format(number), tied=False)


def gguf_layer(checkpoint: GgufCheckpoint, config: OwnConfig) -> tuple[OwnConfig, NamedWeights]:
    """The first block after the model's own, with its tensors as they are stored."""
    own = layer_config(config, gguf.layer_count(gguf.model_keys(checkpoint)))
    return own, checkpoint.weights(lambda name: name.startswith(own.layer_prefix))


def is_sidecar(checkpoint: Checkpoint, architectures: Collection[str]) -> bool:
    """A GGUF that has a model's keys and its head, and none of its layers."""
    return (
        isinstance(checkpoint, GgufCheckpoint)
        and checkpoint.architecture in architectures
        and any(".nextn." in name for name in checkpoint.shapes)
        and not any(name.startswith("blk.0.") for name in checkpoint.shapes)
    )


def head_of(
    name: str, target: Model, config: Config, weights: NamedWeights, forward: Callable[[Scope, Any], Outputs]
) -> Head | None:
    """The head that a layer's `weights` make. With no matrix among them there is none, whatever the keys promise."""
    if not any(len(weight.shape) > 1 for weight in weights.values()):
        return None
    weights, nextn = dict(weights), f"{config.layer_prefix}nextn."
    rename(weights, f"{nextn}embed_tokens.weight", "token_embd.weight")
    rename(weights, f"{nextn}shared_head_head.weight", "output.weight")
    return Head(name=name, config=config, weights=weights | shared_matrices(weights, target.weights), forward=forward)
