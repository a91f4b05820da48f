"""Reasoning is closed at its budget, and an answer follows."""

import random

import pytest

import canter
from canter.api.options import Options
from canter.api.protocol import Chat, Request
from canter.decoding.budget import ReasoningBudget
from canter.errors import RequestError
from canter.text.answer import AnswerFormat, ToolUse
from canter.text.reasoning import Reasoning
from tests.api.scripted import CHATML, HI, scripted
from tests.api.toys import FUNCTIONS, WRITTEN, joined_calls
from tests.decoding.test_grammar import BEGUN, THINK, compiled, walker

ONE_TOKEN = Reasoning("[CALL_ID]", "[ARGS]", begun=True)  # the toy vocabulary has a token for each of these


def budgeted(tokens, reasoning, inner=None, sentencepiece=False, **more):
    answer_format = AnswerFormat(reasoning=reasoning, **more)
    return ReasoningBudget.around(inner, tokens, answer_format, walker(sentencepiece).grammars.vocabulary())


def said(constraint, wanted, sentencepiece=False):
    """What a model writes that goes through the bytes of `wanted` whenever it has a choice."""
    walk, text = walker(sentencepiece), b""
    by_piece = walk.grammars.vocabulary().by_piece
    for byte in wanted.encode():
        while len(allowed := walk.allowed(constraint)) == 1 and walk.spellings[allowed[0]] != bytes([byte]):
            assert constraint.forced()[0] == allowed[0]
            constraint.advance(allowed[0])
            text += walk.spellings[allowed[0]]
        token = next(token for token in by_piece[bytes([byte])] if token in allowed)
        constraint = constraint.copy()
        constraint.advance(token)
        text += bytes([byte])
    return text.decode()


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize(
    ("reasoning", "tokens", "wanted", "expected"),
    [
        (BEGUN, 3, "abcde", "abc</think>de"),
        (BEGUN, 0, "ab", "</think>ab"),
        (ONE_TOKEN, 2, "a[bc", "a[[ARGS]bc"),
        (THINK, 2, "\n<think>abcd", "\n<think>ab</think>cd"),
        (THINK, 0, "<think>ab", "<think></think>ab"),
        (THINK, 0, "a<think>bc", "a<think>bc"),
        (BEGUN, 9, "a</think>bcdefghij", "a</think>bcdefghij"),
        (BEGUN, 5, "a</thZ", "a</think>Z"),
        (BEGUN, 2, "a𝄞b", "a𝄞</think>b"),
    ],
)
def test_the_end_tag_comes_at_the_budget(reasoning, tokens, wanted, expected, sentencepiece):
    assert said(budgeted(tokens, reasoning, None, sentencepiece), wanted, sentencepiece) == expected


def test_within_the_budget_every_logit_is_allowed():
    assert walker().allowed(budgeted(1, BEGUN))[: walker().logits] == list(range(walker().logits))


@pytest.mark.parametrize("tokens", [0, 1, 7])
def test_a_schema_or_a_call_follows(tokens):
    rng = random.Random(tokens)
    grammar, answer_format = compiled("json_schema", {"enum": ["yes"]}, reasoning=BEGUN)
    text, reasoning, _ = walker().wander(budgeted(tokens, BEGUN, grammar), answer_format, rng)
    assert text == '"yes"' and len(reasoning) <= 17 * tokens and "\ufffd" not in reasoning

    tools = ToolUse(WRITTEN["hermes"][0], FUNCTIONS, required=True, parallel=False)
    grammar, answer_format = compiled(tools=tools, reasoning=BEGUN)
    _, _, deltas = walker().wander(budgeted(tokens, BEGUN, grammar, tools=tools), answer_format, rng)
    assert len(joined_calls(deltas)) == 1


def test_a_model_that_does_not_reason_gets_no_constraint():
    llm = scripted("Hello")
    assert llm.chat(HI, reasoning_budget=0).text == "Hello"
    assert llm.prepare(Request(Chat(HI), Options(reasoning_budget=0))).constraint is None


@pytest.mark.parametrize("budget", [-1, 1.5, "8"])
def test_a_budget_is_a_count(budget):
    with pytest.raises(RequestError, match="reasoning_budget"):
        scripted().chat(HI, reasoning_budget=budget)


def test_a_real_model_gives_the_same_with_lookahead_on_and_off(real_model, tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text(CHATML.replace("{{ opening }}", "<think>\n"))
    question = [{"role": "user", "content": "Explain at length why the sky is blue."}]
    options = {"reasoning_budget": 6, "max_tokens": 16, "seed": 1}
    answers = {}
    for lookahead in ("off", "jacobi"):
        with canter.load(real_model, quantize="q8_0", chat_template=str(template), lookahead=lookahead) as llm:
            free, held = (llm.chat(question, **options, json_schema=schema) for schema in (None, {"enum": ["yes"]}))
            assert free.reasoning == held.reasoning == llm.preprocessor.tokenizer.decode(free.tokens[:6]).strip()
        assert free.text and held.text == '"yes"'
        answers[lookahead] = free.tokens, held.tokens
    assert answers["off"] == answers["jacobi"]
