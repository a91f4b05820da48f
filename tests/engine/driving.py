"""Ways to drive a tiny model: through the engine, or one batch at a time."""

import functools
import threading
from array import array
from contextlib import closing

import numpy as np

from canter.decoding.drafter import Drafter, depth_limit
from canter.decoding.settings import Sampling
from canter.decoding.trees import tree_of, usable_prefixes
from canter.devices.cpu import Device
from canter.engine import Engine
from canter.engine.cache import Cache
from canter.engine.job import Job
from canter.graph.batch import MAX_ROWS, Segment, Tree
from canter.models import open_model, trace
from canter.runtime import Plan, Program
from tests.tiny import CONTEXT, MODELS, VOCABULARY

BOTH_KINDS = ["llama", "recurrentgemma"]
EVERY_OP = [*BOTH_KINDS, "qwen35moe", "moonlight"]  # between them; the other architectures are slow tests


@functools.cache
def graph_of(name, context=CONTEXT):
    return trace(open_model(MODELS[name]), context)


def engine_of(name, context=CONTEXT, **options):
    return closing(Engine(graph_of(name, context), context=context, **{"lookahead": "off"} | options))


def random_tokens(rng, count):
    return rng.integers(0, VOCABULARY, count).tolist()


class Heard:
    """A listener that keeps everything. `each` is called with it after every token."""

    def __init__(self, each=None):
        self.tokens, self.scores, self.ending, self.usage = [], None, None, None
        self._each, self._ended = each, threading.Event()

    def scored(self, tokens):
        self.scores = tokens

    def accept(self, token):
        self.tokens.append(token)
        return self._each is None or self._each(self) is not False

    def flush(self):
        pass

    def finish(self, ending, usage):
        self.ending, self.usage = ending, usage
        self._ended.set()

    def fail(self, error):
        self.finish(error, None)

    def wait(self):
        assert self._ended.wait(120)
        return self

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def output(self):
        """All that must not depend on how it was computed."""
        assert self.ending in ("stop", "length"), self.ending
        return self.ending, [token._replace(guessed=False) for token in self.tokens], self.scores


def job(prompt, max_tokens=24, *, each=None, end_tokens=(), score_prompt=False, constraint=None, **sampling):
    sampling = Sampling(**{"logprobs": 5} | sampling)
    return Job(prompt, Heard(each), sampling, max_tokens, frozenset(end_tokens), constraint, score_prompt)


def run(engine, *jobs):
    engine.submit(jobs)
    return [each.listener.wait() for each in jobs]


class Scripted(Drafter):
    """It knows the answers, and hides a stretch of each among wrong guesses. Random models rarely accept any other."""

    def __init__(self, texts, rng):
        self._texts, self._rng = texts, rng
        self.off_first_branch = self.accepted = 0

    def propose(self, answers, rows, spare):
        return [tree_of(list(self._paths(answer))[: spare // len(answers)]) for answer in answers]

    def observe(self, answer, tree, choices, path):
        self.accepted += len(path)
        self.off_first_branch += list(path) != list(range(len(path)))

    def _paths(self, answer):
        known = answer.tokens.tolist()
        truth = next(text for text in self._texts if text[: len(known)] == known)[len(known) :]
        branches = [truth[: self._rng.integers(7)]]
        branches += [truth[: self._rng.integers(4)] + random_tokens(self._rng, 2) for _ in range(self._rng.integers(4))]
        self._rng.shuffle(branches)
        for branch in branches:
            yield from usable_prefixes(branch, depth_limit(answer), answer.end_tokens)


class Stepping:
    """A program and its cache, with no scheduler between them and the test."""

    def __init__(self, name, quantize=None, threads=2, target=None, device=None, budget=1 << 28):
        plan = Plan.of(graph_of(name), quantize)
        self._device = device or Device(threads, target)
        self.cache = Cache(plan.state, budget, budget, prefixes=True, reserve=self._device.reserve)
        self._program = Program(plan, self._device, self.cache.memory, CONTEXT)
        self._run = self._device.bind(self._program.launches)

    def close(self):
        self._device.close()

    def open(self, tokens, cached=False):
        return self.cache.open(array("i", tokens), len(tokens) - 1 if cached else 0)

    def step(self, *parts):
        """Each part is (lease, its tokens, trunk length, tree, accepted path). Returns each part's logits."""
        segments = []
        for lease, tokens, trunk, tree, _ in parts:
            assert self.cache.reserve(lease, trunk, len(tree.tokens))
            segments.append(
                Segment(lease.length, tokens[lease.length :][:trunk], tree, trunk, lease.tables, lease.slots)
            )
        self._program.inputs.write(segments)
        self._run()
        ends = np.cumsum([len(segment.trunk) + len(segment.tree.tokens) for segment in segments])
        logits = np.split(self._program.logits[: ends[-1]].copy(), ends[:-1])
        for lease, tokens, trunk, _, path in parts:
            rows = [*range(trunk), *(trunk + node for node in path)]
            self._program.attention.move(self.cache.moves(lease, rows))
            self.cache.commit(lease, array("i", tokens), rows)
        return logits

    def read(self, lease, tokens, chunk=MAX_ROWS):
        """The logits of the tokens that the lease has yet to read."""
        logits = [np.empty((0, VOCABULARY), np.float32)]
        while left := len(tokens) - lease.length:
            logits += self.step((lease, tokens, min(left, chunk), Tree(), ()))
        return np.concatenate(logits)

    def cold(self, tokens, chunk=MAX_ROWS):
        lease = self.open(tokens)
        logits = self.read(lease, tokens, chunk)
        self.cache.close(lease)
        return logits
