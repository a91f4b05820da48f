"""`canter run`: one answer, or a chat."""

import select
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from canter.api.options import LoadOptions, Options
from canter.cli.inputs import read_all
from canter.cli.options import ModelArgument, load_adapted
from canter.cli.terminal import logprob_table, note, statistics, unfiltered_stderr, write
from canter.errors import RequestError

if TYPE_CHECKING:
    from canter.api.llm import LLM
    from canter.decoding.job import Token


def run(
    model: ModelArgument,
    prompt: Annotated[str | None, Argument(help="Piped input is appended to it.")] = None,
    *,
    system: Annotated[str | None, Option(help="The system message.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    reasoning: Annotated[
        bool | None, Option("--reasoning/--no-reasoning", help="Switch reasoning, in a model that has it.")
    ] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Leave out the statistics and the reasoning.")] = False,
    sampling: Options,
    load: LoadOptions,
) -> None:
    """Stream one answer, or chat if there is no prompt."""
    if raw and (system is not None or reasoning is not None):
        raise RequestError("--system and --reasoning need the chat template, which --raw skips")
    options = {**sampling} if reasoning is None else {**sampling, "reasoning": reasoning}
    piped = not sys.stdin.isatty()
    if piped and prompt and load.get("tensor_parallel"):  # mpiexec makes a terminal look like a pipe that never ends
        piped = bool(select.select([sys.stdin], [], [], 0.1)[0])
    given = read_all(sys.stdin, "standard input") if piped else ""
    # How an editor or `echo` ends a file is no part of a message, but it is where a raw text goes on from.
    text = "\n\n".join(filter(None, [prompt, given if raw else given.rstrip()]))
    if not text and (piped or raw or prompt is not None):
        raise RequestError("there is no prompt: give one after the model, or pipe it in")
    messages = [] if system is None else [{"role": "system", "content": system}]

    with load_adapted(model, load) as llm:
        if not raw and llm.info.chat_template is None:
            raise RequestError("this model has no chat template: use --raw to continue a text, or --chat-template FILE")
        if text:
            _answer(llm, text if raw else [*messages, {"role": "user", "content": text}], options, quiet=quiet)
        else:
            from canter.cli.chat import TerminalChat

            TerminalChat(llm, messages, options, quiet=quiet).run()


def _answer(llm: "LLM", prompt: Any, options: dict[str, Any], *, quiet: bool) -> None:
    """Standard output gets the answer alone."""
    tokens: list[Token] = []
    line_open = reasoning_open = False
    try:
        with closing(llm.stream(prompt, **options)) as chunks:
            for chunk in chunks:
                if chunk.reasoning and not quiet:
                    write(unfiltered_stderr(), chunk.reasoning)
                    reasoning_open = True
                if reasoning_open and (chunk.text or chunk.finish_reason):
                    note("\n")
                    reasoning_open = False
                if chunk.text:
                    write(sys.stdout, chunk.text)
                    line_open = not chunk.text.endswith("\n")
                tokens += chunk.tokens
    finally:
        if line_open:
            write(sys.stdout, "\n")
    if "logprobs" in options:
        note(logprob_table(llm, tokens))
    if not quiet:
        note(statistics(chunk))
