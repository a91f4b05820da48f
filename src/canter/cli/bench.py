"""`canter bench`: prefill, decode and memory, beside what this machine's memory can deliver."""

import json
import time
from statistics import median
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from canter.api.options import LoadOptions
from canter.cli.options import AsJson, ModelArgument, load_adapted
from canter.cli.terminal import print_table, size
from canter.cli.workload import Depth, MaxTokens, PromptTokens, RandomPrompts
from canter.errors import RequestError

if TYPE_CHECKING:
    from canter.api.llm import LLM


def bench(
    model: ModelArgument,
    *,
    prompt_tokens: PromptTokens = 512,
    max_tokens: MaxTokens = 128,
    depth: Depth = 0,
    streams: Annotated[int, Option(min=1, max=1024, help="Sequences that run together.")] = 1,
    repeats: Annotated[int, Option(min=1, help="Runs of each test, of which the median is shown.")] = 3,
    as_json: AsJson = False,
    load: LoadOptions,
) -> None:
    """Time prefill and decode on random tokens, with lookahead off."""
    import psutil

    from canter.runtime import copy_bandwidth, read_bandwidth

    start = time.perf_counter()
    with load_adapted(model, load, lookahead="off", prefix_cache=depth > 0) as llm:
        load_seconds = time.perf_counter() - start
        decode_length = depth + max_tokens + 2 if max_tokens else 0
        if (needed := max(prompt_tokens + 1, decode_length)) > llm.info.context:
            raise RequestError(f"the tests need {needed:,} tokens, and the context has {llm.info.context:,}")
        tests = _Tests(llm, streams)
        warm_up_length = min(prompt_tokens, 512 // streams) or 1
        tests.decode(tests.prompts(warm_up_length), min(max_tokens, 4))  # touches the buffers
        prefill = [tests.prefill(prompt_tokens) for _ in range(repeats if prompt_tokens else 0)]
        # Decode's prompts are read beforehand into the prefix cache, so that no stream decodes beside a prefill.
        # A prompt's last token is never taken from the cache, and nor is the rest of that token's page.
        prompts = tests.prompts(depth + 1)
        if depth and max_tokens:
            llm.generate_many(prompts, max_tokens=1)
        decode = [tests.decode(prompts, max_tokens) for _ in range(repeats if max_tokens else 0)]
        facts: dict[str, Any] = {
            "model": llm.info.name,
            "format": llm.info.format,
            "target": llm.engine.target,
            "threads": llm.engine.threads,
            "prompt_tokens": prompt_tokens,
            "max_tokens": max_tokens,
            "depth": depth,
            "streams": streams,
            "load_seconds": load_seconds,
            "prefill_tokens_per_second": median(prefill) if prefill else None,
            "decode_tokens_per_second": median(decode) if decode else None,
            "prefill_samples": prefill,
            "decode_samples": decode,
            "weight_bytes": llm.info.weight_bytes,
            "step_weight_bytes": llm.engine.step_weight_bytes(),
            "resident_bytes": psutil.Process().memory_info().rss,
        }
        if split := llm.split:
            facts["rank_weight_bytes"] = split.weight_bytes
            facts["exchanges"], facts["gathered_bytes"] = len(split.gathered_bytes), sum(split.gathered_bytes)
    on_gpu = facts["target"] == "cuda"
    facts["bandwidth_bytes_per_second"] = copy_bandwidth() if on_gpu else read_bandwidth(facts["threads"])
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        print_table(_rows(facts))


class _Tests:
    """Each gives tokens a second, over all streams."""

    def __init__(self, llm: "LLM", streams: int) -> None:
        self._llm = llm
        self._streams = streams
        self._prompts = RandomPrompts(llm.info.vocabulary)

    def prompts(self, length: int) -> list[list[int]]:
        return self._prompts.take(self._streams, length)

    def prefill(self, length: int) -> float:
        prompts = self.prompts(length)
        start = time.perf_counter()
        self._llm.generate_many(prompts, max_tokens=1, temperature=0)
        return self._streams * length / (time.perf_counter() - start)

    def decode(self, prompts: list[list[int]], length: int) -> float:
        """From the first token of any stream, which a prefill gives, to the last of all."""
        results = self._llm.generate_many(
            prompts, max_tokens=length + 1, temperature=0, repetition_penalty=1, ignore_eos=True
        )
        usages = [result.usage for result in results]
        first = min(usage.queue_seconds + usage.prompt_seconds for usage in usages)
        last = max(usage.queue_seconds + usage.prompt_seconds + usage.completion_seconds for usage in usages)
        return sum(usage.completion_tokens - 1 for usage in usages) / max(last - first, 1e-9)


def _rows(facts: dict[str, Any]) -> dict[str, str]:
    bandwidth, weights, streams = facts["bandwidth_bytes_per_second"], facts["weight_bytes"], facts["streams"]
    in_streams = f" in {streams} streams" if streams > 1 else ""
    rows = {"Model": "{model}, {format}".format_map(facts), "Machine": "{target}, {threads} threads".format_map(facts)}
    if rate := facts["prefill_tokens_per_second"]:
        rows["Prefill"] = f"{rate:,.1f} tokens/s ({facts['prompt_tokens']:,} tokens{in_streams})"
    if rate := facts["decode_tokens_per_second"]:
        rows["Decode"] = f"{rate:,.1f} tokens/s ({facts['max_tokens']:,} tokens after {facts['depth']:,}{in_streams})"
        streamed = facts["step_weight_bytes"] * rate / streams
        rows["Weights x steps"] = f"{size(streamed)}/s, {streamed / bandwidth:.0%} of the bandwidth"
    rows["Bandwidth"] = f"{size(bandwidth)}/s, measured"
    rows["Memory"] = f"{size(facts['resident_bytes'])} resident, {size(weights)} of it weights"
    if shares := facts.get("rank_weight_bytes"):
        rows["Ranks' weights"] = f"{', '.join(map(size, shares))}; threads and memory are rank 0's"
        rows["Exchanges"] = f"{facts['exchanges']} a step, which gather {size(facts['gathered_bytes'])} a token"
    rows["Load"] = f"{facts['load_seconds']:.2f} s"
    return rows
