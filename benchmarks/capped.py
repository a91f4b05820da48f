"""A mixture of experts under a cap on memory, beside llama.cpp under the same cap. Linux only, with swap off.

Each run starts with the model out of the page cache, in a cgroup that is made for it under `--cgroup`.
"""

import hashlib
import json
import os
import random
import resource
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from common import add_llama_cpp, llama_cpp_version, medians, parser, print_setting, print_table, run, times

import canter

# Repacking would copy every expert into memory, and the cap would end the process.
LLAMA_CPP = "--repack 0 --load-mode mmap --lazy-mode on --ubatch-size 1024"


def time_canter(model, threads, prompt_tokens, max_tokens):
    """As llama-bench does: a warm-up, and then random tokens, which a high temperature gives in decode."""
    choices = random.Random(0).choices
    with canter.load(model, threads=threads, lookahead="off", prefix_cache=False, context=2 * prompt_tokens) as llm:
        digest = hashlib.sha256()

        def rate(prompt_length, length):
            prompt, start = choices(range(llm.info.vocabulary), k=prompt_length), time.perf_counter()
            result = llm.generate(prompt, max_tokens=length, temperature=5, seed=0, ignore_eos=True, logprobs=0)
            seconds = time.perf_counter() - start
            digest.update(repr((result.tokens, result.logprobs)).encode())
            return max(prompt_length, length) / seconds

        rate(prompt_tokens, 1)
        figures = {"prefill": rate(prompt_tokens, 1), "decode": rate(1, max_tokens)}
        digest.update(llm.engine.logits(range(8)))
        return figures | {"digest": int(digest.hexdigest()[:12], 16)}


@contextmanager
def capped(parent, size):
    """The start of a command line that runs the rest under the cap."""
    group = Path(tempfile.mkdtemp(prefix="canter-", dir=parent))
    try:
        limit = group / "memory.max" if (group / "memory.max").exists() else group / "memory.limit_in_bytes"
        limit.write_text(str(size))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    finally:
        group.rmdir()


def run_cold(model, given, *command):
    """The command's JSON, and the gigabytes that it read from disk."""
    with model.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    with capped(given.cgroup, int(model.stat().st_size * given.share)) as prefix:
        output = json.loads(run(*prefix, *command)[0])
    return output, (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before) * 512 / 1e9


def canter_command(model, given):
    sizes = "--threads", given.threads, "--prompt-tokens", given.prompt_tokens, "--max-tokens", given.max_tokens
    return sys.executable, Path(__file__), model, *sizes, "--alone"


def ours(model, given):
    figures, read = run_cold(model, given, *canter_command(model, given))
    return figures | {"read": read}


def theirs(model, given, flags):
    sizes = "-t", given.threads, "-p", given.prompt_tokens, "-n", given.max_tokens, "-r", 1
    command = given.llama_cpp / "llama-bench", "-m", model, *sizes, *flags.split(), "-o", "json"
    (prefill, decode), read = run_cold(model, given, *command)
    return {"prefill": prefill["avg_ts"], "decode": decode["avg_ts"], "read": read}


def compare(model, given):
    resident = json.loads(run(*canter_command(model, given))[0])  # which also compiles most kernels
    runners = {"Canter": partial(ours, model, given)}
    for flags in (given.llama_flags or [LLAMA_CPP]) if given.llama_cpp else ():
        runners[f"llama.cpp {flags}"] = partial(theirs, model, given, flags)
    results = medians(runners, given.rounds)
    own = results["Canter"]
    if own["digest"] != resident["digest"]:
        sys.exit("Canter's results under the cap differ from those with everything in memory")
    rows = [["Canter, with no cap: the same bits", resident["prefill"], resident["decode"], "", "", ""]]
    for name, each in results.items():
        ratios = (times(own[test] / each[test]) for test in ("prefill", "decode"))
        rows.append([name, each["prefill"], each["decode"], each["read"], *ratios])
    title = f"{model.name}, under a cap of {model.stat().st_size * given.share / 1e9:.2f} GB, in tokens/s"
    print_table(title, ["Engine", "Prefill", "Decode", "GB read", "Canter's prefill", "Canter's decode"], rows)


def main():
    made = parser(__doc__)
    add_llama_cpp(made)
    made.add_argument("--llama-flags", action="append", help=f"one setting to try, in place of: {LLAMA_CPP}")
    made.add_argument("--cgroup", type=Path, metavar="FOLDER", help="a memory cgroup in which you may make others")
    made.add_argument("--share", type=float, default=0.5, help="of the file's size, which is the cap")
    made.add_argument("--prompt-tokens", type=int, default=512)
    made.add_argument("--max-tokens", type=int, default=64)
    made.add_argument("--alone", action="store_true", help="time Canter once, with no cap, and print JSON")
    given = made.parse_args()
    if given.alone:
        print(json.dumps(time_canter(given.models[0], given.threads, given.prompt_tokens, given.max_tokens)))
        return
    if not given.cgroup:
        made.error("--cgroup is needed")
    print_setting(given.threads, [llama_cpp_version(given.llama_cpp)] if given.llama_cpp else [])
    for model in given.models:
        compare(model, given)


if __name__ == "__main__":
    main()
