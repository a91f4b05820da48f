"""Real prompts through `canter serve` and llama-server, one at a time, timed at the client."""

import time
from contextlib import ExitStack
from pathlib import Path

import prompts
from common import add_llama_cpp, in_turn, llama_cpp_version, parser, print_setting, print_table, times
from servers import canter_serve, events, ik_llama_server, llama_server, serving

SAMPLING = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}  # llama-server's defaults, given to all
# So that all the servers fit in memory at once. No prompt comes twice, so a cache of them would gain nothing.
PEERS_MEMORY = ["--ctx-size", 4096, "--cache-ram", 0]
PEERS_DRAFTERS = {  # the flags for guesses from the text, and for those of a draft model
    "llama-server": (
        ["--spec-type", "ngram-simple"],
        ["--spec-type", "draft-simple", "--spec-draft-n-max", 3, "--spec-draft-p-min", 0.5],
    ),
    "ik_llama.cpp": (
        ["--spec-type", "suffix:n_max=8,n_min=2,suffix_min_match_len=3"],
        ["--spec-type", "draft:n_max=2,p_min=0.5"],
    ),
}


def generate(port, messages, **options):
    """From the first token to the last event."""
    start = time.perf_counter()
    answer = events(port, "/v1/chat/completions", messages=messages, **SAMPLING, **options)
    texts = [when for when, event in answer for choice in event["choices"] if choice["delta"].get("content")]
    tokens = answer[-1][1]["usage"]["completion_tokens"]
    if not texts:
        return {}
    return {"tokens": tokens - 1, "seconds": answer[-1][0] - texts[0], "answers": 1, "waited": texts[0] - start}


def engines(model, given):
    """Each engine's command with each of its drafters, by the names of both."""
    commands = {("Canter", "default"): canter_serve(model, given.threads)}
    if given.draft:
        commands["Canter", "draft model"] = [*commands["Canter", "default"], "--draft", given.draft]
    peers = {"llama-server": llama_server(given.llama_cpp, model, given.threads)}
    if given.ik_llama_cpp:
        peers["ik_llama.cpp"] = ik_llama_server(given.ik_llama_cpp, model, given.threads)
    for peer, program in peers.items():
        command = [*program, *PEERS_MEMORY]
        from_text, from_model = PEERS_DRAFTERS[peer]
        commands[peer, "default"] = command
        commands[peer, "text drafts"] = [*command, *from_text]
        if given.draft:
            commands[peer, "draft model"] = [*command, "-md", given.draft, *from_model]
    return commands


def measure(commands, temperature, workload, given):
    """Each table starts the servers afresh, since drafters learn from what they see."""
    tally = prompts.Tally()
    with ExitStack() as stack:
        ports = {name: stack.enter_context(serving(command))[1] for name, command in commands.items()}
        for port in ports.values():
            generate(port, [{"role": "user", "content": "Hello"}], temperature=temperature, max_tokens=8)
        time.sleep(2)  # Canter warms up when it is first idle, which must not fall in a peer's turn
        for turn, (category, messages) in enumerate(workload):
            for name in in_turn(ports, turn + turn // len(ports)):
                amounts = generate(
                    ports[name], messages, temperature=temperature, seed=turn, max_tokens=given.max_tokens
                )
                tally.add(category, name, **amounts)
    return tally


def main():
    made = parser(__doc__, rounds=False)
    add_llama_cpp(made, required=True)
    made.add_argument("--ik-llama-cpp", type=Path, metavar="FOLDER", help="the folder of ik_llama.cpp's programs")
    prompts.add_arguments(made)
    made.add_argument("--draft", type=Path, metavar="FILE", help="also run each engine with this draft model")
    made.add_argument("--by-category", action="store_true", help="a table for each category of Spec-Bench too")
    given = made.parse_args()
    workload = prompts.read(given)
    for model in given.models:
        commands = engines(model, given)
        for temperature in given.temperatures:
            tally = measure(commands, temperature, workload, given)
            for group in tally.groups() if given.by_category else {prompts.ALL, prompts.EDITING} & {*tally.groups()}:
                rates = {name: tally.rate(group, name) for name in commands}
                best_peer = max(rate for (engine, _), rate in rates.items() if engine != "Canter")
                rows = [
                    [*name, rate, times(rate / best_peer), 1e3 * tally.ratio(group, name, "waited", "answers")]
                    for name, rate in rates.items()
                ]
                heads = ["Engine", "Drafter", "Tokens a second", "To the best peer", "ms to the first token"]
                print_table(f"{model.stem}, {group}, temperature {temperature:g}:", heads, rows)
    print_setting(given.threads, [llama_cpp_version(given.llama_cpp)])


if __name__ == "__main__":
    main()
