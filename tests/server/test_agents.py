"""Requests in the shapes that Codex and Claude Code send, and tools of every kind."""

import json

import openai
import pytest

from canter.api.protocol import Chunk, ToolCallDelta
from canter.errors import ContextLengthError
from tests.api.scripted import one_by_one, scripted
from tests.server.harness import BODIES, CITY, HI, WEATHER, Scripted, events, running, say

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GRAMMAR = 'start: "edit " /.+/'
EDIT = {
    "type": "custom",
    "name": "edit",
    "description": "Changes a file.",
    "format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR},
}
CHAT_EDIT = {
    "type": "custom",
    "custom": {"name": "edit", "format": {"type": "grammar", "grammar": {"syntax": "lark", "definition": GRAMMAR}}},
}
TEXT = 'edit "a.txt"\nKöln'


def function(name):
    return {"type": "function", "name": name, "strict": False, "parameters": CITY}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All about {name}.", "tools": list(tools)}


def said(role, text):
    return {"type": "message", "id": "msg_1", "role": role, "content": [{"type": "input_text", "text": text}]}


def calling(name, arguments):
    """A call that comes in two pieces."""
    text = json.dumps(arguments)
    pieces = [ToolCallDelta(0, "call_a", name, text[:14]), ToolCallDelta(0, arguments=text[14:])]
    return [Chunk(tool_calls=pieces[:1]), 0.01, Chunk(tool_calls=pieces[1:]), Chunk(finish_reason="tool_calls")]


def offered(backend):
    return {tool["function"]["name"]: tool["function"] for tool in backend.requests[-1].input.tools}


def outputs(http, body):
    """The output items of a whole response, once the streamed one has proved the same."""
    seen = events(http.post(RESPONSES, json=body | {"stream": True}).text)
    streamed = [event["item"] for event in seen if event["type"] == "response.output_item.done"]
    whole = http.post(RESPONSES, json=body).json()["output"]
    assert [item | {"id": ""} for item in streamed] == [item | {"id": ""} for item in whole]
    return whole


CODEX = {
    "model": "any",
    "input": [
        {
            "type": "additional_tools",
            "id": "at_1",
            "role": "developer",
            "tools": [namespace("functions", EDIT, function("wait")), namespace("clock", function("wait"))],
        },
        said("developer", "Work carefully."),
        said("user", "Mend the file."),
    ],
    "tools": [function("run"), namespace("goals", function("get_goal")), {"type": "web_search"}],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "low", "summary": "auto", "context": "all_turns"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread",
    "text": {"verbosity": "low"},
    "client_metadata": {"turn_id": "turn"},
}


def test_the_model_is_offered_all_of_codexs_tools_but_the_hosted(http, backend):
    assert http.post(RESPONSES, json=CODEX).status_code == 200
    tools = offered(backend)
    assert list(tools) == ["run", "get_goal", "edit", "functions.wait", "clock.wait"]
    assert "All about goals." in tools["get_goal"]["description"]
    assert GRAMMAR in tools["edit"]["parameters"]["properties"]["input"]["description"]
    assert [message["role"] for message in backend.requests[0].input.messages] == ["developer", "user"]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("run", {"city": "Oslo"}, {"type": "function_call", "name": "run", "arguments": '{"city": "Oslo"}'}),
        ("get_goal", {"city": "Oslo"}, {"type": "function_call", "namespace": "goals", "name": "get_goal"}),
        ("clock.wait", {"city": "Oslo"}, {"type": "function_call", "namespace": "clock", "name": "wait"}),
        (
            "edit",
            {"input": TEXT},
            {"type": "custom_tool_call", "namespace": "functions", "name": "edit", "input": TEXT},
        ),
    ],
)
def test_a_call_goes_out_as_its_tool_was_offered_and_comes_back_as_it_was_made(
    http, backend, name, arguments, expected
):
    backend.script = calling(name, arguments)
    (item,) = outputs(http, CODEX)
    assert item.items() >= expected.items() and ("namespace" in item) == ("namespace" in expected)
    result = {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "Done"}
    http.post(RESPONSES, json=CODEX | {"input": [*CODEX["input"], item, result]})
    *_, assistant, tool = backend.requests[-1].input.messages
    made = assistant["tool_calls"][0]["function"]
    assert made["name"] == name and made["arguments"] in (arguments, json.dumps(arguments))
    assert tool == {"role": "tool", "tool_call_id": "call_a", "content": "Done"}


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"input": "a\\nb', "a\nb"),
        ('{"a": "1", "b": "2"}', '{"a": "1", "b": "2"}'),
        ("{}", ""),
    ],
    ids=["misnamed", "cut off", "several", "none"],
)
def test_a_custom_tool_gets_whatever_the_model_wrote(http, backend, arguments, text):
    backend.script = [Chunk(tool_calls=[ToolCallDelta(0, "call_a", "edit", arguments)])]
    assert outputs(http, {"input": "Hi", "tools": [EDIT]})[0]["input"] == text


