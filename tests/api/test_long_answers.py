"""A long answer that does not stream."""

from canter.api.protocol import Completion, Request
from tests.api.scripted import one_by_one, scripted

TEXT = "Grüße " * 100


def test_it_is_handed_over_as_it_grows():
    llm = scripted(*one_by_one(TEXT), paced=True)
    llm.engine.allow(300)
    with llm:
        first = next(llm.blocking_chunks(llm.prepare(Request(Completion("Hi"))), stream=False))
    assert len(first.tokens) == 256 and TEXT.startswith(first.text) and first.finish_reason is None


def test_its_result_is_whole():
    result = scripted(*one_by_one(TEXT)).generate("Hi")
    assert (result.text, [[token] for token in result.tokens]) == (TEXT, one_by_one(TEXT))
