"""Qwen3, dense or with experts: Qwen2 with a norm on each head of the queries and keys."""

from dataclasses import replace

from canter.checkpoint import GgufCheckpoint, HubCheckpoint
from canter.models import gguf, hub
from canter.models.config import Config, with_experts
from canter.models.families import llama, qwen2
from canter.models.family import Family, Reader
from canter.models.layers import Outputs, head_norm
from canter.models.scope import Scope

# The words that Qwen3-Reranker was trained to answer. Its first folders do not hold them.
RERANKER_TASK = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
RERANKER_QUESTION = (
    f'<|im_start|>system\n{RERANKER_TASK} Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def forward(weights: Scope, config: Config) -> Outputs:
    return llama.forward(weights, config, qk_norm=head_norm)


def hub_config(checkpoint: HubCheckpoint) -> Config:
    keys = hub.text_keys(checkpoint, qwen2.HUB_DEFAULTS | {"head_dim": 128})
    config = hub.read_config(keys, qwen2.hub_layers(keys))
    return replace(config, question=RERANKER_QUESTION) if _is_reranker(checkpoint) else config


def _is_reranker(checkpoint: HubCheckpoint) -> bool:
    """Its config is that of a chat model. What tells them apart is its name, its card's heading or its template."""
    marks = {"README.md": "\n# Qwen3-Reranker", "chat_template.jinja": RERANKER_TASK}
    files = ((checkpoint.folder / name, mark.encode()) for name, mark in marks.items())
    marked = any(path.is_file() and mark in b"\n" + path.read_bytes() for path, mark in files)
    return marked or "qwen3-reranker" in checkpoint.name.lower()


def hub_config_with_experts(checkpoint: HubCheckpoint) -> Config:
    keys = hub.text_keys(checkpoint, qwen2.HUB_DEFAULTS)
    layers = qwen2.hub_layers(keys.updated({"max_window_layers": 0}))  # here a window is for every layer or none
    return hub.read_config(keys, with_experts(layers, hub.read_experts(keys)))


def gguf_config_with_experts(checkpoint: GgufCheckpoint) -> Config:
    keys = gguf.model_keys(checkpoint, qwen2.GGUF_DEFAULTS | {"expert_weights_norm": True})
    layers = with_experts(gguf.attention_layers(checkpoint, keys), gguf.read_experts(checkpoint, keys))
    return gguf.read_config(checkpoint, keys, layers)


QWEN3 = Family(
    architecture="qwen3",
    forward=forward,
    hub=Reader(("qwen3",), hub_config, hub.read_weights),
    gguf=Reader(("qwen3",), qwen2.gguf_config, gguf.read_weights),
)
QWEN3_MOE = Family(
    architecture="qwen3moe",
    forward=forward,
    hub=Reader(("qwen3_moe",), hub_config_with_experts, hub.read_weights),
    gguf=Reader(("qwen3moe",), gguf_config_with_experts, gguf.read_weights),
)
