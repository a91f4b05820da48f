"""Which forward function runs a checkpoint."""

from collections.abc import Callable
from dataclasses import replace

from canter.checkpoint import Checkpoint, Config
from canter.errors import UnsupportedError
from canter.graph.tensor import Tensor
from canter.models import deepseek2, gemma, gpt2, lfm2, llama, qwen35, recurrent_gemma
from canter.models.weights import Weights

FORWARD: dict[str, Callable[[Weights, Config], Tensor]] = {
    "llama": llama.forward,
    "mistral3": llama.forward,
    "smollm3": llama.forward,
    "qwen2": llama.forward,
    "qwen3": llama.forward,
    "phi3": llama.forward,
    "qwen3moe": llama.forward,
    "olmoe": llama.forward,
    "qwen35": qwen35.forward,
    "qwen35moe": qwen35.forward,
    "deepseek2": deepseek2.forward,
    "gemma2": gemma.forward,
    "gemma3": gemma.forward,
    "lfm2": lfm2.forward,
    "gpt2": gpt2.forward,
    "recurrentgemma": recurrent_gemma.forward,
}


def trace(checkpoint: Checkpoint, context: int) -> Tensor:
    """The logits, for sequences of up to `context` tokens."""
    config = replace(checkpoint.config, context=context)
    weights = Weights(checkpoint.weights)
    logits = FORWARD[config.architecture](weights, config)
    if unused := weights.unused():
        more = f" and {len(unused) - 3} more" if len(unused) > 3 else ""
        raise UnsupportedError(
            f"{checkpoint.name} has tensors that {config.architecture} has no place for: {', '.join(unused[:3])}{more}"
        )
    return logits
