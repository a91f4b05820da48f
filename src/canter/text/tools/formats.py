"""Which call format a chat template teaches."""

from canter.text.channels import HARMONY, MUSE
from canter.text.tools.addressed import Atem, Harmony
from canter.text.tools.calls import CallFormat
from canter.text.tools.gemma import Gemma
from canter.text.tools.json_objects import Generic, Hermes, Llama, MistralArgs, MistralList
from canter.text.tools.lists import GraniteList, NemotronList
from canter.text.tools.pythonic import Lfm
from canter.text.tools.tagged import GLM, QWEN_XML

# The first format whose signs are all in the template's source
_SIGNS: tuple[tuple[CallFormat, tuple[str, ...]], ...] = (
    (Harmony(), (HARMONY.reasoning, HARMONY.end)),
    (Atem(), (MUSE.reasoning, MUSE.end)),
    (MistralArgs(), ("[TOOL_CALLS]", "[ARGS]")),
    (MistralList(), ("[TOOL_CALLS]",)),
    (QWEN_XML, ("<tool_call>", "<function=", "<parameter=")),
    (GLM, ("<tool_call>", "<arg_key>")),
    (Hermes(), ("<tool_call>", "tool_calls", "tools")),
    (Llama(), ("<|start_header_id|>", "ipython", '"parameters"')),
    (Gemma(), ("<|tool_call>call:",)),
    (Lfm(), ("List of tools: ",)),
    (NemotronList(), ("<TOOLCALL>", "</TOOLCALL>")),
    (GraniteList(), ("<|start_of_role|>", "<|tool_call|>")),
    (Generic(), ()),
)


def call_format(template: str) -> CallFormat:
    return next(format for format, signs in _SIGNS if all(sign in template for sign in signs))
