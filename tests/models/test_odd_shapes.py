"""A file may agree with itself and still have sizes that no real model has. Kernels then run between guard pages."""

import ast
import re
from dataclasses import replace

import numpy as np
import pytest

from canter.errors import ModelError
from canter.graph import reference
from canter.models import open_model, rotary, trace
from canter.models.config import MOST_HEAD_SIZE, MOST_TAPS
from canter.models.families.deepseek2 import Latent
from canter.models.families.qwen35 import DeltaNet
from canter.quant import Weight
from tests.kernels.running import run
from tests.tiny import CONTEXT, MODELS, mean_kl

LENGTH = 40
MOST = MOST_HEAD_SIZE


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def resized(name, turned=None, experts=None, window=None, **sizes):
    """A tiny model's graph under other sizes, with random weights of whichever shapes its trace asks for."""
    opened, rng = open_model(MODELS[name]), np.random.default_rng(0)
    layers = [
        replace(
            layer,
            rotary=rotary.plain(1e4, turned) if turned else layer.rotary,
            experts=layer.experts and replace(layer.experts, **experts or {}),
            window=window,
        )
        for layer in opened.config.layers
    ]
    weights = {key: replace(weight, name=key) for key, weight in opened.weights.items()}
    opened = replace(opened, config=replace(opened.config, layers=layers, **sizes), weights=weights)
    while True:
        try:
            return trace(opened, CONTEXT)
        except ModelError as error:
            key, needed = re.fullmatch(r"tensor (\S+) has shape .* needs (.*)", str(error)).groups()
            shape = ast.literal_eval(needed)
            assert shape != weights[key].shape
            weights[key] = Weight.of(key, rng.normal(0, shape[-1] ** -0.5 if shape[1:] else 1, shape))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("llama", {"width": 33, "mlp_width": 7, "heads": 3, "kv_heads": 1, "head_size": 6, "turned": 2, "window": 1}),
        slow("llama", {"heads": 1, "kv_heads": 1, "head_size": MOST, "turned": MOST}),
        slow("llama", {"heads": 4096, "kv_heads": 1, "head_size": 8, "turned": 8}),
        slow("llama", {"heads": 1024, "kv_heads": 1024, "head_size": 2, "turned": 2}),
        slow("llama", {"width": 4, "mlp_width": 300_000}),
        slow("gpt2", {"width": 3, "heads": 3, "kv_heads": 3, "head_size": 1, "vocabulary": 41}),
        slow("qwen3moe", {"experts": {"count": 1, "chosen": 1, "width": 1}}),
        slow("qwen3moe", {"experts": {"count": 300, "chosen": 300, "width": 3}}),
        slow("lfm2", {"width": 5, "taps": MOST_TAPS}),
        slow("qwen35", {"delta_net": DeltaNet(3, 6, 5, 7, taps=2, tiled=True)}),
        slow("qwen35", {"delta_net": DeltaNet(1, 1, MOST, 1, taps=4, tiled=False)}),
        slow("qwen35", {"delta_net": DeltaNet(1, 1, 1, MOST, taps=4, tiled=False)}),
        slow("moonlight", {"latent": Latent(8, 0, 1, 2, 1), "heads": 3, "turned": 2}),
        slow("glm-flash", {"latent": Latent(MOST, 1, 3, MOST, 3), "turned": MOST}),
    ],
)
def test_odd_sizes_give_the_logits_of_numpy(name, sizes):
    graph = resized(name, **sizes)
    assert mean_kl(reference.logits(graph, list(range(LENGTH))), run(graph, LENGTH)) < 1e-4
