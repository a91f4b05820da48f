"""The chat of `canter run`, in a terminal."""

from contextlib import closing
from typing import TYPE_CHECKING, Any

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from rich.console import Console

from canter.cli.markdown import StreamedMarkdown
from canter.cli.terminal import harmless, logprob_table, statistics, unfiltered_stderr
from canter.errors import ContextLengthError

if TYPE_CHECKING:
    from canter.api.llm import LLM
    from canter.decoding.job import Token

HELP = """\
Enter      send                 /clear  start again
Alt-Enter  new line             /retry  answer the last message again
Up, Down   earlier messages     /help   show this
Ctrl-C     stop the answer      /exit   leave, as does Ctrl-D"""


class TerminalChat:
    def __init__(self, llm: "LLM", opening: list[dict[str, str]], options: dict[str, Any], *, quiet: bool) -> None:
        self._llm = llm
        self._opening = opening
        self._turns: list[dict[str, str]] = []  # a question, then its answer
        self._options = options
        self._quiet = quiet
        self._console = Console(highlight=False, markup=False, emoji=False)
        self._notes = Console(highlight=False, markup=False, emoji=False, file=unfiltered_stderr(), style="dim")

    def run(self) -> None:
        keys = KeyBindings()

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        session: PromptSession[str] = PromptSession([("bold ansicyan", "> ")], key_bindings=keys)
        self._note(f"{self._llm.info.name}. /help lists the keys; Ctrl-D leaves.")
        while True:
            try:
                line = session.prompt().strip()
                if line in ("/exit", "/quit", "/bye"):
                    return
                if line:
                    self._take(line)
            except KeyboardInterrupt:
                continue
            except EOFError:
                return

    def _note(self, text: str) -> None:
        self._notes.print(harmless(text))

    def _take(self, line: str) -> None:
        if line == "/clear":
            self._turns = []
            self._note("The conversation is empty.")
        elif line == "/retry" and self._turns:
            self._ask(self._turns[:-1])
        elif line.startswith("/") and line[1:].isalpha():
            self._note(HELP)
        else:
            self._ask([*self._turns, {"role": "user", "content": line}])

    def _ask(self, turns: list[dict[str, str]]) -> None:
        """An answer that is stopped stays in the conversation, as far as it got."""
        text, reasoning = "", ""
        tokens: list[Token] = []
        try:
            with (
                closing(self._llm.stream([*self._opening, *turns], **self._options)) as chunks,
                StreamedMarkdown(self._console) as shown,
            ):
                for chunk in chunks:
                    if chunk.reasoning and not self._quiet:
                        shown.add(chunk.reasoning, style="dim")
                    text, reasoning = text + chunk.text, reasoning + chunk.reasoning
                    shown.add(chunk.text)
                    tokens += chunk.tokens
        except ContextLengthError as error:
            self._note(f"{error}\nSend something shorter, or /clear the conversation.\n")
            return
        except KeyboardInterrupt:
            self._note("Stopped.")
        else:
            if "logprobs" in self._options:
                self._note(logprob_table(self._llm, tokens))
            if not self._quiet:
                self._note(statistics(chunk))
        if text:
            thought = {"reasoning_content": reasoning} if reasoning else {}
            self._turns = [*turns, {"role": "assistant", "content": text, **thought}]
        self._console.print()
