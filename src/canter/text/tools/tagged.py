"""The formats that put each argument between tags. Strings go unquoted, so only the schema can say what a value is.

Models leave tags out, and values may hold them: a file of XML, say. So a tag ends a value only if what follows it could
go on with the call. `tagged_grammar.py` draws the same lines.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from canter.text.rules import Rules
from canter.text.scanner import Malformed, Markers, Reading, Scanner, Sink
from canter.text.tools.calls import BlockGrammar, CallFormat, Calls, skip_closer
from canter.text.tools.function import NAME, Function
from canter.text.tools.json_objects import read_objects
from canter.text.tools.literals import as_json, copy_literal
from canter.text.tools.schemas import Branch, Schemas, has_type, value_schema
from canter.text.tools.tagged_grammar import TaggedGrammar, Tags

_TELLING = re.compile(r"\s*</\w")  # enough of a closing tag to tell it from any other
# A list, an object, or a word or number just as JSON or Python would write it
_EXACT = re.compile(r"[\[{].*|[Tt]rue|[Ff]alse|null|None|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?", re.DOTALL)


class Tagged(CallFormat):
    def __init__(self, tags: Tags) -> None:
        self.tags = tags
        self.opener, self.heads = tags.openers[0], tags.heads
        self.markers = (self.opener, tags.key_start, tags.key_end, tags.value_start, tags.value_end, *tags.closers)
        after_value = (tags.key_start, tags.closers[0])
        padded = (tags.padding + tags.value_end, *(f"\n{tag}" for tag in after_value))
        self._value_ends = Markers(*padded, tags.value_end, *after_value)

    @property
    def openers(self) -> tuple[str, ...]:
        return self.tags.openers

    def prepare(self, functions: Iterable[Function]) -> None:
        for function in functions:
            _ = function.guide

    def grammar(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> BlockGrammar:
        return BlockGrammar(TaggedGrammar(rules, self.tags, parallel).write(functions))

    def read(self, scanner: Scanner, calls: Calls) -> Reading[None]:
        yield from scanner.follows(self.opener)
        if (yield from scanner.comes("{")):  # these models' forerunners wrote JSON, and they sometimes do
            yield from read_objects(scanner, calls, marked=True)
        else:
            schemas = yield from self._read_name(scanner, calls)
            yield from self._read_arguments(scanner, calls, schemas)
        for closer in self.tags.closers:
            yield from skip_closer(scanner, closer)

    def _read_name(self, scanner: Scanner, calls: Calls) -> Reading[Schemas]:
        yield from scanner.expect(self.tags.name_start)
        start = scanner.mark()
        name = yield from scanner.word(NAME)
        if not (yield from scanner.peek()) and scanner.cut:  # it may be the start of a longer name
            raise Malformed
        if self.tags.value_start and (yield from scanner.comes(self.tags.key_end)):  # a key has run on from the name
            name = max(filter(name.startswith, calls.functions), key=len, default=name)
            scanner.rewind(start)
            yield from scanner.accept(name)
        yield from scanner.follows(self.tags.name_end)
        return Schemas(calls.name(name).guide)

    def _read_arguments(self, scanner: Scanner, calls: Calls, schemas: Schemas) -> Reading[None]:
        forms = schemas.forms()
        given: set[str] = set()

        def is_due(key: str) -> bool:
            return key not in given and any(value_schema(form, key) is not False for form in forms)

        calls.write("{")
        yield from scanner.follows(self.tags.value_end)  # a stray one
        while (key := (yield from self._read_key(scanner))) is not None:
            calls.write(f"{', ' if given else ''}{_quoted(key)}: ")
            given.add(key)
            yield from self._read_value(scanner, calls, schemas, key, is_due)
            yield from scanner.follows(self.tags.value_end)
        complete = any(all(key in given for key in form.get("required", ())) for form in forms)
        if not (yield from scanner.ahead(self._read_call_end(scanner, complete))):
            raise Malformed
        calls.write("}")
        calls.finish()

    def _read_call_end(self, scanner: Scanner, complete: bool) -> Reading[bool]:
        """With no closing tag, a call ends only if it has all its required arguments, and nothing was cut off."""
        start = scanner.mark()
        if (yield from scanner.follows(*self.tags.closers)):
            return True
        if (yield from scanner.ends(*self.tags.closers)):
            return bool(_TELLING.match(scanner.since(start))) or (complete and not scanner.cut)
        return complete and (yield from scanner.follows(*self.openers))

    def _read_key(self, scanner: Scanner) -> Reading[str | None]:
        """Read a key if one comes. One of its two tags is enough, unless that is a mere `>`."""
        tags, start = self.tags, scanner.mark()
        opened = yield from scanner.follows(tags.key_start)
        if opened or tags.value_start:
            yield from scanner.spaces()
            key = (yield from scanner.word(tags.key)).strip()
            if key and (yield from scanner.accept(tags.key_end)):
                return key
            after = yield from scanner.peek()
            if (
                key
                and opened
                and (after == "\n" or (tags.value_start and (yield from scanner.comes(tags.value_start))))
            ):
                return key
        scanner.rewind(start)
        return None

    def _read_value(
        self, scanner: Scanner, calls: Calls, schemas: Schemas, key: str, is_due: Callable[[str], bool]
    ) -> Reading[None]:
        tags, branches = self.tags, schemas.argument(key)
        if tags.value_start and not (yield from scanner.follows(tags.value_start)):
            if (yield from scanner.ends(tags.value_start)):
                raise Malformed
            yield from scanner.accept("\n")
        own_lines = bool(tags.padding) and (yield from scanner.accept(tags.padding))
        if branches and all(branch.get("type") == "string" and "enum" not in branch for branch in branches):
            calls.write('"')
            yield from self._copy_text(scanner, lambda text: calls.write(_quoted(text)[1:-1]), own_lines, is_due)
            calls.write('"')
            return
        start = scanner.mark()
        if branches and not _takes_text(branches) and (yield from scanner.comes("{", "[")):
            with suppress(Malformed):
                yield from copy_literal(scanner, lambda _: None)  # within its strings, a tag ends nothing
        pieces = [scanner.since(start)]
        yield from self._copy_text(scanner, pieces.append, own_lines, is_due)
        calls.write(_typed("".join(pieces), branches or [{}], schemas))

    def _copy_text(self, scanner: Scanner, sink: Sink, own_lines: bool, is_due: Callable[[str], bool]) -> Reading[None]:
        """Read up to the tag that ends a value. With `own_lines`, the next key would start a line."""
        while tag := (yield from scanner.until(self._value_ends, sink)):
            may_end = not (own_lines and tag == self.tags.key_start)
            if may_end and (yield from scanner.ahead(self._read_value_end(scanner, is_due))):
                return
            yield from scanner.accept(tag)
            sink(tag)
        raise Malformed

    def _read_value_end(self, scanner: Scanner, is_due: Callable[[str], bool]) -> Reading[bool]:
        """Whether the tag that comes next ends a value."""
        tags = self.tags
        if (yield from scanner.follows(tags.value_end)):
            if (yield from scanner.follows(tags.key_start, *tags.closers, *tags.openers)):
                return True
            if (yield from scanner.ends(tags.key_start, *tags.closers, *tags.openers)):
                return True
            return (yield from self._read_key(scanner)) is not None
        # The value's own end tag may be missing.
        if (yield from scanner.comes(tags.key_start)):
            key = yield from self._read_key(scanner)
            found = key is not None and is_due(key)
        else:
            for closer in tags.closers:
                yield from scanner.follows(closer)
            found = (yield from scanner.follows(*tags.openers)) or (yield from scanner.ends(*tags.closers))
        if scanner.cut:  # there is no telling
            raise Malformed
        return found


# <tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>: Qwen3-Coder and Qwen3.5
QWEN_XML = Tagged(
    Tags(
        openers=("<tool_call>", "<function="),
        heads=("<tool_call>\n<function=", "<function="),
        name_start="<function=",
        name_end=">",
        key_start="<parameter=",
        key_end=">",
        value_start="",
        value_end="</parameter>",
        closers=("</function>", "</tool_call>"),
        padding="\n",
    )
)

# <tool_call>f\n<arg_key>x</arg_key>\n<arg_value>1</arg_value>\n</tool_call>: GLM, from 4.7 without the newlines
GLM = Tagged(
    Tags(
        openers=("<tool_call>",),
        heads=("<tool_call>",),
        name_start="",
        name_end="",
        key_start="<arg_key>",
        key_end="</arg_key>",
        value_start="<arg_value>",
        value_end="</arg_value>",
        closers=("</tool_call>",),
        padding="",
    )
)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _takes_text(branches: list[Branch]) -> bool:
    return any(has_type("", branch) for branch in branches)


def _typed(text: str, branches: list[Branch], schemas: Schemas) -> str:
    """As JSON: the value that the text spells, if the schema takes that, or else the text itself."""
    words = [word for branch in branches for word in branch.get("enum", ())]
    if text in words:
        return _quoted(text)
    with suppress(Malformed):
        spelled = as_json(text)
        value = json.loads(spelled)
        if _takes_text(branches):
            # Any quotes are the string's own, and so is a word such as "none" that merely resembles a value.
            exact = not isinstance(value, str) and _EXACT.fullmatch(text.strip()) is not None
            meant = schemas.fits(value, branches) if exact else isinstance(value, str) and value in words
        elif isinstance(value, str):  # needless quotes
            spelled = as_json(value)
            meant = schemas.fits(json.loads(spelled), branches)
        else:
            meant = value is None or any(has_type(value, branch) for branch in branches)
        if meant:
            return spelled
    return _quoted(text.strip() if text.strip() in words else text)
