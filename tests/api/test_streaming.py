import _thread
import asyncio
import threading

import pytest

import canter
from canter.api.options import Options
from canter.api.protocol import Completion, Request
from tests.api.scripted import CHATML, HI, lockstep, one_by_one, scripted
from tests.api.toys import START, toy_tokenizer

THINKING = {"chat_template_kwargs": {"opening": "<think>\n"}}
REASONER = CHATML + "{# <think> #}"


def texts(*steps, **options):
    chunks = lockstep(scripted(*steps, paced=True), "Hi", **options)
    return [chunk.text for chunk in chunks], chunks[-1].finish_reason, chunks[-1].stop


def test_a_character_that_spans_tokens_is_held_until_whole():
    assert texts(*one_by_one("🙂")) == (["", "", "", "🙂", ""], "stop", None)


def test_a_stop_inside_one_token_cuts_at_the_match():
    tokenizer = toy_tokenizer()
    token = max(tokenizer.encode("Hello world"), key=lambda token: len(tokenizer.token_bytes(token)))
    text = tokenizer.decode([token])
    assert len(text) > 3 and texts([token], "more", stop=text[1:3]) == ([text[0]], "stop", text[1:3])


def test_no_prefix_of_a_stop_is_streamed():
    assert texts("a E", "N", "d E", "N", "D b", stop="END") == (["a ", "", "ENd ", "", ""], "stop", "END")


def test_held_text_is_sent_at_max_tokens():
    assert texts("#", "~", "^", stop="~^!", max_tokens=3) == (["#", "", "~^"], "length", None)


@pytest.mark.parametrize("stop", [["abcd", "bc"], ["bc", "abcd"], ["de", "bc"]])
def test_of_two_stops_in_one_step_the_first_completed_wins(stop):
    assert texts("abcde", stop=stop) == (["a"], "stop", "bc")


def test_stops_apply_to_the_answer_and_not_to_reasoning():
    result = scripted("One. Two.</think>Three. Four", template=REASONER).chat(HI, stop=".", **THINKING)
    assert (result.reasoning, result.text, result.finish_reason) == ("One. Two.", "Three", "stop")


def test_a_control_token_can_be_a_stop():
    assert texts(f"a{START}b", stop=START) == (["a"], "stop", START)


def test_a_slow_reader_holds_up_nobody_and_gets_the_backlog_as_one_chunk():
    llm = scripted("a", "b", "c", "d", paced=True)
    stream = llm.stream("Hi")
    llm.engine.allow()
    assert next(stream).text == "a"
    llm.engine.allow(3)
    llm.engine.threads[0].join()
    [chunk] = stream
    assert (chunk.text, len(chunk.tokens), chunk.finish_reason) == ("bcd", 3, "stop")


def test_a_paced_reader_rests_between_chunks_but_not_past_the_end(monkeypatch):
    monkeypatch.setattr("canter.api.running._REST_SHARE", 1e12)
    monkeypatch.setattr("canter.api.running._REST_SECONDS", 60)
    llm = scripted("a", "b", "c", "d", paced=True)

    async def main():
        chunks = llm.chunks(llm.prepare(Request(Completion("Hi"))), paced=True)
        llm.engine.allow()
        assert (await anext(chunks)).text == "a"
        rest = asyncio.ensure_future(anext(chunks))
        llm.engine.allow(2)
        assert not (await asyncio.wait([rest], timeout=0.05))[0]
        llm.engine.allow()
        last = await asyncio.wait_for(rest, 10)
        assert (last.text, last.finish_reason) == ("bcd", "stop")

    asyncio.run(main())


def test_samples_have_their_own_indices_and_are_one_chunk_each_unless_streamed():
    async def collect():
        llm = scripted("a", "b")
        prepared = llm.prepare(Request(Completion("Hi"), Options(), n=3))
        return sorted([(chunk.index, chunk.text) async for chunk in llm.chunks(prepared, stream=False)])

    assert asyncio.run(collect()) == [(0, "ab"), (1, "ab"), (2, "ab")]


def test_text_before_an_error_is_delivered():
    stream, text = scripted("a", "b", canter.ModelError("NaN")).stream("Hi"), ""
    with pytest.raises(canter.ModelError, match="NaN"):
        for chunk in stream:
            text += chunk.text
    assert text == "ab"


def test_abandoning_a_stream_cancels_its_job():
    llm = scripted("a", "b", paced=True)
    llm.engine.allow()
    for _ in llm.stream("Hi"):
        break
    assert llm.engine.cancelled == llm.engine.sequences != []


def test_ctrl_c_cancels_every_job():
    llm = scripted("a", paced=True)
    submit = llm.engine.submit
    llm.engine.submit = lambda jobs: (submit(jobs), threading.Timer(0.02, _thread.interrupt_main).start())
    with pytest.raises(KeyboardInterrupt):
        llm.generate_many(["a", "b"])
    assert len(llm.engine.cancelled) == 2


def test_cancelling_a_task_cancels_its_job():
    llm = scripted("a", "b", paced=True)

    async def main():
        stream = llm.astream(HI)
        llm.engine.allow()
        assert (await anext(stream)).text == "a"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        assert llm.engine.cancelled == llm.engine.sequences

    asyncio.run(main())


def test_closing_the_model_fails_a_running_call():
    with scripted("a", "b", paced=True) as llm:
        stream = llm.stream("Hi")
        llm.engine.allow()
        next(stream)
    with pytest.raises(canter.CanterError, match="closed"):
        next(stream)
