"""The mixture of experts that stands in for a layer's MLP."""

from collections.abc import Callable

import numpy as np

from canter.graph.ops import expert_linear, mix_experts, repeat, route, sigmoid, silu
from canter.graph.tensor import Constant, Tensor
from canter.models.config import Config, Experts, Layer
from canter.models.layers import gated_mlp, project
from canter.models.scope import Scope
from canter.quant import Weight

ONE = Tensor(Constant(1.0), (), 1)


def feed_forward(x: Tensor, weights: Scope, layer: Layer, config: Config) -> Tensor:
    experts = layer.experts
    if experts is None:
        return gated_mlp(x, weights, config, silu)
    routed = routed_experts(x, weights, experts)
    return routed + shared_expert(x, weights, experts.shared_width) if experts.shared_width else routed


def routed_experts(x: Tensor, weights: Scope, experts: Experts) -> Tensor:
    routes = choose(project(x, weights, "ffn_gate_inp", experts.count), weights, experts)
    return routed_mlp(x, routes, weights, experts, silu)


def routed_mlp(
    x: Tensor, routes: Tensor, weights: Scope, experts: Experts, activation: Callable[[Tensor], Tensor]
) -> Tensor:
    gate = activation(project_up(x, routes, weights, "ffn_gate_exps", experts))
    hidden = gate * project_up(x, routes, weights, "ffn_up_exps", experts)
    down = weights.shaped("ffn_down_exps.weight", experts.count, x.width, experts.width)
    mixed = mix_experts(expert_linear(hidden, routes, down), routes)
    return mixed if experts.scale == 1 else mixed * experts.scale


def project_up(x: Tensor, routes: Tensor, weights: Scope, name: str, experts: Experts) -> Tensor:
    """Through the chosen experts' matrices, and times the factor that the file may have taken out of each."""
    product = expert_linear(x, routes, weights.shaped(f"{name}.weight", experts.count, experts.width, x.width))
    if not weights.get(f"{name}.scale"):
        return product
    # Matrices of one column, times 1, give each chosen expert's factor for each of its outputs.
    scales = weights.shaped(f"{name}.scale", experts.count)
    columns = Weight.of(scales.name, np.broadcast_to(scales.values()[:, None, None], (experts.count, experts.width, 1)))
    return expert_linear(ONE, routes, columns) * product  # the product last, so that gate and up still fuse


def choose(scores: Tensor, weights: Scope, experts: Experts) -> Tensor:
    priority = None
    if not experts.softmax:
        scores = sigmoid(scores)
        if bias := weights.get("exp_probs_b.bias"):  # it balances the load, and has no part in the weights
            priority = scores + bias
    scales = weights.get("ffn_down_exps.scale")  # the factors of the experts' last matrices
    return route(
        scores, experts.chosen, softmax=experts.softmax, normalized=experts.normalized, priority=priority, scales=scales
    )


def shared_expert(x: Tensor, weights: Scope, width: int) -> Tensor:
    """Every token takes it. A gate, if the model has one, says how much."""
    hidden = silu(project(x, weights, "ffn_gate_shexp", width)) * project(x, weights, "ffn_up_shexp", width)
    result = project(hidden, weights, "ffn_down_shexp", x.width)
    if weights.get("ffn_gate_inp_shexp.weight"):
        result *= repeat(sigmoid(project(x, weights, "ffn_gate_inp_shexp", 1)), x.width)
    return result
