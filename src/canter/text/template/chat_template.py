"""A model's chat template: messages in, a prompt out."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.checkpoint.source import TextSource
from canter.errors import RequestError
from canter.text.template.fitting import Fitter
from canter.text.template.messages import Message, checked_messages, json_copy, text_of
from canter.text.template.sources import find_sources, read_source
from canter.text.tokenizer import Tokenizer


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
        sources = find_sources(source, tokenizer) if path is None else read_source(Path(path))
        return cls(sources.default, tokenizer, sources.tool_use) if sources else None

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
        conversation = [self._with_parts_apart(message) for message in checked_messages(messages)]
        end = f"end{secrets.token_hex(8)}"  # marks where a continued message stops in the prompt
        if continue_final_message:
            conversation[-1]["content"] = f"{text_of(conversation[-1])}{end} "
        variables = json_copy({**kwargs, "messages": conversation, "tools": tools or None}, self._tokenizer.quote)
        variables["add_generation_prompt"] = add_generation_prompt and not continue_final_message
        text = self._fitters[self.tool_source if tools else self.source].render(variables)
        if continue_final_message:
            text = _cut_at(text, end)
        text, tokens = self._tokenizer.encode_quoted(text, token_limit)
        return Prompt(text, self._tokenizer.with_bos(tokens))

    def _with_parts_apart(self, message: Message) -> Message:
        """Templates may trim parts and run them together. Where that would spell a control token, lines part them."""
        if not isinstance(parts := message.get("content"), list) or len(parts) < 2:
            return message
        quote = self._tokenizer.quote
        texts = [part["text"].strip() for part in parts]
        spells_control = quote("".join(texts)) != "".join(map(quote, texts))
        return message | {"content": text_of(message)} if spells_control else message


def _cut_at(prompt: str, end: str) -> str:
    text, found, rest = prompt.rpartition(end)
    if not found:
        raise RequestError("The chat template leaves out the final message, so it cannot be continued.", "messages")
    return text if rest.startswith(" ") else text.rstrip()  # as the template trims a finished message
