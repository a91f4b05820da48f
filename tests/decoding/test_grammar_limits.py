"""Grammars that would cost llguidance too much are refused without it, and large ordinary ones are not."""

import pytest
from llguidance import gbnf_to_lark

from canter.decoding.grammar import limits
from canter.decoding.grammar.limits import check_cost
from canter.decoding.grammar.steps import steps
from canter.text.schema import json_value

RUN = "[a-f]?" * 10_000


def layers(count, body, first):
    """Terminals that each use the one before as `X`."""
    rules = [f"T{i + 1}: {body.replace('X', f'T{i}')}" for i in range(count)]
    return "\n".join([f"start: T{count}", *reversed(rules), f"T0: {first}"])


def optional_properties(count):
    """GBNF in the shape that converters from JSON Schema write."""
    rules = [
        'root ::= "{" space (' + " | ".join(f"pair{i} rest{i}" for i in range(count)) + ')? "}" space',
        *(f'pair{i} ::= "\\"name{i}\\"" space ":" space string' for i in range(count)),
        *(f'rest{i} ::= ("," space pair{i + 1})? rest{i + 1}' for i in range(count - 1)),
        f"rest{count - 1} ::= space",
        'string ::= "\\"" ([^"] | "\\\\" [bfnrt])* "\\"" space',
        'space ::= ("\\n" [ \\t]{0,20})?',
    ]
    return gbnf_to_lark.gbnf_to_lark("\n".join(rules))


COSTLY = {
    "a run late in a regex": f"start: /[bc]{{9}}{RUN}z/",
    "empty choices": f"start: /{'(a|)' * 10_000}/",
    "nested groups": f"start: /{'(' * 60}{'[ab]' * 100_000}{'c)+' * 60}/",
    "a pattern": "start: " + json_value({"items": [{"pattern": RUN}]}),
    "a pattern of properties": "start: " + json_value({"patternProperties": {RUN: {}}}),
    "many short runs": "start: " + json_value({"anyOf": [{"pattern": f"{i}{RUN[:6_000]}"} for i in range(20)]}),
    "nested terminals": layers(2_000, '(X "a")+', '"b"'),
    "a run of rules": "start: " + "x " * 12_000 + '\nx: "a"?',
    "choices in a rule": "start: " + "x | " * 21_000 + 'x\nx: "a"',
    "an inline grammar": "start: (%lark {" + layers(15, "X X", '"a"?') + "})",
}
ORDINARY = {
    "counted repeats": "start: /a{0,16000}(b?){1000}/",
    "a dense regex": f"start: /{'(a?)' * 1_500}/",
    "a list of words": f"start: /({'|'.join(f'word{i}' for i in range(50_000))})s?/",
    "words in Lark": "start: WORD (/ +/ WORD)*\nWORD: " + " | ".join(f'"word{i}" "s"?' for i in range(3_000)),
    "one pattern in many places": "start: " + json_value({"prefixItems": [{"pattern": RUN[:6_000]}] * 100}),
    "marks in text": "start: " + json_value({"description": RUN}) + f' "{RUN}" # {RUN}',
    "a chain of terminals": layers(3_000, '"a" X', '"b"'),
    "optional properties": optional_properties(200),
}


@pytest.mark.parametrize("lark", COSTLY.values(), ids=COSTLY)
def test_costly_shapes_are_over_the_limit(lark):
    assert steps(lark) > limits._MAX_STEPS


@pytest.mark.parametrize("lark", ORDINARY.values(), ids=ORDINARY)
def test_large_ordinary_shapes_are_within_the_limit(lark):
    assert steps(lark) <= limits._MAX_STEPS


@pytest.mark.parametrize(
    "optional", ['"a"?', '"a"*', '"a"{0,2}', '"a"{,2}', '"a" ~ 0..2', '["a"]', '"a"\n  | ""', '~"a"', "/a|/"]
)
def test_a_short_grammar_cannot_double_its_way_to_a_long_run(optional):
    with pytest.raises(ValueError, match="50,000,000 steps"):
        check_cost([layers(15, "X X", optional)])
    check_cost([layers(15, "X X", '"a"+')])


def test_compiling_is_stopped_at_its_time_limit(monkeypatch):
    monkeypatch.setattr(limits, "_MAX_SECONDS", 0.1)
    with pytest.raises(ValueError, match=r"limit of 0\.1 seconds"):
        check_cost(["start: " + json_value({"patternProperties": {f"^p{i}$": {} for i in range(1_000)}})])
