"""`canter batch`. Its requests go through the server's own routes, with no socket, and so get the same replies."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from canter.api.options import LoadOptions, Options
from canter.cli.options import ModelArgument, load_model
from canter.cli.terminal import note, unfiltered_stderr

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Message

    from canter.api.llm import LLM
    from canter.cli.batch_files import Entry


def batch(
    model: ModelArgument,
    file: Annotated[Path, Argument(help="A request on each line, in OpenAI's batch format.")],
    *,
    output: Annotated[Path, Option("--output", "-o", help="The results. Those that it has already are kept.")],
    concurrency: Annotated[int, Option(min=1, max=1024, help="Requests that run at a time.")] = 32,
    load: LoadOptions,
    sampling: Options,
) -> None:
    """Answer a file of requests. After an interruption, the same command does only what is left.

    Sampling flags are defaults, for requests that do not set them.
    """
    import asyncio

    from canter.cli.batch_files import read_entries, resume

    entries = read_entries(file)
    left, failed = resume(output, entries)
    with output.open("ab") as results:  # a place that cannot be written is better reported before a long load
        if left:
            with load_model(model, load) as llm, _progress_bar() as bar:
                task = bar.add_task("", total=len(entries), completed=len(entries) - len(left), failed=failed)

                def record(result: dict[str, Any]) -> None:
                    nonlocal failed
                    results.write(json.dumps(result).encode() + b"\n")
                    results.flush()
                    failed += result["error"] is not None
                    bar.update(task, advance=1, failed=failed)

                asyncio.run(_answer_all(_app(llm, sampling), left, concurrency, record))
    earlier = f", {len(entries) - len(left):,} of them in earlier runs" if len(left) < len(entries) else ""
    note(f"{len(entries) - failed:,} answered and {failed:,} failed{earlier}")


def _progress_bar() -> Any:
    from rich import progress
    from rich.console import Console

    counts = progress.MofNCompleteColumn(), progress.TextColumn("{task.fields[failed]} failed")
    return progress.Progress(
        *(progress.BarColumn(), *counts, progress.TimeRemainingColumn()),
        console=Console(file=unfiltered_stderr()),
        disable=not sys.stderr.isatty(),
        refresh_per_second=2,  # drawing takes a core from the model
        speed_estimate_period=600,
        redirect_stderr=False,
        transient=True,
    )


def _app(llm: "LLM", defaults: Options) -> "ASGIApp":
    """It turns nothing away for being busy, since the concurrency is what bounds the load."""
    from canter import server
    from canter.api.protocol import Completion, Request

    llm.prepare(Request(Completion([0]), defaults))  # or a bad default would fail every request
    return server.create_app(llm, server.Settings(defaults=defaults, max_queue=sys.maxsize, max_held_bytes=sys.maxsize))


async def _answer_all(
    app: "ASGIApp", entries: Sequence["Entry"], concurrency: int, record: Callable[[dict[str, Any]], None]
) -> None:
    import asyncio

    waiting = iter(entries)

    async def work() -> None:
        for entry in waiting:
            record(entry.refusal() if entry.mistake else entry.result(*await _post(app, entry.url, entry.body)))

    await asyncio.gather(*(work() for _ in range(concurrency)))


async def _post(app: "ASGIApp", path: str, body: bytes) -> tuple[int, Any]:
    """The status and the JSON of the reply."""
    import asyncio

    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: "Message") -> None:
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": [(b"host", b"localhost")]}
    await app(scope, incoming.get, send)
    return sent[0]["status"], json.loads(b"".join(message.get("body", b"") for message in sent[1:]))
