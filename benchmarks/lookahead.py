"""Canter's lookahead against its own plain decoding, on real prompts. Each mode sees each prompt once."""

import time
from contextlib import ExitStack

import prompts
from common import in_turn, parser, print_setting, print_table, times

import canter
from canter.api.protocol import Chat, Request

MODES = ["auto", "jacobi", "draft"]  # the last is `auto` with a draft network


def alone(llm, batch, **options):
    """The first token comes from the prefill, so it is not counted."""
    [(_, messages)] = batch
    result = llm.chat(messages, **options)
    usage = result.usage
    return [result], {
        "tokens": usage.completion_tokens - 1,
        "seconds": usage.completion_seconds,
        "steps": usage.steps - 1,
    }


def together(llm, batch, **options):
    """The prompts go into the prefix cache first, so that the time is decoding's."""
    ids = [llm.prepare(Request(Chat(messages))).prompt for _, messages in batch]
    llm.generate_many(ids, max_tokens=1)
    start = time.perf_counter()
    results = llm.generate_many(ids, **options)
    seconds = time.perf_counter() - start
    tokens = sum(result.usage.completion_tokens for result in results)
    return results, {"tokens": tokens, "seconds": seconds, "steps": sum(result.usage.steps for result in results)}


def measure(model, temperature, workload, given):
    """Each table loads the model afresh, since `auto` learns from what it sees."""
    tally, modes = prompts.Tally(), ["off", *given.modes]
    settings = {mode: {"lookahead": mode, "draft": None} for mode in modes} | {"draft": {"draft": given.draft}}
    answer = alone if given.streams == 1 else together
    with ExitStack() as stack:
        llms = {
            mode: stack.enter_context(canter.load(model, threads=given.threads, **settings[mode])) for mode in modes
        }
        for llm in llms.values():
            llm.generate("Hello", max_tokens=8, temperature=temperature)
        for turn, start in enumerate(range(0, len(workload), given.streams)):
            batch, answers = workload[start : start + given.streams], set()
            for mode in in_turn(modes, turn + turn // len(modes)):
                results, amounts = answer(
                    llms[mode], batch, temperature=temperature, seed=turn, max_tokens=given.max_tokens
                )
                tally.add(batch[0][0] if given.streams == 1 else "mixed", mode, **amounts)
                answers.add(tuple(tuple(result.tokens) for result in results))
            if len(answers) > 1:
                raise SystemExit(f"The modes gave different answers to prompt {start}.")
    return tally


def main():
    made = parser(__doc__, rounds=False)
    prompts.add_arguments(made)
    made.add_argument("--modes", nargs="+", choices=MODES, default=["auto", "jacobi"], help="beside off")
    made.add_argument("--draft", default="auto", help="for the mode `draft`; by default, the model's own head")
    made.add_argument("--streams", type=int, default=1, help="prompts that run together")
    given = made.parse_args()
    workload = prompts.read(given)
    for model in given.models:
        for temperature in given.temperatures:
            tally, rows = measure(model, temperature, workload, given), []
            for group in tally.groups() if given.streams == 1 else ["mixed"]:
                rows.append([group, plain := tally.rate(group, "off")])
                for mode in given.modes:
                    rate = tally.rate(group, mode)
                    rows[-1] += [rate, times(rate / plain), f"{tally.rate(group, mode, per='steps'):.2f}"]
            heads = ["Category", "off", *(head for mode in given.modes for head in (mode, "To off", "Tokens a step"))]
            setting = f"{model.stem}, temperature {temperature:g}, {len(workload)} prompts, {given.streams} at a time"
            print_table(f"{setting}, in tokens a second:", heads, rows)
    print_setting(given.threads)


if __name__ == "__main__":
    main()
