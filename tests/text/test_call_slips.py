"""Slips that leave a call plain to a person, in the formats that have no tag for each argument."""

import json

import pytest

from canter.text.answer import AnswerFormat, ToolUse
from canter.text.channels import HARMONY
from canter.text.tools.addressed import Harmony
from canter.text.tools.function import Function
from canter.text.tools.gemma import QUOTE, Gemma
from canter.text.tools.json_objects import MistralArgs, MistralList
from canter.text.tools.lists import GraniteList, NemotronList
from tests.text.test_answer_parsing import read

PROPERTIES = {"path": {"type": "string"}, "note": {"type": "string"}, "count": {"type": "integer"}}
OPEN = {"name": "open", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["path"]}}
FUNCTIONS = Function.all_of([{"function": OPEN}, {"function": {"name": "now"}}])
OBJECT = '{"name": "open", "arguments": {"path": "a"}}'
OPENED, NOW = ("open", {"path": "a"}), ("now", {})


def outcome(format, written, cut=False):
    shape = AnswerFormat(tools=ToolUse(format, FUNCTIONS), channels=HARMONY if isinstance(format, Harmony) else None)
    text, _, calls, _ = whole = read([written], shape, cut)
    assert read(written, shape, cut) == whole
    return text, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(
    ("format", "written", "calls"),
    [
        (MistralList(), f"[TOOL_CALLS][{OBJECT[:-1]}]", [OPENED]),
        (NemotronList(), f"<TOOLCALL>[{OBJECT[:-1]}]</TOOLCALL>", [OPENED]),
        (NemotronList(), f"<TOOLCALL>[{OBJECT[:-1]}</TOOLCALL>", [OPENED]),
        (GraniteList(), f"<tool_call>[{OBJECT}]", [OPENED]),
        (GraniteList(), f"```json\n[{OBJECT}]\n```", [OPENED]),
        (MistralArgs(), '[TOOL_CALLS]open[ARGS]{"path": "a"}}', [OPENED]),
        (MistralArgs(), "[TOOL_CALLS]now[ARGS][TOOL_CALLS]now", [NOW, NOW]),
        (Harmony(), '<|channel|>commentary to=functions.open<|message|>```json\n{"path": "a"}\n```', [OPENED]),
        (Gemma(), "<|tool_call>call:now<tool_call|><|tool_call>call:now()<tool_call|>", [NOW, NOW]),
    ],
)
def test_a_slip_is_still_a_call(format, written, calls):
    assert outcome(format, written) == ("", calls)


@pytest.mark.parametrize(
    ("format", "written", "cut"),
    [
        (MistralArgs(), "[TOOL_CALLS]open[ARGS]", False),
        (MistralArgs(), "[TOOL_CALLS]now[ARGS]", True),
        (Gemma(), "<|tool_call>call:open<tool_call|>", False),
        (GraniteList(), '```json\n[{"name": "open"}]\n```', False),
    ],
)
def test_arguments_that_may_be_missing_are_not_taken_for_none(format, written, cut):
    assert outcome(format, written, cut) == (written, [])


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("path:123,count:4", {"path": "123", "count": 4}),
        ("path:'a,count:4", {"path": "a", "count": 4}),
        ("path:'a, b: c,note:'d'", {"path": "a, b: c", "note": "d"}),
        ("path:'a,count:4'", {"path": "a,count:4"}),
        ("path:'a,note:',count:4", {"path": "a,note:", "count": 4}),
    ],
)
def test_gemmas_string_is_known_by_the_schema_where_quotes_are_missing(written, arguments):
    written = "<|tool_call>call:open{" + written.replace("'", QUOTE) + "}<tool_call|>"
    assert outcome(Gemma(), written) == ("", [("open", arguments)])
