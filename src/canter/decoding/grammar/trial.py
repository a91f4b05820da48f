"""The process that compiles a grammar to see what it costs. It reads the parts, and prints a refusal or null."""

import json
import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
from llguidance import LLMatcher

from canter.decoding.grammar.limits import MAX_MEGABYTES, MAX_STACK_MEGABYTES, check_steps, serialized

_OVER_LIMITS = 70  # the exit status. Python's own for an uncaught error is 1.


def _refusal(parts: Sequence[str]) -> str | None:
    try:
        check_steps(parts)
    except (ValueError, RecursionError) as error:
        return str(error)
    LLMatcher.validate_grammar(serialized(parts))  # any fault is reported by the real compilation
    return None


def _trial(seconds: float) -> None:
    threading.stack_size(MAX_STACK_MEGABYTES << 20)
    work = ThreadPoolExecutor(1).submit(_refusal, json.load(sys.stdin.buffer))
    while not wait([work], timeout=0.01).done:
        if time.process_time() > seconds or psutil.Process().memory_info().rss > MAX_MEGABYTES * 10**6:
            os._exit(_OVER_LIMITS)
    print(json.dumps(work.result()))


if __name__ == "__main__":
    _trial(float(sys.argv[1]))
