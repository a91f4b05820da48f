"""The grammar of an answer that has tools. Whatever `reader.py` takes for a call, this holds to its tool's schema."""

from collections.abc import Sequence

from canter.text.reasoning import Reasoning
from canter.text.rules import BYTES, SPACES, Rules, either, literal, one_of, without
from canter.text.tools.calls import BLOCK_GAP, BlockGrammar, CallFormat
from canter.text.tools.function import Function

AFTER_NAME = ('"', ">", "<", "\n", "(", "[", "{")  # in one format or another


class AnswerGrammar:
    """`text` refers to the caller's grammar for the answer's text, if there is one."""

    def __init__(self, rules: Rules, format: CallFormat, reasoning: Reasoning | None, text: str | None) -> None:
        self._rules = rules
        self._format = format
        self._reasoning = reasoning
        self._text = text

    def write(self, functions: Sequence[Function], *, required: bool, parallel: bool) -> str:
        rules, reasoning = self._rules, self._reasoning
        if not functions:
            return f"{reasoning.grammar(rules) if reasoning else ''} {self._text or self._prose()}"
        block = self._format.grammar(rules, functions, parallel)
        block = block._replace(from_name=rules.rule(block.from_name))
        answer = rules.rule(self._answer(block, required, parallel))
        if reasoning is None:
            return answer
        reasoned = self._reasoned(reasoning, functions, block.from_name, answer, parallel)
        return reasoned if reasoning.begun else either([reasoned, answer])

    def _prose(self) -> str:
        """Free text, with nothing in it that the parser would take for a call or for reasoning."""
        conditions = [without(one_of(self._format.openers))]
        if not self._format.needs_opener:
            conditions.append(f"~({SPACES} {one_of(self._format.initials)} {BYTES})")
        if self._reasoning:
            conditions.append(f"~{self._reasoning.opening()}")
        return self._rules.terminal(" & ".join(conditions))

    def _answer(self, block: BlockGrammar, required: bool, parallel: bool) -> str:
        """What follows any reasoning: text, calls, or prose and then calls."""
        rules, format = self._rules, self._format
        prose = "" if required or self._text else self._prose()
        # An opener ends the prose, and from there on only a call can follow.
        starts = [
            f"{rules.terminal(f'{prose} {literal(opener)}')} {literal(head.removeprefix(opener))}"
            for opener in format.openers
            for head in format.heads
            if head.startswith(opener)
        ]
        later_head = rules.terminal(f"{BLOCK_GAP} {one_of(format.heads)}")
        later_blocks = f"({later_head} {block.from_name})*" if parallel else ""
        choices = [f"{either(starts)} {block.from_name} {later_blocks}"]
        if block.unmarked:
            choices.append(block.unmarked)
        if not required:
            choices.append(self._text or prose)
        return either(choices)

    def _reasoned(
        self, reasoning: Reasoning, functions: Sequence[Function], from_name: str, answer: str, parallel: bool
    ) -> str:
        """Reasoning, and all that follows it.

        A head in reasoning is a mere mention unless a tool's name follows. If one does, a whole block must. The model
        may then stop, which makes it a call, or reason on, which makes it a draft.
        """
        rules, heads = self._rules, one_of(self._format.heads)
        words = rules.terminal(without(literal(reasoning.end), heads))
        after_head = rules.declare()

        def onward(start: str = "", unless: str = "") -> str:
            """Reasoning up to its end or the next head. It does not begin with `unless`."""
            condition = f" & ~({unless} {BYTES})" if unless else ""
            to_end = rules.terminal(f"({start} {words} {reasoning.end_grammar()}){condition}")
            to_head = rules.terminal(f"({start} {words} {heads}){condition}")
            return f"({to_end} {answer} | {to_head} {after_head})"

        named = rules.terminal(f"{one_of(function.name for function in functions)} {one_of(AFTER_NAME)}")
        # What the parser would take for more calls, where the grammar does not hold them
        more_calls = [*self._format.separators, *(() if parallel else self._format.openers)]
        onward_from_block = onward(unless=f"{SPACES} {one_of(more_calls)}" if more_calls else "")
        after_block = f'({onward_from_block} | "\\n")?'
        rules.define(after_head, f"{from_name} {after_block} | {onward(unless=named)}")
        return onward(start=reasoning.start_grammar())
