"""The host sleeps when no sequence is ready, so whatever makes one ready must wake it."""

from concurrent.futures import Future
from types import SimpleNamespace

from canter.engine.masking import Masking
from canter.graph.batch import Tree


class Answer:
    def __init__(self):
        self.cursor = SimpleNamespace(busy=False, slow=False, ready=False, ending=None)
        self.cursor.settle, self.cursor.prune = lambda: None, lambda tree, deadline: None


def test_an_answer_whose_late_pruning_is_done_by_the_next_step_is_not_left_waiting():
    wakes, answer = [], Answer()
    masking = Masking(lambda: wakes.append(True))
    masking._quick_threads.submit = lambda *task: Future()  # threads that get no core
    assert masking.prune({answer: Tree([5], [-1])}, alone=False) == {}
    masking.unsettled[answer] = "group"
    assert list(masking.settle(alone=True)) == []
    assert answer.cursor.ready or wakes
    assert list(masking.settle(alone=True)) == [] and answer.cursor.ready
