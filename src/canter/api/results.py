"""Whole answers, put together from chunks."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from canter.api.protocol import Chunk, FinishReason, ToolCallDelta
from canter.decoding.job import Usage


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]  # without the end-of-text token
    logprobs: list[float] | None  # one for each token, when asked for
    top_logprobs: list[dict[int, float]] | None  # the likeliest ids at each position, best first
    finish_reason: FinishReason
    reasoning: str
    tool_calls: list[ToolCall]
    usage: Usage

    @staticmethod
    def of(chunk: Chunk, *, logprobs: bool) -> "Result":
        """`chunk` is a whole sample."""
        assert chunk.finish_reason is not None and chunk.usage is not None
        return Result(
            text=chunk.text,
            tokens=[token.id for token in chunk.tokens],
            logprobs=[token.logprob for token in chunk.tokens if token.logprob is not None] if logprobs else None,
            top_logprobs=[dict(token.alternatives) for token in chunk.tokens] if logprobs else None,
            finish_reason=chunk.finish_reason,
            reasoning=chunk.reasoning,
            tool_calls=list(_finished(chunk.tool_calls)),
            usage=chunk.usage,
        )

    @property
    def message(self) -> dict[str, Any]:
        """This answer as the conversation's next message."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


def _finished(calls: Sequence[ToolCallDelta]) -> Iterator[ToolCall]:
    """Without a last call whose arguments were cut off."""
    for call in calls:
        with suppress(json.JSONDecodeError):
            yield ToolCall(call.id or "", call.name or "", json.loads(call.arguments))


def merge(chunks: Sequence[Chunk]) -> Chunk:
    """Consecutive chunks of one sample as one, with one delta for each tool call."""
    if len(chunks) == 1 and len(chunks[0].tool_calls) < 2:
        return chunks[0]
    calls: dict[int, list[ToolCallDelta]] = {}
    for chunk in chunks:
        for delta in chunk.tool_calls:
            calls.setdefault(delta.index, []).append(delta)
    joined = [replace(call[0], arguments="".join(delta.arguments for delta in call)) for call in calls.values()]
    return replace(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=joined,
        tokens=[token for chunk in chunks for token in chunk.tokens],
        prompt_tokens=chunks[0].prompt_tokens,
    )
