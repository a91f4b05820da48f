"""Nothing in a conversation's history makes it unanswerable, and the model is told of what it cannot read."""

import httpx
import pytest

from tests.api.scripted import scripted
from tests.server.harness import BODIES, HI, Scripted, running

CHAT, RESPONSES, MESSAGES, OLLAMA = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
DATA = "QUJDREVGRw=="
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
IMAGE_URL = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}}
INPUT_IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{DATA}"}
NOTE = "The image here was left out"
ANSWERED = [*HI, {"role": "assistant", "content": "Hello"}]


@pytest.fixture(scope="module")
def prompt_of():
    """What the model reads of a conversation, through a real template."""
    llm = scripted("Yes")
    llm.info = Scripted.info
    with running(llm) as address, httpx.Client(base_url=address, trust_env=False) as client:

        def ask(path, conversation, **fields):
            reply = client.post(path, json=BODIES[path] | {"input": conversation, "messages": conversation} | fields)
            assert reply.status_code == 200, reply.text
            return llm.detokenize(llm.engine.jobs[-1].prompt)

        yield ask


def user(*parts):
    return {"role": "user", "content": list(parts)}


def tool_turn(*blocks, **fields):
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": list(blocks), **fields}
    return [{"role": "assistant", "content": [use]}, user(result)]


PICTURES = [
    (CHAT, user(IMAGE_URL)),
    (RESPONSES, user(INPUT_IMAGE)),
    (MESSAGES, user(IMAGE)),
    (OLLAMA, {"role": "user", "content": "Look.", "images": [DATA]}),
]


@pytest.mark.parametrize(("path", "picture"), PICTURES)
def test_a_picture_is_a_note_in_any_conversation(prompt_of, path, picture):
    for conversation in ([*ANSWERED, picture], [picture, *HI]):
        prompt = prompt_of(path, conversation)
        assert NOTE in prompt and DATA not in prompt


def test_an_agents_first_message_may_have_a_picture(prompt_of):
    """Claude Code would join the next message to a refused one."""
    assert NOTE in prompt_of(MESSAGES, [user(IMAGE)], tools=[{"name": "look", "input_schema": {"type": "object"}}])


@pytest.mark.parametrize(("path", "picture"), PICTURES)
def test_a_lone_question_about_a_picture_is_refused(http, path, picture):
    reply = http.post(path, json=BODIES[path] | {"input": [picture], "messages": [picture]})
    assert reply.status_code == 400 and "'image' cannot be read" in reply.text


@pytest.mark.parametrize(
    ("path", "history", "words"),
    [
        (MESSAGES, tool_turn(IMAGE), NOTE),
        (MESSAGES, tool_turn(IMAGE, is_error=True), "Error: "),
        (MESSAGES, tool_turn({"type": "tool_reference", "tool_name": "sail"}), "The tool sail is available"),
        (MESSAGES, tool_turn(IMAGE | {"type": "document", "title": "Plan"}), "The document here was left out"),
        (MESSAGES, tool_turn({"type": "document", "source": {"type": "text", "data": "Go west"}}), "Go west"),
        (MESSAGES, tool_turn({"type": "document", "source": {"type": "content", "content": [IMAGE]}}), NOTE),
        (MESSAGES, tool_turn({"type": "search_result", "content": [{"type": "text", "text": "Go west"}]}), "Go west"),
        (MESSAGES, [user({"type": "compaction", "content": "We went west"})], "We went west"),
        (MESSAGES, [user({"type": "novel", "content": {"depth": 3}})], "The novel here was left out"),
        (
            MESSAGES,
            [
                {
                    "role": "assistant",
                    "content": [
                        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "west"}},
                        {
                            "type": "web_search_tool_result",
                            "tool_use_id": "s",
                            "content": [
                                {"type": "web_search_result", "title": "Going west", "encrypted_content": DATA}
                            ],
                        },
                    ],
                }
            ],
            "Going west",
        ),
        (RESPONSES, [{"type": "function_call_output", "call_id": "a", "output": [INPUT_IMAGE]}], NOTE),
        (RESPONSES, [{"type": "custom_tool_call_output", "call_id": "a", "output": [INPUT_IMAGE]}], NOTE),
        (RESPONSES, [{"type": "web_search_call", "status": "completed"}], "The web search call here was left out"),
        (RESPONSES, [{"type": "local_shell_call_output", "output": "Go west"}], "Go west"),
        (RESPONSES, [{"type": "compaction", "encrypted_content": DATA}], "The compaction here was left out"),
        (RESPONSES, [{"type": "agent_message", "content": [{"type": "input_text", "text": "Go west"}]}], "Go west"),
        (CHAT, [{"role": "tool", "tool_call_id": "a", "content": [IMAGE_URL]}], NOTE),
        (CHAT, [user({"type": "file", "file": {"file_data": DATA}})], "The file here was left out"),
        (CHAT, [{"role": "assistant", "audio": {"id": "a"}}], "The audio here was left out"),
        (CHAT, [{"role": "assistant", "refusal": "I would rather not"}], "I would rather not"),
        (
            CHAT,
            [{"role": "assistant", "function_call": {"name": "sail"}}, {"role": "function", "name": "sail"}],
            "sail",
        ),
        (OLLAMA, [{"role": "Tool", "images": [DATA]}], NOTE),
    ],
)
def test_the_model_reads_what_it_can_of_anything_in_the_history(prompt_of, path, history, words):
    prompt = prompt_of(path, [*HI, *history, *HI])
    assert words in prompt and DATA not in prompt
