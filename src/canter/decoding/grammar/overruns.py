"""Finding the terminals that llguidance's greedy lexer could run too far.

The grammar becomes an automaton that allows at least its texts: a rule may return to any place that uses it, and a
large count is any count. A character stands for all those with the same first byte, since the lexer commits on that
byte. Then every set of states that some text can reach is visited. A terminal overruns if, in one of them, it can go on
with a character that could also begin the next terminal.
"""

from collections import defaultdict
from functools import reduce
from itertools import count, pairwise
from operator import or_
from typing import TypeGuard

from canter.decoding.grammar.gbnf import Alternation, Characters, Node, Repeat, Text

_MAX_STEPS = 1_000_000  # about a second
_COUNTED = 8  # repeats that are written out
_ANY_BYTE = (1 << 256) - 1

_Move = tuple[int, int]  # a bit for each first byte that it takes, and the state that it leads to


class OverBudget(Exception):
    pass


class SearchBudget:
    def __init__(self) -> None:
        self._left = _MAX_STEPS

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise OverBudget


def overruns(root: Alternation, terminals: set[Node], budget: SearchBudget) -> set[Node]:
    automaton = _Automaton(root, terminals, budget)
    found: set[Node] = set()
    pending = [frozenset([automaton.start])]
    seen = set(pending)
    while pending:
        going_on, beginning = automaton.moves(pending.pop())
        first_bytes = reduce(or_, (taken for taken, _ in beginning), 0)
        found.update(automaton.terminal_of[state] for taken, state in going_on if taken & first_bytes)
        reached = _successors(going_on + beginning, budget) - seen
        seen |= reached
        pending += reached
    return found


def _successors(moves: list[_Move], budget: SearchBudget) -> set[frozenset[int]]:
    """The sets of states that single bytes lead to."""
    targets: dict[int, set[int]] = defaultdict(set)
    for taken, state in moves:
        targets[taken].add(state)
    alike = [_ANY_BYTE]  # classes of bytes that no move tells apart
    for taken in targets:
        budget.spend(len(alike))
        alike = [part for whole in alike for part in (whole & taken, whole & ~taken) if part]
    reached = set()
    for each in alike:
        states = frozenset(state for taken, states in targets.items() if taken & each for state in states)
        budget.spend(len(targets) + len(states))
        reached.add(states)
    return reached - {frozenset()}


