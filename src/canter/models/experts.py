"""The mixture of experts that stands in for a layer's MLP."""

from collections.abc import Callable

from canter.graph.ops import expert_linear, mix_experts, repeat, route, sigmoid, silu
from canter.graph.tensor import Tensor
from canter.models.config import Config, Experts, Layer
from canter.models.layers import gated_mlp, project
from canter.models.scope import Scope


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
    def each(x: Tensor, name: str, outputs: int, inputs: int) -> Tensor:
        return expert_linear(x, routes, weights.shaped(f"{name}.weight", experts.count, outputs, inputs))

    gate = activation(each(x, "ffn_gate_exps", experts.width, x.width))
    hidden = gate * each(x, "ffn_up_exps", experts.width, x.width)
    mixed = mix_experts(each(hidden, "ffn_down_exps", x.width, experts.width), routes)
    return mixed if experts.scale == 1 else mixed * experts.scale


def choose(scores: Tensor, weights: Scope, experts: Experts) -> Tensor:
    priority = None
    if not experts.softmax:
        scores = sigmoid(scores)
        if bias := weights.get("exp_probs_b.bias"):  # it balances the load, and has no part in the weights
            priority = scores + bias
    return route(scores, experts.chosen, softmax=experts.softmax, normalized=experts.normalized, priority=priority)


def shared_expert(x: Tensor, weights: Scope, width: int) -> Tensor:
    """Every token takes it. A gate, if the model has one, says how much."""
    hidden = silu(project(x, weights, "ffn_gate_shexp", width)) * project(x, weights, "ffn_up_shexp", width)
    result = project(hidden, weights, "ffn_down_shexp", x.width)
    if weights.get("ffn_gate_inp_shexp.weight"):
        result *= repeat(sigmoid(project(x, weights, "ffn_gate_inp_shexp", 1)), x.width)
    return result
