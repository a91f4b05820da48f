import json
import random
import re
from functools import cache
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from canter.decoding.grammar.compiler import Grammars
from canter.errors import RequestError
from canter.text.answer import AnswerFormat, AnswerParser
from canter.text.reasoning import Reasoning
from canter.text.spellings import Spellings
from tests.api.toys import END, START, WRITTEN, toy_tokenizer

SPARE = 45  # logits past the tokenizer's end
THINK = Reasoning("<think>", "</think>")
BEGUN = Reasoning("<think>", "</think>", begun=True)


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)
    friend: "Pet | None" = None


class Walker:
    """Stands in for the engine, with a model that knows nothing."""

    def __init__(self, sentencepiece):
        self.tokenizer = toy_tokenizer(sentencepiece)
        self.spellings = Spellings(
            self.tokenizer, [marker for format, _ in WRITTEN.values() for marker in format.markers]
        )
        self.logits = len(self.tokenizer) + SPARE
        self.grammars = Grammars(self.spellings, self.logits, self.tokenizer.end_tokens)

    def allowed(self, grammar):
        mask = np.frombuffer(grammar.mask() or b"\xff" * -(-self.logits // 8), np.uint8)
        return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()

    def accepts(self, grammar, text):
        grammar = grammar.copy()
        try:
            for token in self.tokenizer.encode(text):
                grammar.advance(token)
        except RequestError:
            return False
        return self.tokenizer.token_id(END) in self.allowed(grammar)

    def wander(self, grammar, shape, rng, exits=()):
        """A random answer, steered now and then into one of `exits` so that free text ends."""
        grammar, answer, queued = grammar.copy(), AnswerParser(self.spellings, shape), []
        exits = [self.tokenizer.encode(text) for text in ('"', "]", "}", ",", END, *exits)]
        for _ in range(5000):
            allowed = self.allowed(grammar)
            if not queued and rng.random() < 0.5:
                queued = list(rng.choice(exits))
            token = queued.pop(0) if queued else None
            if token not in allowed:
                token, queued = rng.choice(allowed), []
            if token in self.tokenizer.end_tokens:
                answer.end()
                return answer.take()
            grammar.advance(token)
            answer.add(token)
        raise AssertionError("the answer never ended")


@cache
def walker(sentencepiece=False):
    return Walker(sentencepiece)


def compiled(field=None, value=None, sentencepiece=False, **shape):
    shape = AnswerFormat(constrained=field is not None, **shape)
    return walker(sentencepiece).grammars.compile(shape, field, value), shape


SCHEMAS = {
    "empty properties": {"type": "object", "properties": {}},
    "long strings": {"type": "array", "items": {"type": "string", "maxLength": 5000}, "maxItems": 3},
    "cycle": {
        "$defs": {"node": {"type": "object", "properties": {"next": {"$ref": "#"}}, "additionalProperties": False}},
        "$ref": "#/$defs/node",
    },
    "pydantic": Pet.model_json_schema(),
    "bounds": {
        "type": "object",
        "properties": {
            "né": {"type": "string", "pattern": "^[a-c]{2}é$"},
            "b": {"type": "number", "minimum": -1.5, "exclusiveMaximum": 2},
            "c": {"enum": [START, None, 7]},
            "d": {"type": "string", "format": "uuid"},
        },
        "required": ["né", "b", "c", "d"],
        "additionalProperties": False,
    },
}


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_every_finished_answer_validates(schema, sentencepiece):
    grammar, shape = compiled("json_schema", schema, sentencepiece, opens_turn=True)
    rng = random.Random(1)
    for _ in range(10):
        jsonschema.validate(json.loads(walker(sentencepiece).wander(grammar, shape, rng)[0]), schema)


def test_a_pydantic_model_is_a_schema():
    Pet.model_validate_json(walker().wander(*compiled("json_schema", Pet), random.Random(1))[0])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("regex", r" (é|a/b)\d{1,3}"),
        ("grammar", 'start: " " WORD /[0-9]{1,3}/\nWORD: "é" | "a/b"'),
        ("grammar", '# GBNF\nroot ::= " " word [0-9]{1,3}\nword ::= "é" | "a/b"\n'),
        ("grammar", '\ufeffroot ::= " " word [0-9]{1,3}\r\nword ::= "é" | "a/b"\r\n'),
        ("grammar", '\ufeffstart: " " WORD /[0-9]{1,3}/\r\nWORD: "é" | "a/b"\r\n'),
    ],
)
@pytest.mark.parametrize("reasoning", [None, THINK, BEGUN])
def test_regex_lark_and_gbnf(field, value, reasoning):
    grammar, shape = compiled(field, value, reasoning=reasoning)
    rng = random.Random(2)
    texts = {walker().wander(grammar, shape, rng, ["</think>"])[0] for _ in range(12)}
    assert len(texts) > 3 and all(re.fullmatch(" (é|a/b)[0-9]{1,3}", text) for text in texts)


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("json_schema", {"type": "array", "contains": {"type": "null"}}, "contains"),
        ("json_schema", {"properties": {"a": {"not": {"type": "null"}}}}, "not"),
        ("json_schema", {"if": {"type": "null"}, "then": False, "x-guidance": {"lenient": True}}, "if"),
        ("json_schema", {"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ("json_schema", {"type": "string", "format": "colour"}, "format"),
        ("json_schema", {"type": "dict"}, "type"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ("json_schema", {"$ref": "#/$defs/missing"}, "missing"),
        ("json_schema", {"const": {1, 2}}, "set"),
        ("json_schema", "{}", "dict"),
        ("regex", "(a", "unclosed"),
        ("regex", "(?=a)a", "look-around"),
        ("regex", "\ud800", "surrogate"),
        ("regex", 5, "string"),
        ("regex", "a\\", "backslash"),
        ("json_schema", {"$ref": "#"}, "no text can match"),
        ("json_schema", pydantic.BaseModel, "no JSON Schema"),
        ("grammar", 'main ::= "a"', "root"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "root ::= missing", "missing"),
        ("grammar", 'root ::= "a', "GBNF"),
        pytest.param("grammar", "a" * 4_000_001, "limit", id="huge"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(field, value, named):
    with pytest.raises(RequestError, match=named) as refusal:
        compiled(field, value)
    assert refusal.value.field == field and "x-guidance" not in str(refusal.value)


def test_gbnf_may_recurse_and_its_rules_may_overlap():
    overlapping, _ = compiled("grammar", 'root ::= word "ing" # start\nword ::= [a-z/"]+')
    assert walker().accepts(overlapping, "singing") and not walker().accepts(overlapping, "sings")
    recursive, _ = compiled("grammar", 'root ::= "(" root* ")"')
    assert walker().accepts(recursive, "(()())") and not walker().accepts(recursive, "(()")


@pytest.mark.parametrize(
    "lines", [["# Yes", 'root ::= "é" end', 'end ::= "!"'], ["// Yes", 'start: "é" END', 'END: "!"']]
)
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_grammar_is_read_as_editors_save_it(lines, newline):
    assert walker().accepts(compiled("grammar", "\ufeff" + newline.join(lines))[0], "é!")


def test_whitespace_is_bounded():
    grammar, _ = compiled("json_schema", {"type": "object"}, reasoning=BEGUN)
    assert walker().accepts(grammar, '</think>\n\n{"a": [1, 2]}')
    for padded in ('</think>\n\n\n{"a": 1}', '</think>{\n"a": 1}', '</think>{"a":  1}', '</think>{"a": 1}\n'):
        assert not walker().accepts(grammar, padded)


def test_the_mask_covers_spare_logits_and_every_end_token():
    tokenizer = walker().tokenizer
    allowed = walker().allowed(compiled("regex", "(?s:.*)")[0])
    assert len(tokenizer.end_tokens) == 2 and tokenizer.end_tokens <= set(allowed)
    assert max(allowed) < len(tokenizer) and tokenizer.token_id(START) not in allowed


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_guesses_on_copies_leave_no_trace(sentencepiece):
    walk, rng = walker(sentencepiece), random.Random(3)
    grammar, _ = compiled("json_schema", SCHEMAS["bounds"], sentencepiece)
    for _ in range(5):
        plain, guessing = grammar.copy(), grammar.copy()
        while not plain.complete():
            guessing.forced()
            guess = guessing.copy()
            for _ in range(rng.randrange(6)):
                guess.advance(rng.choice(walk.allowed(guess)))
            allowed = walk.allowed(plain)
            assert walk.allowed(guessing) == allowed and not guessing.complete()
            token = rng.choice(allowed)
            plain.advance(token)
            guessing.advance(token)
        assert set(walk.allowed(guessing)) == walk.tokenizer.end_tokens


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_forced_tokens_spell_the_text_that_must_come(sentencepiece):
    grammar, _ = compiled("regex", "The answer is: [0-9]", sentencepiece)
    spelled = b"".join(map(walker(sentencepiece).tokenizer.token_bytes, grammar.forced()))
    assert spelled.startswith(b"The answer is") and len(grammar.forced()) < len(spelled)


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_long_literal_is_copied_exactly_and_tokenized_a_little_at_a_time(sentencepiece, monkeypatch):
    literal = "".join(random.Random(1).choices(["The answer", " is", " ", "é", "𝄞", "\n", START], k=200))
    grammar, shape = compiled("grammar", f"start: {json.dumps(literal, ensure_ascii=False)}", sentencepiece)
    tokenizer, lengths = walker(sentencepiece).tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text))
    assert walker(sentencepiece).wander(grammar, shape, random.Random(1))[0] == literal
    assert max(lengths) < len(literal) / 2


@pytest.mark.parametrize(
    ("reasoning", "good", "bad"),
    [
        (None, ["7"], ["<think>a</think>7"]),
        (THINK, ["7", "<think>a</think>\n\n7", "\n<think></think>7"], ["a</think>7", "<think>a</think>a", "<think>a"]),
        (BEGUN, ["a</think>7", "</think>\n7"], ["7", "a</think>a</think>7"]),
    ],
)
def test_the_answer_after_reasoning_is_constrained_from_its_first_token(reasoning, good, bad):
    grammar, _ = compiled("json_schema", {"type": "integer"}, reasoning=reasoning)
    assert [text for text in good + bad if walker().accepts(grammar, text)] == good
