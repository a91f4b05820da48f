"""The tools of OpenAI's Responses, which come in namespaces and at any point of the conversation."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple, TypeAlias

from pydantic import Field

from canter.errors import RequestError
from canter.server.bodies import MAX_ITEMS, Body, ByType, Many, Object
from canter.server.dialects.tools import Custom, FunctionBody, HostedTool, named_tool

Address: TypeAlias = tuple[str | None, str]  # a tool's namespace and name


class ResponseFunction(FunctionBody):
    type: Literal["function"]


class ResponseCustom(Custom):
    type: Literal["custom"]


class ToolSearch(FunctionBody):
    """Finds more tools. It is hosted unless the client says that it does the search itself."""

    type: Literal["tool_search"]
    name: Literal["tool_search"] = "tool_search"
    execution: Literal["server", "client"] = "server"

    def to_tool(self) -> Object:
        return FunctionBody(name=self.name, description=self.description, parameters=self.parameters).to_tool()


class Namespace(Body):
    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    tools: Many[Annotated[ResponseFunction | ResponseCustom, Field(discriminator="type")]]


ResponseTool: TypeAlias = Annotated[ResponseFunction | ResponseCustom | ToolSearch | Namespace | HostedTool, ByType()]


class ChosenTool(Body):
    type: str
    name: str | None = None
    namespace: str | None = None


class AllowedResponseTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[ChosenTool]


ToolChoice: TypeAlias = Annotated[
    Literal["auto", "none", "required"] | AllowedResponseTools | ChosenTool, Field(union_mode="left_to_right")
]


class Offer(NamedTuple):
    """One tool that the model may call."""

    tool: ResponseFunction | ResponseCustom | ToolSearch
    namespace: Namespace | None = None

    @property
    def address(self) -> Address:
        return self.namespace.name if self.namespace else None, self.tool.name

    def is_among(self, chosen: set[Address]) -> bool:
        namespace, name = self.address
        return not chosen.isdisjoint({(namespace, name), (None, name), (namespace, "")})


class Toolbox:
    """A model knows no namespaces. It calls a tool by its own name, or as `namespace.name` if two have that name."""

    def __init__(self, tools: Iterable[ResponseTool], added: Iterable[ResponseTool]) -> None:
        offers: dict[Address, Offer] = {}
        for offer in offers_of(tools):
            if offers.setdefault(offer.address, offer) is not offer:
                raise RequestError(f"tools has two tools named {offer.tool.name[:100]!r}", "tools")
        offers |= {offer.address: offer for offer in offers_of(added)}  # the conversation may define a tool again
        if len(offers) > MAX_ITEMS:
            raise RequestError(f"tools has {len(offers):,} tools in all, over the limit of {MAX_ITEMS:,}", "tools")
        counts = Counter(name for _, name in offers)
        self._names = {
            (namespace, name): f"{namespace}.{name}" if namespace and counts[name] > 1 else name
            for namespace, name in offers
        }
        self.offers = {self._names[address]: offer for address, offer in offers.items()}

    def name(self, namespace: str | None, name: str) -> str:
        return self._names.get((namespace, name), name)

    def choose(self, choice: ToolChoice) -> tuple[list[Object], str | Object]:
        """The tools and the choice, as the backend takes them."""
        if isinstance(choice, str):
            return _functions(self.offers), choice
        if isinstance(choice, AllowedResponseTools):
            chosen = {_address(tool) for tool in choice.tools}
            return _functions({name: each for name, each in self.offers.items() if each.is_among(chosen)}), choice.mode
        if choice.type not in ("function", "custom") or not choice.name:
            raise RequestError("tool_choice must name a function or a custom tool", "tool_choice")
        return _functions(self.offers), named_tool(self.name(choice.namespace, choice.name))


def offers_of(tools: Iterable[ResponseTool]) -> Iterator[Offer]:
    for tool in tools:
        match tool:
            case Namespace():
                yield from (Offer(member, tool) for member in tool.tools)
            case ResponseFunction() | ResponseCustom() | ToolSearch(execution="client"):
                yield Offer(tool)


def _address(tool: ChosenTool) -> Address:
    """A whole namespace has an empty name."""
    return (tool.name, "") if tool.type == "namespace" else (tool.namespace, tool.name or tool.type)


def _functions(offers: dict[str, Offer]) -> list[Object]:
    """Each description says which namespace its tool is in, and the first also what that namespace is for."""
    tools = []
    introduced = set()
    for name, (tool, namespace) in offers.items():
        tools.append(tool.to_tool())
        function = tools[-1]["function"]
        function["name"] = name
        if namespace:
            purpose = "" if namespace.name in introduced else namespace.description
            introduced.add(namespace.name)
            label = f"({namespace.name}: {purpose})" if purpose else f"({namespace.name})"
            function["description"] = f"{label} {tool.description or ''}".rstrip()
    return tools
