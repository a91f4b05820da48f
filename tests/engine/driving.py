"""Ways to drive a tiny model: through the engine, or one batch at a time."""

import functools
import threading
from array import array
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from canter.cache import Cache, capacities_for
from canter.decoding.job import Job, Sampling
from canter.decoding.sequence import Sequence
from canter.devices.cpu import Device
from canter.devices.ledger import Demand, Ledger
from canter.engine import EngineSettings, open_engine
from canter.graph.batch import MAX_ROWS, Segment, Tree
from canter.graph.graph import Graph
from canter.lookahead.auto import Auto
from canter.lookahead.drafter import Drafter
from canter.lookahead.jacobi import Jacobi, JacobiSettings
from canter.lookahead.trees import tree_of, usable_prefixes
from canter.models import open_model, trace
from canter.runtime import Plan, Program, Runner, State, WeightStore
from tests.tiny import CONTEXT, MODELS, VOCABULARY

BOTH_KINDS = ["llama", "recurrentgemma"]
EVERY_OP = [*BOTH_KINDS, "qwen35moe", "moonlight"]  # between them; the other architectures are slow tests


@functools.cache
def graph_of(name, context=CONTEXT):
    return trace(open_model(MODELS[name]), context)


def engine_of(model, context=CONTEXT, *, quantize=None, lookahead="off", **settings):
    """`model` is a tiny model's name, a graph, or the tensor of its logits."""
    if not isinstance(model, Graph):
        model = graph_of(model, context) if isinstance(model, str) else Graph({"logits": model})
    drafters = {"auto": Auto(JacobiSettings()), "jacobi": Jacobi(JacobiSettings()), "off": None}
    drafter = drafters[lookahead] if isinstance(lookahead, str) else lookahead
    return closing(open_engine(Plan.of(model, quantize), EngineSettings(context=context, **settings), drafter))


def draft_eagerly(patch):
    """A tiny model's step is no dearer than its draft's, so time must be left out for drafting to go on."""
    for name, value in {"FURTHER": 1e6, "FIRST_STEPS": 1e9, "MOST_STEPS": 1e9, "MOST_DEPTH": 4}.items():
        patch.setattr(f"canter.lookahead.drafting.{name}", value)
    patch.setattr("canter.lookahead.pricing.Prices.growth", lambda self, rows: 1 + 0.06 / rows)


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


@dataclass(eq=False)
class Asked:
    """All that makes a sequence but the engine."""

    job: Job
    listener: Heard
    constraint: object
    sequence: Sequence | None = None


def job(prompt, max_tokens=24, *, each=None, end_tokens=(), constraint=None, logprobs=5, **options):
    sampling = Sampling(**{name: options.pop(name) for name in Sampling._fields if name in options})
    made = Job(prompt, max_tokens, frozenset(end_tokens), sampling, logprobs=logprobs, **options)
    return Asked(made, Heard(each), constraint)


def submit(engine, *jobs):
    for each in jobs:
        each.sequence = Sequence(each.job, each.listener, engine.limits, each.constraint)
    engine.submit(each.sequence for each in jobs)


def run(engine, *jobs):
    submit(engine, *jobs)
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
            yield from usable_prefixes(branch, answer.guess_depth(), answer.job.end_tokens)


class Stepping:
    """A runner and its cache, with no scheduler between them and the test."""

    def __init__(self, name, quantize=None, threads=2, target=None, device=None, budget=1 << 28):
        plan = Plan.of(graph_of(name), quantize)
        self._device = device or Device(threads, target)
        store = WeightStore(self._device)
        state = State(plan.state, capacities_for(plan.state, budget), store)
        self._runner = Runner(Program(plan, store, state, CONTEXT))
        account = Ledger().open(Demand(weight_bytes=0, cache_bytes=budget), available=budget)
        self.cache = account.holder = Cache(plan.state, account, state.release, prefixes=True)

    def close(self):
        self._device.close()

    def open(self, tokens, cached=False):
        return self.cache.open(array("i", tokens), len(tokens) - 1 if cached else 0)

    def step(self, *parts):
        """Each part is (lease, its tokens, trunk length, tree, accepted path). Returns each part's logits."""
        segments = []
        for lease, tokens, trunk, tree, _ in parts:
            assert self.cache.reserve(lease, trunk) and self.cache.reserve_guesses(lease, len(tree.tokens))
            pending = tokens[lease.length :][:trunk]
            # Of a model with LongRoPE, these tests take the long factors throughout.
            segments.append(Segment(lease.length, pending, tree, trunk, lease.tables, lease.slots, long=True))
        self._runner.run(segments)
        ends = np.cumsum([len(segment.trunk) + len(segment.tree.tokens) for segment in segments])
        logits = np.split(self._runner.outputs["logits"][: ends[-1]].copy(), ends[:-1])
        for lease, tokens, trunk, _, path in parts:
            self._runner.state.move(self.cache.moves(lease, trunk, path))
            self.cache.commit(lease, array("i", tokens), trunk, path)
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
