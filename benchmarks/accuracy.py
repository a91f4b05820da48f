"""Mean KL divergence from float32 arithmetic on the same dequantized weights, for Canter and llama.cpp."""

import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
from common import add_llama_cpp, llama_cpp_version, parser, print_setting, print_table, run, times

import canter
from canter.cli.perplexity import windows
from canter.graph import reference
from canter.models import open_model, trace

FLOOR = -16  # llama-perplexity saves no logprob below this, so both engines' sums stop there, as its own does


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def llama_cpp_logprobs(model, given, chunks):
    """For each window, what llama-perplexity saves: a row is a float32 scale and offset, then 16-bit codes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "logprobs"
        flags = ["-m", model, "-f", given.text, "-c", given.context, "-t", given.threads, "--chunks", len(chunks)]
        run(given.llama_cpp / "llama-perplexity", *flags, "--kl-divergence-base", path)
        with path.open("rb") as file:
            context, vocabulary, count = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
            tokens = np.fromfile(file, np.int32, count * context).reshape(count, context)
            if tokens[:, 1:].tolist() != [chunk[1:] for chunk in chunks]:
                raise SystemExit("llama.cpp cut the text into other tokens.")
            row = np.dtype([("scale", "f4"), ("offset", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
            for _ in range(count):
                rows = np.fromfile(file, row, context - 1 - context // 2)
                yield rows["codes"][:, :vocabulary] * rows["scale"][:, None] + rows["offset"][:, None]


def measure(model, given):
    """For each engine, its mean KL and how often its top token is the reference's."""
    graph = trace(open_model(model), given.context)
    scored = slice(given.context // 2, -1)
    with canter.load(model, threads=given.threads, context=given.context) as llm:
        with given.text.open(encoding="utf-8") as text:
            chunks = list(islice(windows(llm.tokenizer, text, given.context), given.chunks))
        engines = {"Canter": (log_softmax(llm.logits(chunk)[scored]) for chunk in chunks)}
        if given.llama_cpp:
            engines["llama.cpp"] = llama_cpp_logprobs(model, given, chunks)
        scores = {name: [] for name in engines}
        for chunk, *answers in zip(chunks, *engines.values(), strict=True):
            exact = log_softmax(reference.logits(graph, chunk)[scored])
            weights = np.where(exact > FLOOR, np.exp(exact), 0)
            for name, logprobs in zip(engines, answers, strict=True):
                divergence = (weights * (exact - logprobs)).sum(axis=-1).mean()
                scores[name].append((divergence, np.mean(exact.argmax(axis=-1) == logprobs.argmax(axis=-1))))
    return {name: np.mean(values, axis=0) for name, values in scores.items()}


def main():
    made = parser(__doc__, rounds=False)
    add_llama_cpp(made)
    made.add_argument("--text", type=Path, required=True, metavar="FILE", help="such as wikitext-2")
    made.add_argument("--context", type=int, default=512, help="tokens in a window; its second half is scored")
    made.add_argument("--chunks", type=int, default=16, help="windows")
    given = made.parse_args()
    rows = []
    for model in given.models:
        scores = measure(model, given)
        rows.append([model.stem, *(cell for kl, same in scores.values() for cell in (f"{kl:.5f}", f"{same:.1%}"))])
        if given.llama_cpp:
            rows[-1].append(times(scores["Canter"][0] / scores["llama.cpp"][0]))
    heads = ["Model", "Canter's KL", "Same top token"]
    heads += ["llama.cpp's KL", "Same top token", "KL to llama.cpp's"] if given.llama_cpp else []
    print_table(f"{given.text.name}, {given.chunks} windows of {given.context} tokens; lower is better:", heads, rows)
    print_setting(given.threads, [llama_cpp_version(given.llama_cpp)] if given.llama_cpp else [])


if __name__ == "__main__":
    main()
