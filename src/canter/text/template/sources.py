"""Where a chat template's text comes from: a file that the user names, the model's files, or the model's family."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from canter.checkpoint.source import HubText, TextSource
from canter.errors import RequestError
from canter.text.tokenizer import Tokenizer
from canter.text.tokenizer.hub import read_settings
from canter.text.tokenizer.vocabulary import as_model_error

_MAX_FILE = 1 << 23  # characters, so that a model named by mistake is not read whole


class Sources(NamedTuple):
    default: str
    tool_use: str | None = None  # some models have a second template for conversations with tools


class _Family(NamedTuple):
    template: str  # the name of its file
    tokens: tuple[str, ...]  # that its vocabulary has
    architecture: str = ""  # how that begins
    name: str = ""  # a word in the model's name, where nothing else sets it apart


# The first that matches serves, so a family comes before any whose tokens it also has.
_FAMILIES = (
    _Family("gpt-oss", ("<|channel|>", "<|message|>", "<|return|>")),
    _Family("muse-glimmer", ("<|message|>", "<|eom|>", "<|eot|>")),
    _Family("gemma", ("<start_of_turn>", "<end_of_turn>")),
    _Family("gemma4", ("<|turn>", "<turn|>")),
    _Family("deepseek", ("<｜User｜>", "<｜Assistant｜>", "<think>")),
    _Family("glm", ("[gMASK]", "<|observation|>", "<arg_key>")),
    _Family("moonlight", ("<|im_user|>", "<|im_middle|>")),
    _Family("granite4", ("<|start_of_role|>", "<tool_call>")),
    _Family("nemotron3", ("<|im_start|>", "<think>"), "nemotron_h"),
    _Family("mistral-v13", ("[INST]", "[ARGS]", "[THINK]")),
    _Family("mistral-v11", ("[INST]", "[SYSTEM_PROMPT]", "[ARGS]")),
    _Family("mistral-v7", ("[INST]", "[SYSTEM_PROMPT]")),
    _Family("mistral-v3", ("[INST]", "[TOOL_CALLS]")),
    _Family("lfm2", ("<|im_start|>",), "lfm2"),
    _Family("lfm3", ("<|im_start|>",), "lfm3"),
    _Family("smollm3", ("<|im_start|>",), "smollm3"),
    _Family("qwen3.5", ("<|im_start|>",), "qwen35"),
    _Family("qwen3.5", ("<|im_start|>",), "qwen4"),
    _Family("qwen3-coder", ("<|im_start|>",), "qwen3", "coder"),
    _Family("qwen3", ("<|im_start|>",), "qwen3"),
    _Family("qwen2.5", ("<|im_start|>", "<tool_call>"), "qwen2"),
    _Family("phi4", ("<|im_start|>", "<|im_sep|>")),
    _Family("phi4-mini", ("<|user|>", "<|end|>", "<|/tool_call|>")),
    _Family("phi3", ("<|user|>", "<|assistant|>", "<|end|>")),
    _Family("chatml", ("<|im_start|>", "<|im_end|>")),
    _Family("llama3.1", ("<|start_header_id|>", "<|eot_id|>", "<|python_tag|>")),
    _Family("llama3", ("<|start_header_id|>", "<|eot_id|>")),
)


def read_source(path: Path) -> Sources:
    try:
        return Sources(_read(path))
    except (OSError, ValueError) as error:
        raise RequestError(f"Cannot read the chat template {path}: {error}", "chat_template") from error


def find_sources(source: TextSource, tokenizer: Tokenizer) -> Sources | None:
    with as_model_error("The model's chat template"):
        if isinstance(source, HubText):
            named = _folder_templates(source.folder)
        else:
            keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
            named = {name: source.metadata.get(key) for name, key in keys.items()}
        if not all(isinstance(text, str | None) for text in named.values()):
            raise TypeError("it is not text")
    if default := named.get("default") or named.get("tool_use"):
        return Sources(default, named.get("tool_use"))
    if isinstance(source, HubText):
        return None
    return _family_template(source.metadata, tokenizer)


def _folder_templates(folder: Path) -> dict[str, Any]:
    settings = read_settings(folder / "chat_template.json") | read_settings(folder / "tokenizer_config.json")
    listed = settings.get("chat_template")
    named = {entry["name"]: entry["template"] for entry in listed} if isinstance(listed, list) else {"default": listed}
    for name, file in (("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja")):
        if (folder / file).is_file():
            named[name] = _read(folder / file)
    return named


def _family_template(keys: Mapping[str, Any], tokenizer: Tokenizer) -> Sources | None:
    """Ollama keeps a model's template outside its GGUF, and not in Jinja."""
    architecture = str(keys.get("general.architecture"))
    name = f"{keys.get('general.basename')} {keys.get('general.name')}".lower()
    for family in _FAMILIES:
        has_tokens = all(tokenizer.token_id(token) is not None for token in family.tokens)
        if has_tokens and architecture.startswith(family.architecture) and family.name in name:
            source = _read(Path(__file__).with_name("families") / f"{family.template}.jinja")
            if "[INST]" in family.tokens and tokenizer.space_prefix:
                source = '{%- set space = " " %}\n' + source  # SentencePiece's, after each of Mistral's control tokens
            if keys.get("gemma4.embedding_length_per_layer_input"):
                source = "{%- set small = true %}\n" + source  # E2B and E4B need no empty thoughts to skip reasoning
            return Sources(source)
    return None


def _read(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        if len(text := file.read(_MAX_FILE + 1)) > _MAX_FILE:
            raise ValueError(f"it has more than {_MAX_FILE:,} characters")
        return text
