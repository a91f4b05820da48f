"""How long a model is to stay loaded, as Ollama writes it."""

import math
import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_SECONDS)})")
_LONGEST_TEXT = 64
_FOR_EVER = 100 * 365 * 86400  # any longer might be no date


def seconds_in(duration: object) -> float:
    """Seconds, or text such as "1h30m". Below zero means for ever."""
    if isinstance(duration, str) and len(duration) <= _LONGEST_TEXT:
        text, sign = duration.removeprefix("-"), -1 if duration.startswith("-") else 1
        text += "s" if re.fullmatch(_NUMBER, text) else ""
        if text and not _PART.sub("", text):
            duration = sign * sum(float(count) * _SECONDS[unit] for count, unit in _PART.findall(text))
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        raise ValueError("it must be seconds, or a duration such as 30s, 5m or 1h30m; -1 is for ever")
    return abs(duration) if 0 <= duration < _FOR_EVER else math.inf
