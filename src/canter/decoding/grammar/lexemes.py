"""Writing a GBNF grammar as Lark that matches the same texts.

GBNF has no lexer, and llguidance has a greedy one: a terminal runs on for as long as any could, and never gives text
back. Terminals of one character are always safe, but masks are many times faster with long ones. So each part of the
grammar that is free of recursion starts as one terminal, and `overruns` finds those that could run on where another
must begin. They become rules over their own parts, until none is left.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from canter.decoding.grammar.gbnf import Alternation, Characters, Node, Repeat, Text, Tokens
from canter.decoding.grammar.overruns import OverBudget, SearchBudget, overruns

_NO_CHARACTER = r"/[^\x00-\x{10FFFF}]/"


def lark(root: Alternation) -> str:
    nodes = _reachable(root)
    terminals = _regular(nodes)
    try:
        budget = SearchBudget()
        while root not in terminals and (overrunning := overruns(root, terminals, budget)):
            terminals -= overrunning
    except OverBudget:
        terminals = {node for node in nodes if isinstance(node, Characters)}
    return _Writer(terminals).source(root)


def _parts(node: Node) -> list[Node]:
    if isinstance(node, Alternation):
        return [item for sequence in node.sequences for item in sequence]
    return [node.item] if isinstance(node, Repeat) else []


def _reachable(root: Node) -> list[Node]:
    nodes, seen = [root], {root}
    for node in nodes:
        fresh = [part for part in dict.fromkeys(_parts(node)) if part not in seen]
        seen.update(fresh)
        nodes += fresh
    return nodes


def _regular(nodes: Iterable[Node]) -> set[Node]:
    """Those that lead to no cycle, and to no token, which only a rule can hold."""
    sorter = TopologicalSorter({node: [node] if isinstance(node, Tokens) else _parts(node) for node in nodes})
    with suppress(CycleError):  # it still gives all that no cycle holds up
        sorter.prepare()
    regular: set[Node] = set()
    while ready := sorter.get_ready():
        regular.update(ready)
        sorter.done(*ready)
    return regular


class _Writer:
    """Each group and repeat has a line of its own. One node may be a rule, and also part of a terminal."""

    def __init__(self, terminals: set[Node]) -> None:
        self._terminals = terminals
        self._names: dict[tuple[Node, bool], str] = {}
        self._named: list[tuple[Node, bool]] = []

    def source(self, root: Node) -> str:
        lines = [f"start: {self._in_rule(root)}"]
        for node, is_terminal in self._named:  # which grows meanwhile
            body = _body(node, self._in_terminal if is_terminal else self._in_rule)
            lines.append(f"{self._names[node, is_terminal]}: {body}")
        return "\n".join(lines)

    def _in_rule(self, node: Node) -> str:
        if node in self._terminals:
            return self._in_terminal(node)
        if isinstance(node, Text):
            return " ".join(map(_literal, node.text)) or '""'
        if isinstance(node, Tokens):
            return f"<[{','.join(f'{first}-{last}' for first, last in node.ranges)}]>" if node.ranges else '""'
        return self._name(node, is_terminal=False)

    def _in_terminal(self, node: Node) -> str:
        if isinstance(node, Text):
            return _literal(node.text)
        if isinstance(node, Characters):
            ranges = "".join(rf"\x{{{first:X}}}-\x{{{last:X}}}" for first, last in node.ranges)
            return f"/[{ranges}]/" if ranges else _NO_CHARACTER
        return self._name(node, is_terminal=True)

    def _name(self, node: Node, is_terminal: bool) -> str:
        if (node, is_terminal) not in self._names:
            self._names[node, is_terminal] = f"{'T' if is_terminal else 'r'}{len(self._named)}"
            self._named.append((node, is_terminal))
        return self._names[node, is_terminal]


def _body(node: Node, write: Callable[[Node], str]) -> str:
    if isinstance(node, Repeat):
        return f"({write(node.item)}){{{node.least},{node.most or ''}}}" if node.most != 0 else '""'
    assert isinstance(node, Alternation)
    return " | ".join(" ".join(map(write, sequence)) or '""' for sequence in node.sequences)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
