"""Each family's own chat template, for a GGUF that has none. Ollama keeps its templates outside the model's file."""

from pathlib import Path
from typing import NamedTuple

from canter.text.tokenizer import Tokenizer


class _Family(NamedTuple):
    template: str  # the name of its file
    tokens: tuple[str, ...]  # that its vocabulary has
    architecture: str = ""  # how that begins


# The first that matches serves, so a family comes before any whose tokens it also has.
_FAMILIES = (
    _Family("gemma", ("<start_of_turn>", "<end_of_turn>")),
    _Family("deepseek", ("<｜User｜>", "<｜Assistant｜>", "<think>")),
    _Family("glm", ("[gMASK]", "<|observation|>", "<arg_key>")),
    _Family("moonlight", ("<|im_user|>", "<|im_middle|>")),
    _Family("mistral-v11", ("[INST]", "[SYSTEM_PROMPT]", "[ARGS]")),
    _Family("mistral-v7", ("[INST]", "[SYSTEM_PROMPT]")),
    _Family("mistral-v3", ("[INST]", "[TOOL_CALLS]")),
    _Family("lfm2", ("<|im_start|>",), "lfm2"),
    _Family("smollm3", ("<|im_start|>",), "smollm3"),
    _Family("qwen3.5", ("<|im_start|>",), "qwen35"),
    _Family("qwen3", ("<|im_start|>",), "qwen3"),
    _Family("qwen2.5", ("<|im_start|>", "<tool_call>"), "qwen2"),
    _Family("phi4", ("<|im_start|>", "<|im_sep|>")),
    _Family("phi4-mini", ("<|user|>", "<|end|>", "<|/tool_call|>")),
    _Family("phi3", ("<|user|>", "<|assistant|>", "<|end|>")),
    _Family("chatml", ("<|im_start|>", "<|im_end|>")),
    _Family("llama3.1", ("<|start_header_id|>", "<|eot_id|>", "<|python_tag|>")),
    _Family("llama3", ("<|start_header_id|>", "<|eot_id|>")),
)


def builtin_template(architecture: str, tokenizer: Tokenizer) -> str | None:
    for family in _FAMILIES:
        if architecture.startswith(family.architecture) and None not in map(tokenizer.token_id, family.tokens):
            return family_template(family.template, tokenizer)
    return None


def family_template(name: str, tokenizer: Tokenizer) -> str:
    source = (Path(__file__).with_name("families") / f"{name}.jinja").read_text(encoding="utf-8")
    # Mistral's formats have a space after each control token where the vocabulary is SentencePiece's.
    return '{%- set space = " " %}\n' + source if tokenizer.space_prefix and "~ space" in source else source
