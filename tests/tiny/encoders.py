"""Tiny random embedders and rerankers, and what sentence-transformers gives for TEXTS. make_encoders.py wrote them."""

from pathlib import Path

import numpy as np

HERE = Path(__file__).parent.with_name("tiny-encoders")
CONTEXT = 256
EMBEDDERS = ("bert", "xlm-roberta", "nomic", "embedding-gemma", "qwen3-embedding")
RERANKERS = ("bert-reranker", "xlm-roberta-reranker", "qwen3-reranker")
QUERY = "Who winds the clock?"
STORY = "The keeper climbs the steps at dusk, trims the wick and winds the clock. "
TEXTS = ["a", "The keeper's Café, 灯台!", STORY.strip(), "two  spaces\tand a tab", (STORY * 3).strip()]
TOO_LONG = STORY * 40  # its expected row is the last, and is that of the text cut short


def model(name, kind="folder"):
    return HERE / name if kind == "folder" else HERE / name / "model.gguf"


def expected(name):
    return np.load(HERE / name / "expected.npy")
