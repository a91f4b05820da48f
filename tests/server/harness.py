"""A real server on a free loopback port, and a backend that says what a test tells it to."""

import asyncio
import json
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import replace

from canter.api.protocol import Chunk, Completion, ModelInfo, ToolCallDelta
from canter.decoding.job import Load, Token, Usage
from canter.errors import ContextLengthError
from canter.server import Settings, listen
from canter.server.process import Server


@contextmanager
def running(backend, warm_up=None, **settings):
    """Serve `backend` on a thread, and give its address, such as http://127.0.0.1:41234."""
    settings = Settings(**{"port": 0, "drain_seconds": 0} | settings)
    server = Server(backend, settings, warm_up)
    with listen(settings) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def sent(http, data):
    """A connection to the client's server that has sent these bytes, and takes in little until it is read."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.settimeout(20)
        connection.connect((http.base_url.host, http.base_url.port))
        connection.sendall(data)
        yield connection


def posted(path, length):
    """The headers of a POST."""
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()


def unread(http, path, body):
    """A client that sends its request, reads nothing, and hangs up."""
    data = json.dumps(body).encode()
    return sent(http, posted(path, len(data)) + data)


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def events(text):
    """The JSON of each server-sent event."""
    lines = text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]"]


def tokens(text, guessed=False):
    """The scripted vocabulary has a token for each byte."""
    return [Token(byte, guessed, -0.5, ((byte, -0.5), (33, -2.0))) for byte in text.encode()]


def say(text, guessed=False):
    return Chunk(text=text, tokens=tokens(text, guessed))


def think(text):
    return Chunk(reasoning=text, tokens=tokens(text))


class Scripted:
    """Answers every request with `script`: a list, or a function from the request to one.

    A step is a `Chunk` to send, seconds to wait, or an exception to raise. A last chunk with usage is added, with the
    finish reason "stop" unless the script ends in a chunk that has one.
    """

    info = ModelInfo("scripted", "llama", 135_000_000, "q4_0", 80_000_000, 4096, 256, "{{ messages }}", True, True)

    def __init__(self, script=None):
        self.script = script or [say("Hello"), 0.002, say(" there", guessed=True)]
        self.requests = []
        self.active = 0

    def prepare(self, request):
        self.requests.append(request)
        prompt = self._prompt(request.input)
        if len(prompt) >= self.info.context:
            raise ContextLengthError(f"the prompt has {len(prompt)} tokens; the context is 4096", "prompt")
        return _Playback(self, request, prompt, self.script(request) if callable(self.script) else self.script)

    def chunks(self, prepared, **how):
        return prepared.chunks(**how)

    def prepare_texts(self, request):
        self.info.require("embed")

    def count(self, given):
        return len(self._prompt(given))

    def _prompt(self, given):
        prompt = given.prompt if isinstance(given, Completion) else str(given.messages)
        return self.tokenize(prompt) if isinstance(prompt, str) else prompt

    def tokenize(self, text, add_special=False):
        return [1] * add_special + list(text.encode())

    def detokenize(self, tokens):
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def token_bytes(self, token):
        return bytes([token % 256])

    def load(self):
        return Load(self.active, 0, 0, 0, 1 << 30, 0)


class _Playback:
    def __init__(self, backend, request, prompt, script):
        self.backend, self.request, self.prompt, self.script = backend, request, prompt, script

    async def chunks(self, *, stream=True, paced=False):
        self.backend.active += 1
        try:
            for index in range(self.request.n):
                sent, ending, due = [], Chunk(finish_reason="stop"), time.monotonic()
                for step in self.script:
                    if isinstance(step, Exception):
                        raise step
                    if not isinstance(step, Chunk):
                        due += step  # like an engine, it does not slow down for its reader
                        if due > time.monotonic():
                            await asyncio.sleep(due - time.monotonic())
                    elif step.finish_reason:
                        ending = step
                    else:
                        sent.append(step)
                        if stream:
                            yield replace(step, index=index)
                whole = _join([*sent, ending])
                count = len(whole.tokens)
                usage = Usage(len(self.prompt), min(2, len(self.prompt)), count, (count + 1) // 2, count, 0, 0.01, 0.1)
                yield replace(ending if stream else whole, index=index, usage=usage)
        finally:
            self.backend.active -= 1


def _join(chunks):
    texts = {name: "".join(getattr(chunk, name) for chunk in chunks) for name in ("text", "reasoning")}
    lists = {
        name: [item for chunk in chunks for item in getattr(chunk, name)]
        for name in ("tool_calls", "tokens", "prompt_tokens")
    }
    return replace(chunks[-1], **texts, **lists)


HI = [{"role": "user", "content": "Hi"}]

# The least that each generating route takes.
BODIES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 64},
    "/api/chat": {"messages": HI, "stream": False},
    "/api/generate": {"prompt": "Hi", "stream": False},
}

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "The weather in a city", "parameters": CITY}

# With no grammar each call comes whole, and text can follow it.
TEXT_AFTER_CALL = [
    say("Looking."),
    Chunk(tool_calls=[ToolCallDelta(0, "call_a", "get_weather", '{"city": "Oslo"}')]),
    0.01,
    say(" Wait."),
    Chunk(finish_reason="tool_calls"),
]

# Reasoning, text and two calls, with the first call's end and the second's start in one step.
TWO_CALLS = [
    think("Two cities."),
    0.01,
    say("Looking."),
    0.01,
    Chunk(tool_calls=[ToolCallDelta(0, "call_a", "get_weather", '{"city": ')]),
    0.02,
    Chunk(tool_calls=[ToolCallDelta(0, arguments='"Oslo"}'), ToolCallDelta(1, "call_b", "get_weather", '{"ci')]),
    0.02,
    Chunk(tool_calls=[ToolCallDelta(1, arguments='ty": "Köln"}')]),
    Chunk(finish_reason="tool_calls"),
]
