"""Clients that leave, wait or read slowly, and a server that stops."""

import asyncio
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import pytest

from canter.api.protocol import Chunk
from canter.server import reading
from canter.server.admission import Queue
from tests.server.harness import BODIES, Scripted, events, posted, running, say, sent, unread, wait_until

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[60], [say("Once"), 60]], ids=["before the first token", "after it"])
def test_a_client_that_leaves_cancels_its_work(http, backend, stream, script):
    backend.script = script
    with unread(http, "/v1/completions", {"prompt": ["a", "b"], "stream": stream}):
        wait_until(lambda: backend.active == 2)
    wait_until(lambda: backend.active == 0, seconds=2)


def test_checking_a_large_body_holds_up_nobody(http, monkeypatch):
    checked, statuses = reading._checked, []

    def ask_meanwhile(body, data):
        statuses.append(http.get("/health", timeout=2).status_code)
        return checked(body, data)

    monkeypatch.setattr(reading, "_checked", ask_meanwhile)
    reply = http.post("/v1/completions", json={"prompt": "Hi", "user": "a" * 100_000})
    assert (reply.status_code, statuses) == (200, [200])


def test_a_slow_prepare_holds_up_nobody_and_never_runs_once_its_client_has_left(http, backend, caplog):
    caplog.set_level("INFO", "canter.server")
    release = threading.Event()
    backend.script = lambda request: [release.wait(10) and 60] if request.options.get("seed") else [say("Quick")]
    with unread(http, CHAT, BODIES[CHAT] | {"seed": 1}):
        wait_until(lambda: backend.requests)
        assert "Quick" in http.post(CHAT, json=BODIES[CHAT], timeout=2).text
    wait_until(lambda: " 499 " in caplog.text, seconds=2)
    release.set()
    http.get("/health")
    assert backend.active == 0


def test_a_client_that_does_not_read_holds_up_nobody(http, backend):
    large = Chunk(text="x" * 2**20)
    backend.script = [large, 0.005] * 24
    with unread(http, CHAT, BODIES[CHAT] | {"stream": True}):
        wait_until(lambda: backend.active)
        wait_until(lambda: not backend.active)  # its own answer ran to the end
        backend.script = [say("Quick")]
        assert "Quick" in http.post(CHAT, json=BODIES[CHAT], timeout=2).text


def test_one_prompts_error_cancels_the_rest_of_its_batch(http, backend):
    backend.script = lambda request: [0.01, OSError()] if request.input.prompt == "bad" else [60]
    assert http.post("/v1/completions", json={"prompt": ["good", "bad"]}).status_code == 500
    assert backend.active == 0


def test_text_is_sent_without_waiting_for_more(http, backend):
    backend.script = [say("One"), 0.01, say("Two"), 0.001, say("Three"), 60]
    with http.stream("POST", CHAT, json=BODIES[CHAT] | {"stream": True}, timeout=2) as reply:
        assert any("Three" in line for line in reply.iter_lines())


def test_streams_keep_alive_during_a_long_prefill():
    with running(Scripted([0.1, say("Late")]), keep_alive_seconds=0.02) as address:
        for path, sign in [(CHAT, ": keep-alive\n\n"), ("/v1/messages", "event: ping\n"), ("/api/generate", '""')]:
            text = httpx.post(address + path, json=BODIES[path] | {"stream": True}).text
            assert sign in text.partition("Late")[0]


def test_warming_up_waits_until_no_answer_is_in_progress(monkeypatch):
    monkeypatch.setattr("canter.server.admission._IDLE_SECONDS", 0.01)
    backend, warmed = Scripted([60]), threading.Event()
    idle = Queue.idle

    async def idle_after_a_request(queue):
        await asyncio.to_thread(wait_until, lambda: backend.active)
        await idle(queue)

    monkeypatch.setattr(Queue, "idle", idle_after_a_request)
    with running(backend, warmed.set) as address, httpx.Client(base_url=address) as http:
        with unread(http, CHAT, BODIES[CHAT]):
            wait_until(lambda: backend.active)
            assert not warmed.wait(0.1)
        assert warmed.wait(10)


_SERVE = """
import logging
import sys
from canter.api.protocol import Chunk
from canter.server import Settings, serve
from tests.server.harness import Scripted, say

logging.basicConfig(level="INFO", format="%(message)s")
backend = Scripted(
    lambda request: [Chunk(text="Once" * (request.options.get("seed") or 1)), float(request.input.prompt), say(" upon")]
)
serve(backend, Settings(port=0, drain_seconds=float(sys.argv[1])))
"""


def serving(drain_seconds):
    command = [sys.executable, "-c", _SERVE, str(drain_seconds)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.PIPE, text=True)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGTERM")
def test_sigterm_lets_short_answers_finish_and_ends_the_rest_at_the_deadline():
    with serving(drain_seconds=1) as process:
        try:
            url = process.stderr.readline().split()[-1] + "/v1/completions"
            with (
                httpx.stream("POST", url, json={"prompt": "60", "stream": True}) as long,
                httpx.stream("POST", url, json={"prompt": "0.5", "stream": True}) as short,
            ):
                start = time.monotonic()
                process.send_signal(signal.SIGTERM)
                assert short.read().endswith(b"[DONE]\n\n") and " upon" in short.text
                assert events(long.read().decode())[-1]["error"]["message"] == "the server is shutting down"
            assert process.wait(30) == 0
            assert 1 <= time.monotonic() - start < 30
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT")
def test_a_second_signal_ends_the_server_at_once_whatever_its_clients_are_doing():
    with serving(drain_seconds=600) as process:
        try:
            with (
                httpx.Client(base_url=process.stderr.readline().split()[-1]) as http,
                sent(http, b"POST /v1/comple"),
                sent(http, posted("/v1/completions", 9) + b"{") as half,
                unread(http, "/v1/completions", {"prompt": "600", "stream": True, "seed": 10**6}),
                unread(http, "/v1/completions", {"prompt": "0", "seed": 10**6}),
            ):
                wait_until(lambda: "canter_sequences_running 1" in http.get("/metrics").text)
                process.send_signal(signal.SIGINT)
                assert any("Waiting up to" in line for line in process.stderr)
                process.send_signal(signal.SIGINT)
                assert process.wait(10) == 0
                assert half.recv(100).startswith(b"HTTP/1.1 503")
            log = process.stderr.read()
            assert "Traceback" not in log and "ASGI" not in log
        finally:
            process.kill()
