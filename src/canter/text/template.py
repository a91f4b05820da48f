"""A model's chat template: messages in, a prompt out."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.checkpoint.source import GgufText, HubText, TextSource
from canter.errors import RequestError
from canter.text.template_builtin import builtin_template
from canter.text.template_fitting import Fitter
from canter.text.template_messages import Message, checked, plain, text_of
from canter.text.tokenizer import Tokenizer
from canter.text.vocabulary import blaming
from canter.text.vocabulary_hub import read_settings

_MAX_FILE = 1 << 23  # characters, so that a model named by mistake is not read whole


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: list[int]


class ChatTemplate:
    """`tool_source` is the second template that some models have for conversations with tools."""

    def __init__(self, source: str, tokenizer: Tokenizer, tool_source: str | None = None) -> None:
        self.source = source
        self.tool_source = tool_source or source
        self._tokenizer = tokenizer
        self._fitters = {text: Fitter(text, tokenizer.named_tokens) for text in (source, self.tool_source)}

    @classmethod
    def open(cls, source: TextSource, tokenizer: Tokenizer, path: str | Path | None = None) -> "ChatTemplate | None":
        """The template in the file at `path`, or else the model's own. A GGUF that has none gets its family's."""
        if path is not None:
            try:
                return cls(_read(Path(path)), tokenizer)
            except (OSError, ValueError) as error:
                raise RequestError(f"Cannot read the chat template {path}: {error}", "chat_template") from error
        with blaming("The model's chat template"):
            if isinstance(source, HubText):
                named = _folder_templates(source.folder)
            else:
                keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
                named = {name: source.metadata.get(key) for name, key in keys.items()}
            if not all(isinstance(text, str | None) for text in named.values()):
                raise TypeError("it is not text")
            default = named.get("default") or named.get("tool_use")
            if not default and isinstance(source, GgufText):
                default = builtin_template(str(source.metadata.get("general.architecture")), tokenizer)
            return cls(default, tokenizer, named.get("tool_use")) if default else None

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = (),
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        token_limit: int | None = None,
        **kwargs: Any,
    ) -> Prompt:
        """Only the template makes control tokens: their names in messages, tools and `kwargs` stay text.

        `continue_final_message` ends the prompt inside the last message, and so overrides `add_generation_prompt`.
        `token_limit` is the `limit` of `Tokenizer.encode`.
        """
        conversation = [self._parted(message) for message in checked(messages)]
        end = f"end{secrets.token_hex(8)}"
        if continue_final_message:
            conversation[-1]["content"] = f"{text_of(conversation[-1])}{end} "
        variables = plain({**kwargs, "messages": conversation, "tools": tools or None}, self._tokenizer.quote)
        variables["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        text = self._fitters[self.tool_source if tools else self.source].render(variables)
        if continue_final_message:
            text, found, rest = text.rpartition(end)
            if not found:
                raise RequestError(
                    "The chat template leaves out the final message, so it cannot be continued.", "messages"
                )
            text = text if rest.startswith(" ") else text.rstrip()  # as the template trims a finished message
        text, tokens = self._tokenizer.encode_quoted(text, token_limit)
        return Prompt(text, self._tokenizer.with_bos(tokens))

    def _parted(self, message: Message) -> Message:
        """Templates may trim parts and run them together. Where that would spell a control token, lines part them."""
        if not isinstance(parts := message.get("content"), list) or len(parts) < 2:
            return message
        quote, texts = self._tokenizer.quote, [part["text"].strip() for part in parts]
        spells = quote("".join(texts)) != "".join(map(quote, texts))
        return message | {"content": text_of(message)} if spells else message


def _read(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        if len(text := file.read(_MAX_FILE + 1)) > _MAX_FILE:
            raise ValueError(f"it has more than {_MAX_FILE:,} characters")
        return text


def _folder_templates(folder: Path) -> dict[str, Any]:
    settings = read_settings(folder / "chat_template.json") | read_settings(folder / "tokenizer_config.json")
    listed = settings.get("chat_template")
    named = {entry["name"]: entry["template"] for entry in listed} if isinstance(listed, list) else {"default": listed}
    for name, file in (("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja")):
        if (folder / file).is_file():
            named[name] = _read(folder / file)
    return named
