"""The Mamba2 layer, which hybrid families have in place of most of their attention."""

from dataclasses import dataclass
from math import inf, prod

import numpy as np

from canter.checkpoint import Metadata
from canter.errors import ModelError
from canter.graph.ops import normalize, silu, softplus, state_space
from canter.graph.tensor import Tensor
from canter.models.config import MOST_HEAD_SIZE, Config, read_taps
from canter.models.layers import log_decays, project, short_convolution
from canter.models.rearranging import NamedWeights, changed, rename, reshaped
from canter.models.scope import Scope
from canter.quant import Weight

# Hugging Face's names within the layer, to GGUF's.
NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt": "ssm_dt",
    "A_log": "ssm_a_log",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}


@dataclass(frozen=True, kw_only=True)
class Mamba:
    heads: int
    head_size: int
    groups: int  # of neighbouring heads, which share a key and a query, and are normalized together
    key_size: int  # the paper's state size
    taps: int  # of the convolution over values, keys and queries

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise ModelError(f"Mamba2's {self.heads} heads cannot form {self.groups} groups")


def mamba_layer(x: Tensor, weights: Scope, mamba: Mamba, config: Config) -> Tensor:
    heads, width, key_width = mamba.heads, mamba.heads * mamba.head_size, mamba.groups * mamba.key_size
    projected = project(x, weights, "ssm_in", 2 * width + 2 * key_width + heads)
    gate, together, step = _parts(projected, width, width + 2 * key_width, heads)
    together = silu(short_convolution(together, weights, "ssm_conv1d", mamba.taps))
    values, keys, queries = _parts(together, width, key_width, key_width)
    step = softplus(step + weights["ssm_dt.bias"])
    groups = [head * mamba.groups // heads for head in range(heads)]
    mixed = state_space(queries, keys, values, step * log_decays(weights, heads), step, groups)
    skip = weights.shaped("ssm_d.weight", heads)
    mixed += values * Weight.of(skip.name, np.repeat(skip.values(), mamba.head_size))
    normed = normalize(mixed * silu(gate), config.eps, group=width // mamba.groups) * weights["ssm_norm.weight"]
    return project(normed, weights, "ssm_out", x.width)


def hub_names(module: str) -> dict[str, str]:
    """For a family that keeps the layer's tensors under this name."""
    return {f"{module}.{own}": f"blk.{{}}.{usual}" for own, usual in NAMES.items()}


def refuse_limited_steps(keys: Metadata, key: str) -> None:
    """No published model clamps its steps. JSON has no infinity, and transformers 5 has its own way to spell it."""
    keys.choice(key, [0, inf], [0, {"__float__": "Infinity"}])


def gguf_mamba(keys: Metadata) -> Mamba:
    heads = keys.integer("ssm.time_step_rank")
    return Mamba(
        heads=heads,
        head_size=keys.integer("ssm.inner_size", least=heads, most=heads * MOST_HEAD_SIZE) // heads,
        groups=keys.integer("ssm.group_count"),
        key_size=keys.integer("ssm.state_size", most=MOST_HEAD_SIZE),
        taps=read_taps(keys, "ssm.conv_kernel"),
    )


def with_mamba_vectors(weights: NamedWeights, config: Config) -> NamedWeights:
    """A GGUF stores some of the layer's vectors as matrices."""
    weights = changed(weights, ("ssm_a", "ssm_d", "ssm_norm.weight"), lambda each: reshaped(each, prod(each.shape)))
    for prefix, _ in config.prefixed_layers():
        rename(weights, f"{prefix}ssm_d", f"{prefix}ssm_d.weight")
    return weights


def _parts(x: Tensor, first: int, second: int, third: int) -> tuple[Tensor, Tensor, Tensor]:
    middle = first + second
    return x.columns(0, first), x.columns(first, middle), x.columns(middle, middle + third)