def test_a_custom_tools_events_fit_the_specification(http, backend, conforms):
    backend.script = calling("edit", {"input": TEXT})
    seen = events(
        http.post(RESPONSES, json=CODEX | {"stream": True, "tools": [*CODEX["tools"], EDIT | {"name": "b"}]}).text
    )
    for event in seen:
        conforms(event, "ResponseStreamEvent")
    assert [event["delta"] for event in seen if event["type"].endswith(".delta")] == [TEXT]
    backend.script = calling("edit", {"input": TEXT})
    conforms(http.post(CHAT, json={"messages": HI, "tools": [CHAT_EDIT]}).json(), "CreateChatCompletionResponse")


@pytest.mark.parametrize(("text", "allowed"), [("12", True), ("ab", True), ("12ab", False)])
def test_a_model_is_held_to_a_custom_tools_regex(text, allowed):
    llm = scripted(*one_by_one(f'<tool_call>\n{{"name": "edit", "arguments": {{"input": "{text}"}}}}\n</tool_call>'))
    llm.info = Scripted.info
    tool = EDIT | {"format": {"type": "grammar", "syntax": "regex", "definition": r"\d+|ab"}}
    with running(llm) as address, openai.OpenAI(base_url=f"{address}/v1", api_key="unused") as client:
        if allowed:
            assert client.responses.create(model="m", input="Hi", tools=[tool]).output[0].input == text
        else:
            with pytest.raises(openai.BadRequestError, match="cannot be enforced"):  # the script ignores the mask
                client.responses.create(model="m", input="Hi", tools=[tool])


def test_custom_tools_work_in_chat_completions(http, backend):
    backend.script = calling("edit", {"input": TEXT})
    body = {"messages": HI, "tools": [CHAT_EDIT], "tool_choice": {"type": "custom", "custom": {"name": "edit"}}}
    call = {"id": "call_a", "type": "custom", "custom": {"name": "edit", "input": TEXT}}
    message = http.post(CHAT, json=body).json()["choices"][0]["message"]
    deltas = [event["choices"][0]["delta"] for event in events(http.post(CHAT, json=body | {"stream": True}).text)]
    assert message["tool_calls"] == [call]
    assert [each for delta in deltas for each in delta.get("tool_calls", ())] == [{"index": 0} | call]
    http.post(CHAT, json=body | {"messages": [*HI, message]})
    chat = backend.requests[-1].input
    assert chat.messages[1]["tool_calls"][0]["function"] == {"name": "edit", "arguments": {"input": TEXT}}
    assert chat.tool_choice == {"type": "function", "function": {"name": "edit"}}
    assert GRAMMAR in offered(backend)["edit"]["parameters"]["properties"]["input"]["description"]


def test_a_choice_can_name_any_kind_of_tool(http, backend):
    http.post(RESPONSES, json=CODEX | {"tool_choice": {"type": "function", "namespace": "clock", "name": "wait"}})
    assert backend.requests[0].input.tool_choice["function"]["name"] == "clock.wait"
    allowed = [{"type": "custom", "name": "edit"}, {"type": "namespace", "name": "goals"}, {"type": "web_search"}]
    http.post(RESPONSES, json=CODEX | {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": allowed}})
    assert list(offered(backend)) == ["get_goal", "edit"]


def test_a_client_can_search_for_tools(http, backend):
    search = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": CITY}
    backend.script = calling("tool_search", {"city": "Oslo"})
    (item,) = outputs(http, {"input": HI, "tools": [search]})
    assert (item["type"], item["execution"], item["arguments"]) == ("tool_search_call", "client", {"city": "Oslo"})
    found = {"type": "tool_search_output", "call_id": "call_a", "tools": [namespace("maps", function("route"))]}
    http.post(RESPONSES, json={"input": [*HI, item, found], "tools": [search]})
    assert list(offered(backend)) == ["tool_search", "route"]
    assert backend.requests[-1].input.messages[-1]["content"] == "Tools found: route"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"tools": [{"type": "web_search"}], "web_search_options": {}, "verbosity": "low"}),
        (RESPONSES, {"tools": [{"type": "mcp", "server_label": "a"}, {"type": "tool_search"}, {"type": "novel"}]}),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 8}]}),
        ("/api/chat", {"tools": [{"type": "web_search"}]}),
    ],
)
def test_hosted_tools_are_left_out(http, backend, path, fields):
    assert http.post(path, json=BODIES[path] | fields).status_code == 200
    assert offered(backend) == {}


