"""Which replica a prompt goes to, and how replicas divide their hosts."""

import pytest

from canter.cluster import routing
from canter.cluster.routing import Router
from canter.cluster.shares import cores_each, threads_each

IDLE = {0: 0, 1: 0, 2: 0}
SYSTEM = list(range(64))


def test_new_conversations_spread_out_and_each_returns_to_its_replica():
    router = Router(3)
    firsts = [[token] * 40 for token in range(3)]
    homes = [router.route(first, IDLE) for first in firsts]
    assert sorted(homes) == [0, 1, 2]
    for first, home in zip(firsts, homes, strict=True):
        assert router.route([*first, *SYSTEM], IDLE | {home: 1}) == home


@pytest.mark.parametrize(("own", "other", "stays"), [(1, 0, True), (2, 0, False), (26, 20, True), (27, 20, False)])
def test_an_overloaded_replica_is_passed_over(own, other, stays):
    router = Router(2)
    router.route(SYSTEM, {1: 0})
    assert (router.route(SYSTEM, {0: other, 1: own}) == 1) == stays


def test_the_longest_prefix_wins_and_a_shared_one_goes_to_the_least_busy():
    router = Router(2)
    router.route(SYSTEM + [1] * 32, {0: 0})
    router.route(SYSTEM + [2] * 32, {1: 0})
    assert router.route(SYSTEM + [2] * 64, {0: 0, 1: 1}) == 1
    assert router.route(SYSTEM + [3] * 32, {0: 1, 1: 0}) == 1
    assert router.route(SYSTEM + [4] * 32, {0: 0, 1: 1}) == 0


def test_prefixes_are_forgotten_when_old_or_when_their_replica_restarts(monkeypatch):
    monkeypatch.setattr(routing, "_REMEMBERED", 4)
    router = Router(2)
    router.route(SYSTEM, {1: 0})
    router.route([7] * 64, {1: 0})
    assert router.route(SYSTEM, {0: 0, 1: 1}) == 0
    router.forget(1)
    assert router.route([7] * 64, {0: 0, 1: 1}) == 0


@pytest.mark.parametrize(
    ("hosts", "replicas", "cores"),
    [([16], 1, 16), ([16], 3, 5), ([2], 3, 0.66), ([0, 8, 8], 2, 8), ([8, 8], 3, 4), ([32, 8], 5, 8), ([0], 1, 0)],
)
def test_replicas_reserve_the_most_cores_that_let_them_all_fit(hosts, replicas, cores):
    assert cores_each(hosts, replicas) == cores


def test_a_replica_takes_its_part_of_the_physical_cores():
    assert [threads_each(8, 8 / 16), threads_each(49, 1 / 49 * 2), threads_each(2, 0.33)] == [4, 2, 1]


def test_a_prefix_draws_only_prompts_of_its_own_salt():
    router = Router(2)
    router.route(SYSTEM, {1: 0}, b"one")
    assert router.route(SYSTEM, {0: 0, 1: 1}, b"two") == 0
    assert router.route(SYSTEM, {0: 0, 1: 1}, b"one") == 1