class _Automaton:
    """Each use of a terminal has states of its own."""

    def __init__(self, root: Alternation, terminals: set[Node], budget: SearchBudget) -> None:
        self.terminal_of: dict[int, Node] = {}
        self._terminals, self._budget = terminals, budget
        self._moves: dict[int, list[_Move]] = defaultdict(list)
        self._skips: dict[int, list[int]] = defaultdict(list)  # the moves that take no text
        self._rules: dict[Node, tuple[int, int]] = {}  # the first state and the last
        self._numbers = count()
        self.start = self._state(None)
        self._unbuilt: list[tuple[Node, int, int]] = [(root, self.start, self._state(None))]
        while self._unbuilt:
            self._use(*self._unbuilt.pop())

    def moves(self, states: frozenset[int]) -> tuple[list[_Move], list[_Move]]:
        """Those that go on with a terminal, and those that begin one."""
        within = self._closure({state for state in states if state in self.terminal_of}, inside=True)
        after = {target for state in within for target in self._skips[state]} | states
        beyond = self._closure({state for state in after if state not in self.terminal_of}, inside=False)
        going_on = [move for state in within for move in self._moves[state]]
        return going_on, [move for state in beyond for move in self._moves[state]]

    def _closure(self, states: set[int], inside: bool) -> set[int]:
        pending = list(states)
        while pending:
            skips = self._skips[pending.pop()]
            self._budget.spend(1 + len(skips))
            for state in skips:
                if state not in states and (state in self.terminal_of or not inside):
                    states.add(state)
                    pending.append(state)
        return states

    def _state(self, terminal: Node | None) -> int:
        self._budget.spend(2)
        state = next(self._numbers)
        if terminal is not None:
            self.terminal_of[state] = terminal
        return state

    def _use(self, node: Node, before: int, after: int) -> None:
        if before in self.terminal_of:
            self._build(node, before, after)
            return
        terminal = node if node in self._terminals else None
        if terminal or node not in self._rules:
            self._rules[node] = self._state(terminal), self._state(terminal)
            self._build(node, *self._rules[node])
        first, last = self._rules[node]
        self._skips[before].append(first)
        self._skips[last].append(after)

    def _build(self, node: Node, first: int, last: int) -> None:
        if isinstance(node, Alternation):
            for sequence in node.sequences:
                self._sequence(sequence, first, last)
        elif _is_loop(node) and first not in self.terminal_of:
            self._loop(node, first, last)
        elif isinstance(node, Repeat):
            self._repeat(node, first, last)
        elif isinstance(node, Text):
            for character, (before, after) in zip(node.text, self._chain(first, last, len(node.text)), strict=True):
                self._moves[before].append((1 << _first_byte(ord(character)), after))
        elif isinstance(node, Characters):
            spans = [(2 << _first_byte(high)) - (1 << _first_byte(low)) for low, high in node.ranges]
            self._moves[first].append((reduce(or_, spans, 0), last))
        else:  # a token could be any text, and so the start of any terminal's next part
            self._moves[first].append((_ANY_BYTE, last))

    def _sequence(self, items: list[Node], first: int, last: int) -> None:
        links = self._chain(first, last, len(items))
        self._unbuilt += [(item, *link) for item, link in zip(items, links, strict=True)]

    def _loop(self, node: Repeat, first: int, last: int) -> None:
        """In `([a-z]+ | tag)*` the letters may run on, since two turns of them match nothing that one does not."""
        choices = self._choices(node.item)
        starts = [self._state(None) for _ in choices]
        again = self._state(None)
        self._skips[first] += starts if node.least else [again]
        self._skips[again] += [*starts, last]
        for start, items in zip(starts, choices, strict=True):
            end = again
            if len(items) == 1 and items[0] in self._terminals and _is_loop(_unwrapped(items[0])):
                self._budget.spend(len(starts))
                end = self._state(None)
                self._skips[end] += [*(other for other in starts if other != start), last]
            self._sequence(items, start, end)

    def _choices(self, node: Node) -> list[list[Node]]:
        """Its sequences, through the rules that only choose."""
        choices, seen, pending = [], set(), [[node]]
        while pending:
            self._budget.spend(1)
            match items := pending.pop():
                case [Alternation() as rule] if rule not in self._terminals:
                    pending += [] if rule in seen else rule.sequences
                    seen.add(rule)
                case _:
                    choices.append(items)
        return choices

    def _repeat(self, node: Repeat, first: int, last: int) -> None:
        counted = node.most is not None and node.most <= _COUNTED
        links = self._chain(first, last, (node.most or 0) if counted else 1)
        for done, (before, after) in enumerate(links):
            self._unbuilt.append((node.item, before, after))
            if done >= node.least:
                self._skips[before].append(last)
            if not counted:
                self._skips[after].append(before)

    def _chain(self, first: int, last: int, length: int) -> list[tuple[int, int]]:
        """Links between new states, which lead from one state to another."""
        states = [self._state(self.terminal_of.get(first)) for _ in range(length + 1)]
        self._skips[first].append(states[0])
        self._skips[states[-1]].append(last)
        return list(pairwise(states))


def _is_loop(node: Node) -> TypeGuard[Repeat]:
    return isinstance(node, Repeat) and node.least <= 1 and node.most is None


def _unwrapped(terminal: Node) -> Node:
    while isinstance(terminal, Alternation) and [len(items) for items in terminal.sequences] == [1]:
        terminal = terminal.sequences[0][0]
    return terminal


def _first_byte(code: int) -> int:
    return chr(code).encode(errors="surrogatepass")[0]
