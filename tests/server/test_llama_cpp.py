"""llama.cpp's own routes, `--system` and `--truncate`."""

import httpx
import pytest

import canter
from canter.api.protocol import Chat, Completion, Request
from canter.text.tokenizer import Tokenizer
from tests.server.harness import BODIES, HI, Scripted, events, running, say
from tests.tiny import GGUFS


def test_a_completion_has_llama_cpps_fields_whole_or_streamed(http, backend):
    body = {"prompt": "Four", "n_predict": 20, "n_probs": 2, "logit_bias": [[7, False], [8, 1.5]], "id_slot": -1}
    reply = http.post("/completion", json=body).json()
    assert (reply["content"], reply["stop"], reply["stop_type"], reply["tokens"]) == ("Hello there", True, "eos", [])
    assert (reply["tokens_evaluated"], reply["timings"]["prompt_n"], reply["timings"]["predicted_n"]) == (4, 2, 11)
    assert reply["completion_probabilities"][0]["token"] == "H"
    assert backend.requests[0].options == {"max_tokens": 20, "logprobs": 2, "logit_bias": {7: -1e12, 8: 1.5}}
    *pieces, last = events(http.post("/completion", json={"prompt": [1, 2], "stream": True}).text)
    assert "".join(piece["content"] for piece in pieces) == "Hello there" and last["stop"] and not pieces[0]["stop"]
    assert "mirostat" in http.post("/completion", json=body | {"mirostat": 2}).text


def test_infill_takes_what_an_editor_sends(http, backend):
    backend.script = [say("x\n    y\n\n  z\nw")]
    body = {"input_prefix": "def f():\n", "prompt": "    ", "input_suffix": "", "n_indent": 4, "t_max_predict_ms": 500}
    body |= {"input_extra": [{"filename": "a.py", "text": "A"}], "samplers": ["top_k", "top_p", "infill"]}
    assert http.post("/infill", json=body).json()["content"] == "x\n    y\n\n  "
    assert backend.requests[0].input == Completion("def f():\n    ", "", files=[("a.py", "A")])


@pytest.mark.parametrize(
    ("known", "listing"),
    [
        ([], "A\n\n"),
        (["<|file_sep|>", "<|repo_name|>"], "<|repo_name|>project\n<|file_sep|>a.py\nA<|file_sep|>current\n"),
    ],
)
def test_other_files_come_before_the_gap(known, listing, monkeypatch):
    tokenizer = canter.load_tokenizer(GGUFS["llama"])
    tokenizer.fill_in_middle = (10, 11, 12)
    monkeypatch.setattr(Tokenizer, "token_id", lambda self, name: 0 if name in known else None)
    gap = [10, *tokenizer.encode("p"), 11, 12]
    assert tokenizer.encode_gap("p", "", files=[("a.py", "A")]) == tokenizer.with_bos(tokenizer.encode(listing) + gap)


def test_props_describe_the_model(http):
    props = http.get("/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["chat_template"]) == (4096, "{{ messages }}")


def test_an_applied_template_completes_as_the_chat_does():
    options = {"max_tokens": 8, "seed": 3}
    with canter.load(GGUFS["llama"], threads=1) as llm, running(llm, system="Be brief.") as address:
        prompt = httpx.post(f"{address}/apply-template", json={"messages": HI}).json()["prompt"]
        reply = httpx.post(f"{address}/completion", json={"prompt": prompt, "return_tokens": True} | options).json()
        chat = [{"role": "system", "content": "Be brief."}, *HI]
        assert llm.tokenize(prompt, add_special=True) == list(llm.prepare(Request(Chat(chat))).prompt)
        assert reply["tokens"] == llm.chat(chat, **options).tokens
        refusal = httpx.post(f"{address}/infill", json={"input_prefix": "a", "input_suffix": ""})
    assert refusal.status_code == 400 and "fill-in-the-middle" in refusal.text


def test_the_servers_system_message_is_for_chats_that_have_none():
    with running(backend := Scripted(), system="Ours") as address:
        for path, body in BODIES.items():
            httpx.post(address + path, json=body)
            given = backend.requests[-1].input
            assert path == "/v1/completions" or given.messages[0] == {"role": "system", "content": "Ours"}
        httpx.post(f"{address}/api/generate", json={"prompt": "Hi", "system": "Theirs"})
    assert [message["content"] for message in backend.requests[-1].input.messages] == ["Theirs", "Hi"]


def test_truncate_drops_the_fewest_whole_turns_that_leave_room_to_answer(http):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turns = [
        [
            {"role": "user", "content": str(turn) * 1000},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "ok", "tool_call_id": "1"},
        ]
        for turn in range(6)
    ]
    body = {"messages": [{"role": "system", "content": "S"}, *(message for turn in turns for message in turn)]}
    assert http.post("/v1/chat/completions", json=body).status_code == 400
    with running(backend := Scripted(), truncate=True) as address:
        for more, kept in (({"max_tokens": 8}, ["3", "4", "5"]), ({}, ["4", "5"])):
            assert httpx.post(f"{address}/v1/chat/completions", json=body | more).status_code == 200
            system, *rest = backend.requests[-1].input.messages
            assert system["content"] == "S" and [message["content"][0] for message in rest[::3]] == kept
        too_long = {"messages": [*body["messages"], {"role": "user", "content": "x" * 5000}]}
        assert "prompt is too long" in httpx.post(f"{address}/v1/chat/completions", json=too_long).text
