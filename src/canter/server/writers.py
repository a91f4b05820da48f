"""What a dialect provides to turn chunks into a reply, and the parts that several dialects share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from pydantic_core import from_json, to_json

from canter.api.protocol import Backend, Chunk, ModelInfo, ToolCallDelta
from canter.decoding.job import Token
from canter.server.bodies import Object
from canter.server.failures import Failure
from canter.server.logprobs import listed
from canter.server.options import GenerationBody


class Writer(ABC):
    """One reply. A stream is the events of `start`, each `add`, and `finish` or `fail`.

    A chunk comes with at most one delta for each tool call.
    """

    media_type = "text/event-stream; charset=utf-8"
    end = b""  # follows the last event of a stream that finished

    def __init__(self, backend: Backend, body: GenerationBody) -> None:
        self.backend = backend
        self.model = model_name(backend.info)
        self.created = int(time.time())
        self.prompts: Sequence[Sequence[int]] = ()  # known by the time of `start` or `whole`

    def start(self) -> Iterable[Object]:
        return ()

    @abstractmethod
    def add(self, chunk: Chunk) -> Iterable[Object]: ...

    def finish(self) -> Iterable[Object]:
        return ()

    @abstractmethod
    def fail(self, failure: Failure) -> Iterable[Object]: ...

    @abstractmethod
    def whole(self, samples: Sequence[Chunk]) -> Object:
        """The reply to a request that does not stream, from one chunk a sample."""

    def frame(self, event: Object) -> bytes:
        return b"data: %b\n\n" % encode(event)

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def logprobs(self, tokens: Sequence[Token]) -> list[Object]:
        return listed(tokens, self.backend.token_bytes)


@dataclass
class ContentBlock:
    """A run of reasoning, of text, or of one tool call's arguments."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    call: ToolCallDelta | None  # its first delta
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(Writer):
    """A dialect whose answer is a list of blocks, each opened, extended and closed by named events.

    A whole answer has its text before its calls, so a stream holds back any call that text might yet follow. Those are
    the calls that come complete: one that comes in pieces is under a grammar, which allows no text after it.
    """

    def __init__(self, backend: Backend, body: GenerationBody) -> None:
        super().__init__(backend, body)
        self.blocks: list[ContentBlock] = []
        self.last = Chunk()
        self._held: list[ToolCallDelta] = []

    @abstractmethod
    def opened(self, block: ContentBlock) -> Iterable[Object]: ...

    @abstractmethod
    def extended(self, block: ContentBlock, piece: str) -> Iterable[Object]: ...

    @abstractmethod
    def closed(self, block: ContentBlock) -> Iterable[Object]: ...

    @abstractmethod
    def reply(self) -> Object:
        """The whole answer so far."""

    def add(self, chunk: Chunk) -> Iterator[Object]:
        for call in chunk.tool_calls:
            if call.name is None:  # the rest of the open call, which precedes any text beside it
                yield from self._release()
                yield from self._write("call", call.arguments)
        if chunk.reasoning:
            yield from self._write("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._write("text", chunk.text)
        calls = [call for call in chunk.tool_calls if call.name is not None]
        self._held += calls
        if chunk.finish_reason or any(parse_arguments(call.arguments) is None for call in calls):
            yield from self._release()
        if chunk.finish_reason:
            self.last = chunk
            if self.blocks:
                yield from self.closed(self.blocks[-1])

    def whole(self, samples: Sequence[Chunk]) -> Object:
        list(self.add(samples[0]))
        return self.reply()

    def frame(self, event: Object) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))

    def _release(self) -> Iterator[Object]:
        calls, self._held = self._held, []
        for call in calls:
            yield from self._write("call", call.arguments, call)

    def _write(
        self, kind: Literal["reasoning", "text", "call"], piece: str, new_call: ToolCallDelta | None = None
    ) -> Iterator[Object]:
        if not self.blocks or self.blocks[-1].kind != kind or new_call:
            if self.blocks:
                yield from self.closed(self.blocks[-1])
            self.blocks.append(ContentBlock(kind, len(self.blocks), new_call))
            yield from self.opened(self.blocks[-1])
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield from self.extended(self.blocks[-1], piece)


def encode(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")


def model_name(info: ModelInfo) -> str:
    """It comes from a file's name, which need not be Unicode as JSON must be."""
    return info.name.encode(errors="replace").decode()


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def parse_arguments(text: str) -> Object | None:
    """A call's arguments as an object, or None where the answer ended before they did."""
    try:
        arguments = from_json(text)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def parse_unfinished(text: str, strings: bool = False) -> Object:
    """The arguments that were finished, and with `strings` also the start of a string that was not."""
    try:
        arguments = from_json(text, allow_partial="trailing-strings" if strings else True)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
