"""Refusing a grammar that would cost too much, since llguidance cannot be stopped once it has begun.

Its own limits miss many ways to make compiling slow or large, such as `$ref`s that double a pattern. So any grammar but
a small one is first compiled in a process of its own, which runs `trial` and ends itself at the limits.
"""

import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Sequence

from canter.decoding.grammar.steps import steps
from canter.errors import ResourceError

MAX_STACK_MEGABYTES = 255  # Python's limit on Windows
_MAX_STEPS = 50_000_000
_MAX_SECONDS = 5.0  # of processor time, so that a busy machine refuses no more than an idle one
MAX_MEGABYTES = 500
_SMALL_CHARACTERS = 4_000
_SMALL_REFERENCES = 8
_REFERENCE = re.compile(r"\$ref|\\u00[2-7]")  # or an escape that could spell one
_trials = threading.Semaphore(2)


class OverLimit(ValueError):
    """Trying a part of the same grammar could cost as much again."""


def serialized(parts: Sequence[str]) -> str:
    """Lark grammars as llguidance takes them. The first can refer to the second as `@part1`."""
    return json.dumps({"grammars": [{"name": f"part{i}", "lark_grammar": part} for i, part in enumerate(parts)]})


def check_cost(parts: Sequence[str]) -> None:
    """Raises a ValueError that names the limit."""
    text = "".join(parts)
    if len(text) <= _SMALL_CHARACTERS and len(_REFERENCE.findall(text)) <= _SMALL_REFERENCES:
        check_steps(parts)
    else:
        _try_apart(json.dumps(parts))


def check_steps(parts: Sequence[str]) -> None:
    if sum(map(steps, parts)) > _MAX_STEPS:
        raise ValueError(
            f"its optional parts, choices or nesting are over the limit of {_MAX_STEPS:,} steps for one character;"
            " write a run such as a?a?a? as a{0,3}"
        )


def _try_apart(parts: str) -> None:
    command = [sys.executable, "-P", "-m", f"{__package__}.trial", str(_MAX_SECONDS)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        with _trials:  # in a session of its own, or the Ctrl-C that drains a server would fail the request
            trial = subprocess.run(
                command, input=parts.encode(), capture_output=True, env=environment, start_new_session=True
            )
    except OSError as error:
        raise ResourceError(f"cannot start the process that checks a large grammar: {error}") from error
    if trial.returncode == 1:
        raise ResourceError(f"cannot check a large grammar: {trial.stderr[-200:].decode(errors='replace').strip()}")
    if trial.returncode:  # running out of stack or memory ends it too
        raise OverLimit(f"compiling it is over the limit of {_MAX_SECONDS:g} seconds or {MAX_MEGABYTES} MB")
    if refusal := json.loads(trial.stdout):
        raise OverLimit(refusal)
