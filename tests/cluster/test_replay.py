"""The front and its replicas in one process, with scripted engines and a connection that can be cut."""

import asyncio
import pickle
import random
import threading
from contextlib import aclosing, closing, contextmanager
from copy import copy
from dataclasses import replace
from itertools import pairwise

import pytest

from canter.api.options import Options
from canter.api.protocol import Chat, Chunk, Completion, Request, ToolCallDelta
from canter.api.replay import Transcript
from canter.api.results import merge
from canter.cluster import fleet, link, replica
from canter.cluster.fleet import Fleet
from canter.cluster.loading import Cluster
from canter.cluster.replica import Replica
from canter.decoding.job import Load, Token
from canter.decoding.limits import Limits
from canter.errors import CanterError, ContextLengthError, ModelError, RequestError, ResourceError
from canter.text.tools.formats import _SIGNS
from tests.api.scripted import HI, one_by_one, scripted
from tests.server.harness import wait_until

TEXT = "Grüße from one replica, or from the next"


class Fake(Replica):
    """It dies, or falls silent, in place of each report that would take it past `lasts` tokens."""

    def __init__(self, steps=None, lasts=None, silent=False, context=4096, paced=False):
        self.llm = scripted(*steps or one_by_one(TEXT), paced=paced or lasts is not None)
        self.engine, self.lasts, self.silent = self.llm.engine, lasts, silent
        self.engine.limits = Limits(context, self.engine.limits.vocabulary, self.engine.limits.vocabulary, False)
        self.engine.load = lambda: Load(len(self.engine.jobs) - len(self.engine.cancelled), 0, 0, 0, 100, 0)
        super().__init__(lambda: self.llm)

    async def reports(self, session):
        tokens = 0
        self.engine.allow(self.lasts) if self.lasts else None
        async with aclosing(super().reports(session)) as reports:
            async for report in reports:
                yield pickle.loads(pickle.dumps(report))
                tokens += sum(len(getattr(item, "tokens", ())) for _, item in report.items)
                if self.lasts and tokens >= self.lasts:
                    await asyncio.sleep(60 if self.silent else 0)
                    raise ConnectionError("killed")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(replica, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(replica, "HEARTBEAT_SECONDS", 0.02)


@contextmanager
def cluster_of(*fakes):
    with closing(Fleet(fakes)) as made:
        yield Cluster(copy(fakes[0].llm.preprocessor), made)


def answers(cluster, given=None, n=1, stream=True, **options):
    async def collect():
        prepared = cluster.prepare(Request(given or Completion("Hi"), Options(**options), n))
        return [chunk async for chunk in cluster.chunks(prepared, stream=stream)]

    chunks = asyncio.run(asyncio.wait_for(collect(), 60))
    assert sum(chunk.finish_reason is not None for chunk in chunks) == n
    return [merge([chunk for chunk in chunks if chunk.index == index]) for index in range(n)]


@pytest.mark.parametrize(("n", "lasts"), [(1, 1), (1, 3), (1, 20), (3, 50)])
def test_an_answer_goes_on_from_where_its_replica_died_with_the_same_seed(n, lasts):
    first, second = Fake(lasts=lasts), Fake()
    with cluster_of(first, second) as cluster:
        for answer in answers(cluster, n=n):
            assert answer.text == TEXT
            assert [[token.id] for token in answer.tokens] == one_by_one(TEXT)
    assert first.engine.jobs == second.engine.jobs


def test_a_replica_that_falls_silent_is_given_up(monkeypatch):
    monkeypatch.setattr(link, "_SILENCE_SECONDS", 0.5)
    with cluster_of(Fake(lasts=5, silent=True), Fake()) as cluster:
        assert answers(cluster)[0].text == TEXT


def test_a_request_waits_for_a_restart_but_kills_only_three_replicas(monkeypatch):
    monkeypatch.setattr(link, "_RETRY_SECONDS", 0.01)
    with cluster_of(only := Fake(lasts=2)) as cluster, pytest.raises(ResourceError, match="3 replicas in turn"):
        answers(cluster)
    assert len(only.engine.jobs) == 3


def test_a_request_does_not_wait_for_ever(monkeypatch):
    with cluster_of(Fake(lasts=2)) as cluster, pytest.raises(ResourceError, match="down for"):
        monkeypatch.setattr(fleet, "_OUTAGE_SECONDS", 0.01)
        answers(cluster)


def test_a_replica_with_another_model_cannot_continue_an_answer():
    with cluster_of(Fake(lasts=5), Fake(["Else"])) as cluster, pytest.raises(CanterError, match="another answer"):
        answers(cluster)


def test_leaving_cancels_the_job_and_the_load_is_the_sum():
    async def leave(cluster):
        async with aclosing(cluster.chunks(cluster.prepare(Request(Completion("Hi"))))) as chunks:
            await anext(chunks)
            assert (cluster.load().running, cluster.load().bytes_budget) == (1, 200)

    with cluster_of(first := Fake(paced=True), Fake()) as cluster:
        first.engine.allow()
        asyncio.run(leave(cluster))
        wait_until(lambda: cluster.load().running == 0)
        assert first.engine.cancelled == first.engine.sequences


def test_errors_keep_their_class_and_field_and_are_not_replayed():
    first, second = Fake(["a", RequestError("no such text", "regex")]), Fake()
    with cluster_of(first, second) as cluster, pytest.raises(RequestError) as raised:
        answers(cluster)
    assert (raised.value.field, second.engine.jobs) == ("regex", [])


def test_the_front_refuses_what_one_process_would_and_keeps_to_the_smallest_context():
    with cluster_of(first := Fake(), Fake(context=12)) as cluster:
        with pytest.raises(RequestError, match="regex"):
            cluster.prepare(Request(Completion("Hi"), Options(regex="(")))
        with pytest.raises(ContextLengthError):
            cluster.prepare(Request(Completion([1] * 5000)))
        assert not first.engine.jobs
        [answer] = answers(cluster, Completion([1] * 8), stream=False)
        assert (len(answer.tokens), answer.finish_reason) == (4, "length")


def test_stops_and_grammars_act_on_the_replica():
    with cluster_of(only := Fake()) as cluster:
        [answer] = answers(cluster, Chat(HI), stop=" from", regex=".*")
    assert (answer.text, answer.stop) == ("Grüße", " from")
    assert only.engine.sequences[0].cursor


@pytest.mark.parametrize("format", [format for format, _ in _SIGNS])
def test_every_call_format_can_be_sent_to_a_replica(format):
    assert pickle.loads(pickle.dumps(format)).markers == format.markers


def test_a_model_that_cannot_load_is_reported_as_itself():
    def fail():
        raise ModelError("the weights are cut off")

    with pytest.raises(ModelError, match="cut off"):
        Fleet([Fake(), Replica(fail)])


@pytest.mark.parametrize("seed", range(20))
def test_runs_that_are_cut_anywhere_join_into_one_answer(seed):
    choose = random.Random(seed)

    def steps(run):
        calls = [ToolCallDelta(0, f"a{run}", "f"), ToolCallDelta(0, arguments="{"), ToolCallDelta(0, arguments="}")]
        parts = [Chunk(reasoning="Hm", prompt_tokens=[Token(9)]), Chunk(), Chunk(text="So"), Chunk(text=", so")]
        parts += [Chunk(tool_calls=[call]) for call in (*calls, ToolCallDelta(1, f"b{run}", "g", "{}"))]
        return [*(replace(part, tokens=[Token(id)]) for id, part in enumerate(parts)), Chunk(finish_reason="stop")]

    transcript, heard = Transcript(), []
    for run, end in enumerate([choose.randint(1, 8), choose.randint(1, 8), 9]):
        cuts = sorted({0, end, *choose.choices(range(end), k=3)})
        heard += filter(None, (transcript.news(merge(steps(run)[a:b])) for a, b in pairwise(cuts)))
        transcript.rewind()
    assert [call.name for chunk in heard for call in chunk.tool_calls if call.id or call.name] == ["f", "g"]
    assert sum(bool(chunk.prompt_tokens) for chunk in heard) == 1
    whole, expected = merge(heard), merge(steps(0))
    assert replace(whole, tool_calls=()) == replace(expected, tool_calls=())
    assert [call.arguments for call in whole.tool_calls] == ["{}", "{}"]


def test_grammars_that_a_replica_is_compiling_hold_up_no_plain_request():
    fake, release, groups = Fake(), threading.Event(), []
    with_constraint = fake.llm.preprocessor.with_constraint

    def slow_compile(prepared):
        groups.append(prepared.job.group)
        if prepared.answer_format.needs_grammar:
            release.wait(60)
        return with_constraint(prepared)

    async def ask(cluster):
        slow = [cluster.prepare(Request(Completion("Hi"), Options(regex=".*"), group="slow")) for _ in range(40)]
        waiting = [asyncio.ensure_future(anext(cluster.chunks(each))) for each in slow]
        await asyncio.sleep(0)
        quick = cluster.prepare(Request(Completion("Hi"), group="quick"))
        text = "".join([chunk.text async for chunk in cluster.chunks(quick)])
        assert not any(task.done() for task in waiting)
        return text

    with cluster_of(fake) as cluster:
        fake.llm.preprocessor.with_constraint = slow_compile
        try:
            assert asyncio.run(asyncio.wait_for(ask(cluster), 20)) == TEXT
            assert sorted(groups) == ["quick", "slow", "slow"]
        finally:
            release.set()
