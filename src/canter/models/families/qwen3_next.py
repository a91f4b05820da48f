"""Qwen3-Next: Qwen3.5 with experts, whose delta net keeps each key head's projections together."""

from dataclasses import replace
from functools import partial

from canter.checkpoint import GgufCheckpoint, HubCheckpoint
from canter.models import gguf, hub
from canter.models.families import qwen35
from canter.models.families.qwen35 import Qwen35Config
from canter.models.family import Family, HeadFamily, Reader
from canter.models.heads import mtp
from canter.models.rearranging import NamedWeights, rename, split
from canter.quant import Weight

NAMES = qwen35.NAMES | {
    "layers.{}.linear_attn.in_proj_qkvz": "blk.{}.ssm_in",
    "layers.{}.linear_attn.in_proj_ba": "blk.{}.ssm_ba",
}


def hub_weights(checkpoint: HubCheckpoint, config: Qwen35Config) -> NamedWeights:
    weights = hub.read_tensors(checkpoint, config, NAMES, skipped=[r"\bmtp\."])
    return qwen35.from_hub(_ungrouped(weights, config), config)


def gguf_config(checkpoint: GgufCheckpoint) -> Qwen35Config:
    """Converters leave its value heads in their first order."""
    config = qwen35.gguf_config(checkpoint)
    tiled = gguf.model_keys(checkpoint).flag("ssm.v_head_reordered", False)
    return replace(config, delta_net=replace(config.delta_net, tiled=tiled))


def gguf_weights(checkpoint: GgufCheckpoint, config: Qwen35Config) -> NamedWeights:
    return qwen35.from_gguf(_ungrouped(gguf.read_tensors(checkpoint, config), config), config)


def _ungrouped(weights: NamedWeights, config: Qwen35Config) -> NamedWeights:
    """The fused projections as Qwen3.5's files have them: all of one part, and then all of the next."""
    net = config.delta_net
    sharing = net.value_heads // net.key_heads
    values = sharing * net.value_size
    fused = {
        ("ssm_in", "attn_qkv_gate"): {"queries": net.key_size, "keys": net.key_size, "values": values, "gate": values},
        ("ssm_ba", "ssm_beta_alpha"): {"beta": sharing, "alpha": sharing},
    }
    for prefix, _ in config.prefixed_layers():
        for (old, new), parts in fused.items():
            if whole := weights.get(f"{prefix}{old}.weight"):
                weights[f"{prefix}{old}.weight"] = Weight.joined(
                    whole.name, [*split(whole, parts, net.key_heads).values()]
                )
            for kind in ("weight", "scale"):
                rename(weights, f"{prefix}{old}.{kind}", f"{prefix}{new}.{kind}")
    return weights


QWEN3_NEXT = Family(
    architecture="qwen3next",
    forward=qwen35.forward,
    hub=Reader(("qwen3_next",), qwen35.hub_config, hub_weights),
    gguf=Reader(("qwen3next",), gguf_config, gguf_weights),
    head=HeadFamily(claims=partial(mtp.is_sidecar, architectures=("qwen3next",)), read=qwen35.read_head),
    reorder_adapter=partial(qwen35.reorder_adapter, converter_tiles=False),
)
