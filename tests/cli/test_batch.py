"""`canter batch`, and the commands that take adapters."""

import json

import pytest

import canter
from canter.cli.terminal import harmless
from tests.models.test_adapters import BOTH
from tests.tiny import MODELS

MODEL = MODELS["llama"]
GREEDY = {"max_tokens": 6, "temperature": 0}


def conversation(text):
    return [{"role": "user", "content": text}]


def line(custom_id, url="/v1/chat/completions", **body):
    body = {"model": "any", "messages": conversation(custom_id)} | GREEDY | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False).encode()


def results_in(path):
    return [json.loads(each) for each in path.read_bytes().splitlines()]


def text_of(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def llm():
    with canter.load(MODEL, adapters=BOTH) as loaded:
        yield loaded


@pytest.fixture
def job(canter_command, tmp_path):
    def run(lines, *flags):
        (tmp_path / "in.jsonl").write_bytes(b"\r\n".join(lines))
        return canter_command("batch", MODEL, tmp_path / "in.jsonl", "--output", run.output, *flags)

    run.output = tmp_path / "out.jsonl"
    return run


def test_chat_many_gives_each_conversation_its_own_answer_in_order(llm):
    conversations = [conversation(text) for text in ("One", "Two, a longer one", "Three")]
    together = llm.chat_many(iter(conversations), adapter="every", **GREEDY)
    assert [each.tokens for each in together] == [
        llm.chat(each, adapter="every", **GREEDY).tokens for each in conversations
    ]
    assert llm.chat_many([]) == []
    with pytest.raises(canter.RequestError, match=r"^conversations\[1\]: "):
        llm.chat_many([conversations[0], [{"role": "nobody", "content": "Hi"}]])
    with pytest.raises(canter.RequestError, match=r"^conversations\[0\]: "):
        llm.chat_many(conversations[0])


def test_a_bad_line_fails_alone(job, llm):
    bad = {
        b'{"custom_id": "cut': "not JSON",
        b'{"custom_id": "caf\xe9"}': "not JSON in UTF-8",
        b"[" * 100_000: "not JSON",
        b"[]": "a JSON object",
        b'{"custom_id": 7}': "custom_id must be a string",
        line("é\u2028"): "also that of line 1",
        line("url", "/api/pull"): "url must be one of",
        line("streamed", stream=True): "stream",
        line("streamed too", extra_params={"stream": "yes"}): "stream",
        line("hot", temperature=-1): "temperature",
        line("long", messages=conversation("x " * 2000)): "too long",
    }
    good = [line("completion", "/v1/completions", prompt="Hi"), line("response", "/v1/responses", input="Hi")]
    outcome = job([b"\xef\xbb\xbf" + line("é\u2028"), b" ", *bad, *good], "--concurrency", 1)
    first, *failures, completion, response = results_in(job.output)
    assert (outcome.status, outcome.out, outcome.err) == (0, "", "3 answered and 11 failed\n")
    assert (first["error"], text_of(first)) == (None, llm.chat(conversation("é\u2028"), **GREEDY).text)
    assert all(cause in each["error"]["message"] for cause, each in zip(bad.values(), failures, strict=True))
    assert failures[0]["error"]["message"].startswith("line 3: ") and failures[0]["response"] is None
    assert (failures[-1]["custom_id"], failures[-1]["response"]["status_code"]) == ("long", 400)
    assert completion["response"]["body"]["choices"][0]["text"] == llm.generate("Hi", **GREEDY).text
    assert response["response"]["body"]["object"] == "response"


@pytest.mark.parametrize("cut", [0, 5, 90, -1])
def test_a_second_run_does_only_what_is_left(job, cut):
    lines = [b"nonsense", b"nonsense", *map(line, "abcd")]
    job(lines)
    whole = job.output.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(b"".join(whole[:3]) + whole[3][:cut])
    kept = 4 if cut == -1 else 3
    assert job(lines).err == f"4 answered and 2 failed, {kept} of them in earlier runs\n"
    assert (finished := job.output.read_bytes()).startswith(b"".join(whole[:kept]))
    texts = {each["custom_id"]: text_of(each) for each in map(json.loads, whole[2:])}
    assert sorted((each["custom_id"], text_of(each)) for each in results_in(job.output)[2:]) == sorted(texts.items())
    assert job(lines).status == 0 and job.output.read_bytes() == finished


def test_a_mended_line_and_a_passing_failure_are_tried_again(job):
    job([line("a", temperature=-1), line("b")], "--concurrency", 1)
    job.output.write_bytes(job.output.read_bytes().replace(b'"status_code": 200', b'"status_code": 503'))
    assert job([line("a"), line("b")]).err == "2 answered and 0 failed\n"
    assert [each["response"]["status_code"] for each in results_in(job.output)] == [200, 200]


def test_an_output_that_belongs_to_something_else_is_left_alone(job):
    job([line("a")])
    for contents, cause in (job.output.read_bytes(), "another request"), (line("a"), "not a batch result"):
        job.output.write_bytes(contents)
        outcome = job([line("a", seed=1)])
        assert outcome.status == 1 and cause in outcome.err and job.output.read_bytes() == contents


def test_a_request_picks_an_adapter(job, llm):
    fields = {"every": "model", "patterns": "adapter"}
    lines = [line(name, messages=conversation("Hi"), **{field: name}) for name, field in fields.items()]
    job(lines, *(f"--adapter={name}={path}" for name, path in BOTH.items()))
    expected = {name: llm.chat(conversation("Hi"), adapter=name, **GREEDY).text for name in BOTH}
    assert {each["custom_id"]: text_of(each) for each in results_in(job.output)} == expected


def test_run_applies_the_one_adapter_that_it_is_given(canter_command, llm):
    arguments = "run", MODEL, "Hi", "--max-tokens", 6, "--temperature", 0, "--adapter", BOTH["every"]
    expected = llm.chat(conversation("Hi"), adapter="every", **GREEDY).text
    assert expected != llm.chat(conversation("Hi"), **GREEDY).text
    assert canter_command(*arguments).out.strip() == harmless(expected).strip()
    assert "takes one --adapter" in canter_command(*arguments, "--adapter", BOTH["patterns"]).err
