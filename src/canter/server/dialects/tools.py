"""The kinds of tools that clients offer. To a model each is a function, or is left out."""

import re
from typing import Literal, Self

from pydantic import ConfigDict, Field, model_validator

from canter.server.bodies import Body, Object
from canter.server.writers import parse_unfinished

# The client runs these, but only their vendor's models know how to call them.
_VENDOR_DEFINED = re.compile(r"apply_patch|bash|browser|computer|local_shell|memory|shell|text_editor")


class FunctionBody(Body):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None

    def to_tool(self) -> Object:
        return {
            "type": "function",
            "function": self.model_dump(include=set(FunctionBody.model_fields), exclude_none=True),
        }


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: FunctionBody


class CustomGrammar(Body):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomFormat(CustomGrammar):
    type: Literal["text", "grammar"] = "text"
    grammar: CustomGrammar | None = None  # chat completions nest it


class Custom(Body):
    """A tool that takes free text, which a model writes as a function's only argument."""

    name: str = Field(min_length=1)
    description: str | None = None
    format: CustomFormat = Field(default_factory=CustomFormat)

    def to_tool(self) -> Object:
        text: Object = {"type": "string", "description": "The tool's whole input, as plain text."}
        rule = self.format.grammar or self.format
        strict = None
        if rule.definition and rule.syntax == "regex":
            text["pattern"], strict = f"^(?:{rule.definition})$", True
        elif rule.definition:  # a schema has no way to hold a string to a grammar
            text["description"] += f" It must follow this Lark grammar:\n{rule.definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return FunctionBody(
            name=self.name, description=self.description, parameters=parameters, strict=strict
        ).to_tool()


def custom_arguments(text: str) -> Object:
    return {"input": text}


def custom_input(arguments: str) -> str:
    """A custom tool's text, whatever the model named it. Any other arguments are passed on as they were written."""
    given = parse_unfinished(arguments, strings=True)
    values = [given["input"]] if "input" in given else list(given.values()) or [""]
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


class HostedTool(Body):
    """A tool of any other type, such as web search. Only a hosted service could run it, so it is left out."""

    model_config = ConfigDict(extra="allow")

    type: str

    @model_validator(mode="after")
    def _is_hosted(self) -> Self:
        has_schema = (self.model_extra or {}).keys() & {"function", "input_schema", "parameters"}
        if has_schema or _VENDOR_DEFINED.match(self.type):
            raise ValueError(f"a tool of type {self.type[:40]!r} is not supported: offer it as a plain function")
        return self


def named_tool(name: str) -> Object:
    return {"type": "function", "function": {"name": name}}
