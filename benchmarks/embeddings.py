"""Passages a second, beside ONNX Runtime, sentence-transformers and llama.cpp, taken in turn with the same threads.

python benchmarks/embeddings.py MODEL TEXT_FILE [--onnx FILE ...] [--sentence-transformers] [--llama-server PATH GGUF]

MODEL is a sentence-transformers folder that takes the mean of its tokens. The peers need packages of their own. Each
gets its texts sorted by length, in batches of the size that serves it best, so that it pads little.
"""

import argparse
import json
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import tokenizers

import canter

BATCHES = (1, 4, 16)


def workloads(tokenizer, text, count):
    """Each text fits 512 tokens, so nothing is cut."""
    paragraphs = [line.strip() for line in text.splitlines() if len(line) > 40][:2000]
    whole = " ".join(paragraphs)[:200_000]
    offsets = tokenizer.encode(whole, add_special_tokens=False).offsets
    mixed = [paragraph for paragraph in paragraphs if len(tokenizer.encode(paragraph)) <= 256]
    return {
        "mixed": mixed[:count],
        "long": [whole[offsets[start][0] : offsets[start + 507][1]] for start in range(0, count * 128, 512)],
        "query": ["Who wound the clock of the lighthouse?"],
    }


def onnx_runtime(path, tokenizer, threads, size):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)

    def embed(texts):
        ids = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([len(each) for each in ids]), [None] * len(texts)
        for start in range(0, len(texts), size):
            batch = order[start : start + size]
            padded = np.array([ids[index] + [0] * (len(ids[batch[-1]]) - len(ids[index])) for index in batch])
            mask = (padded > 0).astype(np.int64)
            hidden = session.run(None, {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask})[0]
            for index, rows in zip(batch, hidden, strict=True):
                vectors[index] = rows[: len(ids[index])].mean(0)
        return np.array(vectors)

    return embed


def sentence_transformers(folder, threads):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(folder)
    model.max_seq_length = 512
    return {size: lambda texts, size=size: model.encode(texts, batch_size=size) for size in BATCHES[1:]}


def llama_server(program, gguf, threads, stack):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["-m", gguf, "--embedding", "--host", "127.0.0.1", "--port", port, "-t", threads, "-b", 512, "-ub", 512]
    server = stack.enter_context(subprocess.Popen([program, *map(str, flags)], stderr=subprocess.DEVNULL))
    stack.callback(server.terminate)

    def embed(texts):
        body = json.dumps({"input": texts}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/embeddings", body) as reply:
            return np.array([each["embedding"] for each in json.load(reply)["data"]])

    while server.poll() is None:
        with suppress(OSError):
            embed(["ready?"])
            return embed
        time.sleep(0.1)
    raise SystemExit("llama-server did not start")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--onnx", action="append", default=[])
    parser.add_argument("--sentence-transformers", action="store_true")
    parser.add_argument("--llama-server", nargs=2, action="append", default=[], metavar=("PATH", "GGUF"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--count", type=int, default=64, help="mixed passages")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    tokenizer = tokenizers.Tokenizer.from_file(f"{given.model}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    with ExitStack() as stack:
        engines = {}
        for quantize in (None, "q8_0"):
            llm = stack.enter_context(canter.load(given.model, quantize=quantize, threads=given.threads, context=512))
            engines[f"Canter {quantize or 'float'}"] = {"any": llm.embed}
        for path in given.onnx:
            sessions = {size: onnx_runtime(path, tokenizer, given.threads, size) for size in BATCHES}
            engines[f"ONNX Runtime {Path(path).name}"] = sessions
        if given.sentence_transformers:
            engines["sentence-transformers"] = sentence_transformers(given.model, given.threads)
        for program, gguf in given.llama_server:
            engines[f"llama.cpp {Path(gguf).name}"] = {"any": llama_server(program, gguf, given.threads, stack)}
        for work, texts in workloads(tokenizer, given.text.read_text(encoding="utf-8"), given.count).items():
            report(work, texts, engines, given.rounds, sum(map(len, tokenizer.encode_batch(texts))))


def report(work, texts, engines, rounds, tokens):
    exact, best, cosines = engines["Canter float"]["any"](texts), {}, {}
    for turn in range(rounds):
        for name, settings in engines.items():
            time.sleep(0.05)  # the last engine's threads stop spinning
            for size in [best[name][1]] if turn else settings:
                for _ in range(20 if len(texts) == 1 else 1):
                    start = time.perf_counter()
                    vectors = settings[size](texts)
                    best[name] = min(best.get(name, (np.inf,)), (time.perf_counter() - start, size))
            lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(exact, axis=1)
            cosines[name] = ((vectors * exact).sum(1) / lengths).min()
    print(
        f"\n| {work}: {len(texts)} texts, {tokens} tokens | Texts a second | Batch | Least cosine |\n|---|---|---|---|"
    )
    for name, (seconds, size) in best.items():
        print(f"| {name} | {len(texts) / seconds:.1f} | {size} | {cosines[name]:.5f} |")


if __name__ == "__main__":
    main()
