"""Conversations that every published chat template is tried on. Run this file, with transformers, to record digests:

python tests/text/conversations.py FOLDER_OF_TEMPLATES
"""

import hashlib
import json
import sys
from datetime import datetime
from pathlib import Path

DIGESTS = Path(__file__).with_name("template_digests.json")
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}


class Clock:
    @staticmethod
    def now():
        return datetime(2025, 3, 4)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}


PROPERTIES = {
    "city": {"type": "string", "description": "A <city> & 'more'"},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "Which days"},
    "unit": {"type": "string", "enum": ["°C", "°F"], "description": "The unit", "default": "°C"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts", "parameters": PARAMETERS}}]
SYSTEM, USER = say("system", "Be brief. "), say("user", ' Météo à "Zürich"?\n')
CALLED = [USER, say("assistant", "", tool_calls=[call("abcde1234", city="Zürich", days=[1, 2])])]
RESULT = say("tool", '{"high": 21}', tool_call_id="abcde1234", name="weather")
TWO_CALLS = say("assistant", "Looking.", tool_calls=[call("abcde1234", city="Bern"), call("fghij5678", city="Oslo")])

SOMETIMES_LOST = ("Be brief", "Zürich", "high", "Looking", "Oslo")

CASES = {
    "one turn": {"messages": [USER]},
    "system": {"messages": [SYSTEM, USER]},
    "three turns": {"messages": [SYSTEM, USER, say("assistant", "<think>\nHm.\n</think>\n\nSunny."), USER]},
    "reasoning": {
        "messages": [USER, say("assistant", "Sunny.", reasoning_content="Hm.")],
        "add_generation_prompt": False,
    },
    "thinking on": {"messages": [USER], "enable_thinking": True},
    "thinking off": {"messages": [USER], "enable_thinking": False},
    "continued": {"messages": [USER, say("assistant", "It is ")], "continue_final_message": True},
    "tools": {"messages": [SYSTEM, USER], "tools": TOOLS},
    "tool result": {"messages": [*CALLED, RESULT], "tools": TOOLS},
    "after a tool": {
        "messages": [*CALLED, RESULT, say("assistant", "Warm."), say("user", "And Bern?")],
        "tools": TOOLS,
    },
    "two calls": {"messages": [USER, TWO_CALLS, RESULT, RESULT | {"tool_call_id": "fghij5678"}], "tools": TOOLS},
}


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def record(folder):
    """Leaves out what transformers refuses, and where it silently drops part of the conversation."""
    from transformers.utils import chat_template_utils

    chat_template_utils.datetime = Clock
    digests = {}
    for path in sorted(folder.glob("*.jinja")):
        digests[path.name] = {}
        for name, case in CASES.items():
            options = {"add_generation_prompt": "continue_final_message" not in case, **NAMED, **case}
            messages = options.pop("messages")
            try:
                [text], _ = chat_template_utils.render_jinja_template(
                    [messages], chat_template=path.read_text(encoding="utf-8"), **options
                )
            except Exception as error:
                print(f"{path.name}, {name}: {error}")
                continue
            if all(text.count(word) >= str(messages).count(word) for word in SOMETIMES_LOST):
                digests[path.name][name] = digest(text)
    lines = [f"{json.dumps(name)}: {json.dumps(cases)}" for name, cases in digests.items()]
    DIGESTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
