"""Which replica gets a prompt."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

_BLOCK = 16  # tokens
_REMEMBERED = 1 << 16  # blocks for each replica


class Router:
    """Remembers where prompts were sent. A replica may since have dropped one, which costs only time."""

    def __init__(self, replicas: int) -> None:
        self._prefixes: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(replicas)]

    def route(self, prompt: Sequence[int], loads: Mapping[int, int], salt: bytes = b"") -> int:
        """`loads` has the samples in progress on each replica that is up. Only prompts of one salt share prefixes."""
        prefixes = _prefixes(prompt, salt)
        overload = min(loads.values()) * 1.25 + 2

        def merit(replica: int) -> tuple[int, int, int]:
            held = self._prefixes[replica]
            return sum(prefix in held for prefix in prefixes), -loads[replica], -len(held)

        chosen = max((replica for replica, load in loads.items() if load < overload), key=merit)
        held = self._prefixes[chosen]
        for prefix in reversed(prefixes):  # so that a prompt is forgotten from its end
            held[prefix] = None
            held.move_to_end(prefix)
        while len(held) > _REMEMBERED:
            held.popitem(last=False)
        return chosen

    def forget(self, replica: int) -> None:
        self._prefixes[replica].clear()


def _prefixes(prompt: Sequence[int], salt: bytes) -> list[int]:
    """A hash of the prompt up to the end of each whole block."""
    hashes = [hash(salt)]
    for end in range(_BLOCK, len(prompt) + 1, _BLOCK):
        hashes.append(hash((hashes[-1], *prompt[end - _BLOCK : end])))
    return hashes[1:]