def test_a_response_shows_life_with_real_events():
    with (
        running(Scripted([0.3, say("Late")]), keep_alive_seconds=0.02) as address,
        openai.OpenAI(base_url=f"{address}/v1", api_key="unused") as client,
        client.responses.stream(model="m", input="Hi") as stream,
    ):
        seen = list(stream)
    assert [event.type for event in seen].count("response.in_progress") > 1
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert seen[-1].response.output_text == "Late"


def test_codex_finds_a_version_of_ollama_that_has_responses(http):
    assert tuple(map(int, http.get("/api/version").json()["version"].split("."))) >= (0, 13, 4)


def test_a_response_that_overflows_in_mid_stream_has_the_code(http, backend):
    backend.script = [say("Once"), ContextLengthError("no room")]
    last = events(http.post(RESPONSES, json={"input": "Hi", "stream": True}).text)[-1]
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def claude_code(billing, question):
    cached = {"cache_control": {"type": "ephemeral"}}
    return {
        "model": "any",
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{billing}; cc_entrypoint=cli;"},
            {"type": "text", "text": "Work carefully."} | cached,
        ],
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": question}]},
            {"role": "system", "content": "The folder is empty.", "output_config": {"effort": "high"}},
        ],
        "tools": [
            {"name": "get_weather", "description": WEATHER["description"], "input_schema": CITY},
            {"name": "later", "input_schema": CITY, "defer_loading": True},
        ],
        "metadata": {"user_id": question},
        "max_tokens": 128_000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "medium"},
        "stream": True,
    }


def test_claude_codes_conversations_share_all_before_the_question(http, backend):
    for billing, question in (("56f", "One?"), ("a07", "Two?")):
        assert http.post(f"{MESSAGES}?beta=true", json=claude_code(billing, question)).status_code == 200
    first, second = (request.input for request in backend.requests)
    assert (
        first.messages[0]
        == second.messages[0]
        == {"role": "system", "content": [{"type": "text", "text": "Work carefully."}]}
    )
    assert first.tools == second.tools and list(offered(backend)) == ["get_weather", "later"]
    assert (first.reasoning, first.chat_template_kwargs) == (True, {"reasoning_effort": "high"})


@pytest.mark.parametrize(("rest", "kept"), [("\n\nBe brief.", [{"role": "system", "content": "Be brief."}]), ("", [])])
def test_the_billing_line_is_left_out_when_a_proxy_passes_it_on(http, backend, rest, kept):
    line = "x-anthropic-billing-header: cch=1a2b3;"
    quoted = {"role": "user", "content": line}
    http.post(CHAT, json={"messages": [{"role": "system", "content": line + rest}, quoted]})
    assert backend.requests[0].input.messages == [*kept, quoted]


def test_a_conversation_can_change_its_tools_and_instructions(http, backend):
    body = claude_code("56f", "One?")
    new = {"name": "new", "input_schema": CITY, "input_examples": [{"city": "Oslo"}]}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": new}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "later"}},
    ]
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    body["messages"] = [*HI, passing, {"role": "system", "content": changes}, *HI, passing | {"content": "Rest."}]
    http.post(MESSAGES, json=body)
    assert list(offered(backend)) == ["get_weather", "new"]
    assert '{"city":"Oslo"}' in offered(backend)["new"]["description"]
    assert [message["content"] for message in backend.requests[0].input.messages[1:]] == ["Hi", "Hi", "Rest."]
