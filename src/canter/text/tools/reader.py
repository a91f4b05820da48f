"""Finding the calls in an answer, in any format.

A call is sent whole once it has parsed, so that a malformed one can be given as text instead. Where a grammar vouches
for it, its arguments are sent as they come. Such a grammar holds every call that is read here: see `grammar.py`.
"""

from collections.abc import Callable, Mapping, Sequence

from canter.text.channels import Header
from canter.text.scanner import Malformed, Markers, Reading, Scanner, Sink
from canter.text.tools.calls import CallFormat, Calls, Delta
from canter.text.tools.function import NAME, Function
from canter.text.tools.grammar import AFTER_NAME


class CallReader:
    def __init__(
        self,
        scanner: Scanner,
        format: CallFormat,
        functions: Mapping[str, Function],
        send: Callable[[Delta], None],
        *,
        enforced: bool,
    ) -> None:
        self._scanner = scanner
        self._format = format
        self._functions = format.aliases(functions)
        self._calls = Calls(self._functions, scanner, send, eager=enforced)
        self._send = send
        self._enforced = enforced

    def read_reasoning(self, end: str, sink: Sink) -> Reading[None]:
        """Read up to the tag that ends reasoning. Calls in it count only if the model says nothing after them."""
        scanner = self._scanner
        markers = Markers(end, *self._format.openers)
        while (marker := (yield from scanner.until(markers, sink))) not in (None, end):
            start = scanner.mark()
            deltas = yield from self._read_run()
            text = scanner.since(start)
            if end in text and not self._enforced:  # an unfinished draft has run on into the answer
                scanner.rewind(start)
                markers = Markers(end)
            elif deltas and (yield from self._model_stops(after=end)):
                self._send_all(deltas)
            elif text:
                sink(text)
            else:
                yield from scanner.accept(marker)
                sink(marker)
        if marker is None:
            sink(scanner.rest())

    def read_answer(self, sink: Sink, *, constrained: bool) -> Reading[None]:
        scanner, format, calls = self._scanner, self._format, self._calls
        if format.needs_opener and not self._enforced:
            yield from self._read_unmarked()
        starts = format.openers if format.needs_opener else (*format.openers, *format.initials)
        # In constrained text an opener is only text: inside a JSON string, say.
        openers = Markers() if constrained else Markers(*format.openers)
        while True:
            if (yield from scanner.comes(*starts)):
                may_be_text = constrained and not (yield from scanner.comes(*format.openers))
                calls.begin()
                try:
                    yield from format.read(scanner, calls)
                except Malformed:
                    text = calls.abandon()
                    if self._cut_in_call and not (may_be_text and text):
                        return
                    sink(text)
                else:
                    if (yield from scanner.ends()):
                        return
                    continue
            elif self._cut_in_call and (yield from scanner.ends(*format.openers)):
                return
            if not (yield from scanner.until(openers, sink)):
                unfinished_opener = scanner.rest()
                sink("" if self._cut_in_call else unfinished_opener)
                return

    def read_message(self, header: Header, sink: Sink) -> Reading[bool]:
        """Read the calls that a message's body starts with, and say whether its header was taken for theirs."""
        scanner, format, calls = self._scanner, self._format, self._calls
        if header.tool not in self._functions:
            if not self._enforced and not header.reasons and not calls.count:
                return (yield from self._read_unmarked())
            return False
        calls.recipient, shown = header.tool, header.text
        while shown or (yield from scanner.comes(*format.initials)):
            calls.begin()
            try:
                yield from format.read(scanner, calls)
            except Malformed:
                text = calls.abandon()
                if self._cut_in_call:
                    scanner.rest()
                else:
                    sink(shown + text)
                break
            shown = ""
        return True

    @property
    def _cut_in_call(self) -> bool:
        """Whether what looks like the start of a call can only be one that was cut off, and so is not text."""
        return self._enforced and self._scanner.cut

    def _read_unmarked(self) -> Reading[bool]:
        """Calls without their opener count only as the whole answer: beside text, they may be examples."""
        start = self._scanner.mark()
        if self._format.initials and (yield from self._scanner.comes(*self._format.initials)):
            deltas = yield from self._read_run()
            if deltas and (yield from self._model_stops()):
                self._send_all(deltas)
                return True
            self._scanner.rewind(start)
        return False

    def _read_run(self) -> Reading[list[Delta]]:
        """Read blocks that follow one another, and return their calls unsent, or none if one is malformed."""
        scanner = self._scanner
        deltas: list[Delta] = []
        calls = Calls(self._functions, scanner, deltas.append, eager=False)
        while not self._enforced or (yield from scanner.ahead(self._read_head())):
            try:
                yield from self._format.read(scanner, calls)
            except Malformed:
                return []
            if not (yield from scanner.comes(*self._format.openers)):
                break
        return deltas

    def _read_head(self) -> Reading[bool]:
        """Whether a block starts here in the very way that has the grammar hold it, even in reasoning."""
        scanner = self._scanner
        if not (yield from scanner.follows(*self._format.heads)):
            return False
        name = yield from scanner.word(NAME)
        return name in self._functions and (yield from scanner.peek()) in AFTER_NAME

    def _model_stops(self, after: str = "") -> Reading[bool]:
        """Read to the end, if the model chose to end its answer here, or just `after` a tag."""
        scanner = self._scanner
        start = scanner.mark()
        yield from scanner.follows(after)
        if (yield from scanner.ends()) and not scanner.cut:
            return True
        scanner.rewind(start)
        return False

    def _send_all(self, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            self._send(delta)
