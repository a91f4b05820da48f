"""`canter profile`: each kernel's time, bytes and arithmetic, against this machine's measured ceilings."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from canter.api.options import LoadOptions
from canter.cli.options import ModelArgument, load_adapted
from canter.cli.terminal import note, writing
from canter.cli.workload import Depth, MaxTokens, PromptTokens, RandomPrompts

if TYPE_CHECKING:
    from canter.runtime.recorder import Recorder

TIMELINE_STEPS = 16  # of each phase; a step is hundreds of events


def profile(
    model: ModelArgument,
    *,
    prompt_tokens: PromptTokens = 512,
    max_tokens: MaxTokens = 64,
    depth: Depth = 0,
    streams: Annotated[int, Option(min=1, max=128, help="Sequences that decode together.")] = 1,
    timeline: Annotated[Path, Option(metavar="FILE", help="Where to write it.")] = Path("canter-timeline.json"),
    dump: Annotated[Path | None, Option(metavar="FOLDER", help="Write each kernel's IR and assembly there.")] = None,
    load: LoadOptions,
) -> None:
    """Time each kernel on random tokens, as a table and as a timeline that Perfetto opens."""
    phases: dict[str, Recorder] = {}
    with load_adapted(model, load, lookahead="off") as llm:
        random_prompts = RandomPrompts(llm.info.vocabulary)
        llm.generate_many(random_prompts.take(1, max(prompt_tokens, 1)), max_tokens=2)  # touches the buffers
        if prompt_tokens:
            with llm.engine.recording() as phases["Prefill"]:
                llm.generate_many(random_prompts.take(1, prompt_tokens), max_tokens=1)
        if max_tokens:
            with llm.engine.recording() as phases["Decode"]:
                prompts = random_prompts.take(streams, depth + 1)
                llm.generate_many(prompts, max_tokens=1)
                llm.generate_many(prompts, max_tokens=max_tokens + 1, temperature=0, ignore_eos=True)
            del phases["Decode"].steps[:-max_tokens]  # those read the prompts
        threads = llm.engine.threads
    _print_tables(phases, threads)
    events = [event for recorder in phases.values() for event in recorder.events(TIMELINE_STEPS)]
    with writing(timeline):
        timeline.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
    note(f"The timeline is in {timeline}; ui.perfetto.dev opens it.")
    if dump and phases:
        with writing(dump):
            _dump(next(iter(phases.values())), dump)


def _print_tables(phases: "dict[str, Recorder]", threads: int) -> None:
    from canter.runtime.ceilings import multiply_rate, read_bandwidth

    bandwidth = read_bandwidth(threads)
    arithmetic = cache(lambda highest: multiply_rate(highest, threads))
    print(f"On {threads} threads: {bandwidth / 1e9:.1f} GB/s, and {arithmetic(None) / 1e9:.0f} G float multiply-adds/s")
    for name, recorder in phases.items():
        print()
        _print_phase(name, recorder, bandwidth, arithmetic)


def _print_phase(name: str, recorder: "Recorder", bandwidth: float, arithmetic: Callable[[int | None], float]) -> None:
    """`arithmetic` gives the multiply-adds a second for a kernel's largest code."""
    steps, totals, python = len(recorder.steps), recorder.totals(), recorder.python_seconds()
    whole = python + sum(total.seconds for total in totals.values())
    least_in_all = 0.0  # seconds, if every kernel ran at its ceiling

    def time_cells(seconds: float) -> list[str]:
        return [f"{seconds / steps * 1e3:.3f}", f"{seconds / whole:.1%}"]

    _print_row(f"{name}, {steps} steps", ["ms a step", "share", "waiting", "GB/s", "G ma/s"], "of its ceiling")
    for label, total in sorted(totals.items(), key=lambda entry: -entry[1].seconds):
        seconds = total.seconds or 1e-12
        cells, ceiling = [*time_cells(seconds), f"{total.waiting / seconds:.0%}"], ""
        if total.multiply_adds:
            reading = total.bytes / bandwidth
            computing = total.multiply_adds / arithmetic(total.highest)
            least = max(reading, computing)
            least_in_all += least
            cells += [f"{total.bytes / seconds / 1e9:.1f}", f"{total.multiply_adds / seconds / 1e9:.0f}"]
            ceiling = f"{least / seconds:.0%} of {'memory' if reading > computing else 'arithmetic'}"
        _print_row(label, cells, ceiling)
    _print_row("Python", time_cells(python))
    waiting = sum(total.waiting for total in totals.values())
    _print_row("All", [f"{whole / steps * 1e3:.3f}", "100%", f"{waiting / whole:.0%}"], f"{least_in_all / whole:.0%}")


def _print_row(label: str, cells: list[str], ceiling: str = "") -> None:
    columns = "".join(f"{cell:>10}" for cell in cells)
    print(f"{label:<34}{columns:<50}  {ceiling}".rstrip())


def _dump(recorder: "Recorder", folder: Path) -> None:
    from canter.compiler.codegen import listings
    from canter.compiler.kernel import Kernel

    folder.mkdir(parents=True, exist_ok=True)
    used = (each for launch in recorder.launches for each in (launch.kernel, *launch.arguments))
    for index, kernel in enumerate(dict.fromkeys(each for each in used if isinstance(each, Kernel))):
        for suffix, comment, text in zip(("ll", "s"), ";#", listings(kernel, recorder.target), strict=True):
            path = folder / f"{index:02}-{kernel.name}.{suffix}"
            path.write_text(f"{comment} {dict(kernel.settings)}\n{text}", encoding="utf-8")
