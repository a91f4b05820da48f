"""The reasoning that some models write before their answer."""

from dataclasses import dataclass, replace

from canter.text.rules import ANY, Rules, literal, without
from canter.text.scanner import Reading, Scanner

_GAP = 2  # the newlines that may part reasoning from a constrained answer


@dataclass(frozen=True)
class Reasoning:
    start: str
    end: str
    begun: bool = False  # the prompt has opened it; otherwise the model may, with its first words
    label: str = ""  # what the model writes straight after `start`, and is no part of the reasoning
    switch: str = "enable_thinking"  # the template's variable
    response: tuple[str, str] | None = None  # the tags around the text that follows reasoning

    @staticmethod
    def of(template: str) -> "Reasoning | None":
        """The tags that a chat template's source knows."""
        if _GRANITE.end in template and "<response></response>" in template:
            return _GRANITE
        return next((tags for tags in _TAGS if tags.start in template or tags.end in template), None)

    def after(self, prompt: str) -> "Reasoning | None":
        """What a generation prompt leaves for the answer: open reasoning, the choice, or none."""
        tail = prompt.rstrip()
        return None if tail.endswith(self.end) else replace(self, begun=tail.endswith(self.start + self.label))

    def is_asked_for(self, prompt: str) -> bool:
        """Whether a prompt leaves the choice to the model, and tells it of the tags."""
        return self.start in prompt and self.end in prompt and self.after(prompt) == self

    def within(self, message: str) -> "Reasoning | None":
        """The same, for an answer that continues `message`."""
        return replace(self, begun=True) if message.rfind(self.start) > message.rfind(self.end) else None

    def read_start(self, scanner: Scanner) -> Reading[bool]:
        """Say whether there is reasoning."""
        if (yield from scanner.follows(self.start)):
            yield from scanner.accept(self.label)
        elif not self.begun:
            return False
        yield from scanner.spaces()
        return True

    def read_end(self, scanner: Scanner, *, exact: bool) -> Reading[None]:
        """With `exact`, white space that a grammar may require is left unread."""
        yield from scanner.accept(self.end)
        if exact:
            for _ in range(_GAP):
                yield from scanner.accept("\n")
        else:
            yield from scanner.spaces()

    def start_grammar(self) -> str:
        return "" if self.begun else f"/\\n?/ {literal(self.start)}"

    def end_grammar(self) -> str:
        return f"{literal(self.end)} /\\n{{0,{_GAP}}}/"

    def grammar(self, rules: Rules) -> str:
        whole = rules.terminal(f"{self.start_grammar()} {without(literal(self.end))} {self.end_grammar()}")
        return whole if self.begun else f"{whole}?"

    def opening(self) -> str:
        """A terminal for any text that `read_start` would take for reasoning."""
        return f"(/\\s*/ {literal(self.start)} {ANY})"


_GRANITE = Reasoning("<think>", "</think>", switch="thinking", response=("<response>", "</response>"))
_TAGS = (
    Reasoning("<think>", "</think>"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|channel>", "<channel|>", label="thought"),
)
