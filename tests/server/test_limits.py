"""Requests at and past each limit, against `canter serve` under caps on its memory and processor time."""

import json
import re
import subprocess
import sys

import httpx
import pytest

from tests.server.harness import HI, wait_until
from tests.tiny import MODELS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these caps")

_CAPPED = """
import resource
from canter.cli import main

resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
main()
"""
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
LARGE = 8_000_000  # characters


@pytest.fixture(scope="module")
def capped():
    flags = ["--port", "0", "--threads", "1", "--cache-memory", "4MB", "--max-tokens", "2", "--max-queue", "200"]
    command = [sys.executable, "-c", _CAPPED, "serve", MODELS["llama"], *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stderr if "Serving" in line).split()[-1]
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
                yield client
        finally:
            process.kill()


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def references(count):
    chain = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(count)}
    return {"type": "object", "properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": chain | {f"d{count}": {}}}


def rules(count, first="start", sign=":"):
    return f"{first}{sign} r0\n" + "".join(f'r{i}{sign} "a" r{i + 1}\n' for i in range(count)) + f'r{count}{sign} "b"'


def doubled(count):
    twice = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": twice | {f"d{count}": {"type": "string", "pattern": "a"}}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


# The route, what its body gains, and the status with part of the reply
CASES = {
    "body": (COMPLETE, lambda: {"prompt": "a" * 68_000_000}, "413.*limit of 67,108,864"),
    "prompt": (COMPLETE, lambda: {"prompt": "Z" * 67_000_000}, "400.*context_length_exceeded"),
    "token ids": (COMPLETE, lambda: {"prompt": [1] * 500_000}, "400.*context_length_exceeded"),
    "message": (CHAT, lambda: {"messages": [{"role": "user", "content": "a " * (LARGE // 2)}]}, "400.*context_length"),
    "counted text": ("/tokenize", lambda: {"content": "Z" * LARGE}, "400.*far over"),
    "messages": (CHAT, lambda: {"messages": HI * 10_001}, "400.*at most 10000"),
    "nesting": (CHAT, lambda: {"metadata": nested(300)}, "400.*recursion limit"),
    "structures": (CHAT, lambda: {"metadata": [[]] * 2_000_000}, "413.*limit of 500,000"),
    "brackets in text": (COMPLETE, lambda: {"user": '\\"[{:' * 600_000}, "200"),
    "nested tool": (CHAT, lambda: {"tools": [tool("f", {"default": nested(150)})]}, "400.*nest at most 100"),
    "tools": (CHAT, lambda: {"tools": [tool(f"f{i}") for i in range(513)]}, "400.*up to 512"),
    "most samples": (COMPLETE, lambda: {"n": 128}, "200"),
    "samples": (COMPLETE, lambda: {"prompt": ["a", "b"], "n": 65}, "400.*limit of 128"),
    "prompt in a batch": (COMPLETE, lambda: {"prompt": ["a", "Z" * 99_999]}, r"400.*prompt\[1\].*context_length_exc"),
    "id in a batch": (COMPLETE, lambda: {"prompt": [[1], [1], [10**6]]}, r"400.*prompt\[2\].*token 1000000"),
    "stops": (COMPLETE, lambda: {"stop": ["a"] * 65}, "400.*up to 64"),
    "regex": (COMPLETE, lambda: {"regex": "a" * LARGE}, "400.*limit of 4,000,000"),
    "repetition": (COMPLETE, lambda: {"regex": "a{1000000000}"}, "400.*cannot be enforced"),
    "optional parts": (COMPLETE, lambda: {"regex": "a?" * 100_000}, "400.*limit of 50,000,000 steps"),
    "doubled pattern": (COMPLETE, lambda: {"json_schema": doubled(30)}, "200"),
    "the same in Lark": (COMPLETE, lambda: {"grammar": f"start: %json {json.dumps(doubled(30))}"}, "400.*of 5 seconds"),
    "long chain of references": (COMPLETE, lambda: {"json_schema": references(5_000)}, "200"),
    "references": (COMPLETE, lambda: {"json_schema": references(30_000)}, "400.*too large"),
    "long chain of rules": (COMPLETE, lambda: {"grammar": rules(15_000)}, "200"),
    "rules": (COMPLETE, lambda: {"grammar": rules(50_000)}, "400.*limit of 50,000"),
    "rules in GBNF": (COMPLETE, lambda: {"grammar": rules(5_000, "root", " ::=")}, "400.*limit of 5,000"),
}


@pytest.mark.parametrize(("path", "fields", "expected"), CASES.values(), ids=CASES)
def test_a_request_is_answered_or_refused_by_name(capped, path, fields, expected):
    reply = capped.post(path, json={"prompt": "Hi", "messages": HI} | fields())
    assert re.match(expected, f"{reply.status_code} {reply.text}")


def test_a_queue_filled_to_its_limit_refuses_more_and_recovers(capped):
    endless = {"prompt": "Hi", "n": 100, "max_tokens": 500, "ignore_eos": True, "stream": True}
    with capped.stream("POST", COMPLETE, json=endless), capped.stream("POST", COMPLETE, json=endless) as second:
        assert (second.status_code, capped.post(COMPLETE, json={"prompt": "Hi"}).status_code) == (200, 429)
    wait_until(lambda: capped.post(COMPLETE, json={"prompt": "Hi"}).status_code == 200)


@pytest.mark.slow
def test_every_sample_with_every_alternative_to_the_end_of_the_context(capped):
    body = {"messages": HI, "n": 128, "max_tokens": 1000, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    reply = capped.post(CHAT, json=body)
    assert reply.status_code == 200
    usage = json.loads(reply.content.rpartition(b'"usage":')[2][:-1])
    assert reply.content.count(b'"top_logprobs":') == usage["completion_tokens"] > 128 * 400
