"""The grammars that were compiled last. Prompts share a schema, and an agent sends the same tools with each turn."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import NamedTuple

from canter.decoding.constraints import Constraint
from canter.text.rules import MAX_SOURCE

_MAX_GRAMMARS = 32


class Compiled(NamedTuple):
    start: Constraint
    size: int  # the characters of its source, which its memory grows with


class GrammarCache:
    """Safe to call from many threads. Those that ask for the same grammar at once share one compilation."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[Hashable, Compiled] = OrderedDict()  # the least recently used comes first
        self._compiling: dict[Hashable, Future[Compiled]] = {}

    def get(self, key: Hashable, compile: Callable[[], Compiled]) -> Constraint:
        own: Future[Compiled] = Future()
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key].start
            awaited = self._compiling.setdefault(key, own)
        if awaited is own:
            try:
                own.set_result(self._keep(key, compile()))
            except BaseException as error:  # Ctrl-C too, or the others would wait for ever
                own.set_exception(error)
            finally:
                with self._lock:
                    del self._compiling[key]
        return awaited.result().start

    def _keep(self, key: Hashable, compiled: Compiled) -> Compiled:
        with self._lock:
            self._kept[key] = compiled
            # Twice the largest, which may be kept both alone and as part of a whole answer.
            while len(self._kept) > _MAX_GRAMMARS or sum(kept.size for kept in self._kept.values()) > 2 * MAX_SOURCE:
                self._kept.popitem(last=False)
        return compiled
