"""Clients that keep the server waiting, and those that are only slow."""

import time
from contextlib import ExitStack, suppress

import httpx
import pytest

from canter.api.protocol import Chunk
from tests.server.harness import Scripted, posted, running, say, sent, unread, wait_until

COMPLETE = "/v1/completions"
SECONDS = 0.5
LARGE = [Chunk(text="x" * 2**21)]


@pytest.fixture(scope="module")
def _impatient():
    backend = Scripted()
    with running(backend, client_seconds=SECONDS) as address, httpx.Client(base_url=address) as client:
        yield backend, client


@pytest.fixture
def backend(_impatient):
    _impatient[0].__init__()
    return _impatient[0]


@pytest.fixture
def http(_impatient, backend):
    return _impatient[1]


def until_closed(connection):
    data = b""
    with suppress(ConnectionError):
        while piece := connection.recv(1 << 16):
            data += piece
    return data


@pytest.mark.parametrize(
    ("start", "reply"),
    [(b"", b""), (b"POST / HTTP/1.1\r\nhost: ", b""), (posted(COMPLETE, 10**6) + b"{", b"HTTP/1.1 408")],
)
def test_a_request_that_stops_arriving_is_dropped(http, start, reply):
    with sent(http, start) as connection:
        assert until_closed(connection)[:12] == reply


@pytest.mark.parametrize(
    "start",
    [b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\nGET /", posted(COMPLETE, 10**6), posted(COMPLETE, 10**9)],
    ids=["a second request's headers", "a body", "a body that was refused"],
)
def test_a_trickle_does_not_keep_a_connection(http, start):
    with sent(http, start) as connection, pytest.raises(ConnectionError):
        for _ in range(200):
            connection.sendall(b"a")
            time.sleep(0.05)


def test_a_slow_body_and_a_long_answer_have_all_the_time_that_they_need(http, backend):
    def slowly():
        yield b'{"prompt": "Hi"}'
        for _ in range(12):
            time.sleep(SECONDS / 8)
            yield b" " * 100

    backend.script = [SECONDS * 1.5, say("Late")]
    assert "Late" in http.post(COMPLETE, content=slowly()).text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped(http, backend, stream, caplog):
    caplog.set_level("INFO", "canter.server")
    backend.script = [*LARGE, 60] if stream else LARGE
    with unread(http, COMPLETE, {"prompt": "Hi", "stream": stream}) as connection:
        wait_until(lambda: COMPLETE in caplog.text)
        assert " 499 " in caplog.text and len(until_closed(connection)) < 2**21
    wait_until(lambda: backend.active == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_slow_reader_gets_everything(http, backend, stream):
    backend.script = LARGE
    with unread(http, COMPLETE, {"prompt": "Hi", "stream": stream}) as connection:
        data, start = b"", time.monotonic()
        while not data.endswith(b"\r\n0\r\n\r\n"):
            data += (piece := connection.recv(1 << 15))
            assert piece
            time.sleep(len(piece) / 2e6)
    assert data.count(b"x") >= 2**21 and time.monotonic() - start > 2 * SECONDS


def test_answers_that_wait_to_be_read_leave_the_queue():
    backend = Scripted([Chunk(text="x" * 2**13)])
    with running(backend) as address, httpx.Client(base_url=address) as http, ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(unread(http, COMPLETE, {"prompt": "Hi", "n": 128, "stream": True}))
        wait_until(lambda: "canter_prompt_tokens_total 1024" in http.get("/metrics").text)
        assert http.post(COMPLETE, json={"prompt": "Hi"}).status_code == 200
