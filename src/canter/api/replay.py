"""Joining an answer that was run again to the part of it that the client already has."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace

from canter.api.protocol import Chunk, ToolCallDelta
from canter.errors import CanterError


class Transcript:
    """One sample. Every run of it has the same tokens and text, but cuts them into other chunks."""

    def __init__(self) -> None:
        self.finished = False
        self._tokens: list[int] = []
        self._sent: dict[Hashable, int] = defaultdict(int)  # characters of text, of reasoning and of each call
        self._read: Counter[Hashable] = Counter()  # the same, and tokens, in this run

    def rewind(self) -> None:
        self._read.clear()

    def news(self, chunk: Chunk) -> Chunk | None:
        """What the chunk adds, if anything."""
        if self.finished:
            return None
        ids, start = [token.id for token in chunk.tokens], self._read["tokens"]
        known = self._tokens[start : start + len(ids)]
        ends_early = chunk.finish_reason and start + len(ids) < len(self._tokens)
        if ids[: len(known)] != known or ends_early:
            raise CanterError("a request that was run again gave another answer: replicas must all run the same model")
        news = replace(
            chunk,
            text=self._unsent("text", chunk.text),
            reasoning=self._unsent("reasoning", chunk.reasoning),
            tool_calls=[call for call in map(self._unsent_call, chunk.tool_calls) if call.name or call.arguments],
            tokens=chunk.tokens[len(known) :],
            prompt_tokens=() if self._tokens else chunk.prompt_tokens,
        )
        self._tokens += ids[len(known) :]
        self._read["tokens"] += len(ids)
        self.finished = chunk.finish_reason is not None
        return news if self.finished or news.tokens or news.text or news.reasoning or news.tool_calls else None

    def _unsent(self, part: Hashable, text: str) -> str:
        unsent = text[self._sent[part] - self._read[part] :]
        self._read[part] += len(text)
        self._sent[part] += len(unsent)
        return unsent

    def _unsent_call(self, call: ToolCallDelta) -> ToolCallDelta:
        if call.index in self._sent:  # each run makes up its own id
            call = replace(call, id=None, name=None)
        return replace(call, arguments=self._unsent(call.index, call.arguments))
