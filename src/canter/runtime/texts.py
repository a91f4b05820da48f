"""Running a graph over whole texts, which are packed without padding."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from canter.devices.device import Launch
from canter.graph.batch import Row
from canter.graph.ops import Linear
from canter.graph.outliers import Hadamard
from canter.graph.tensor import Tensor
from canter.graph.texts import SECOND, Pooling, Rotate, TextAttention
from canter.kernels.cpu import texts
from canter.kernels.cpu.texts import QUERIES, Queries
from canter.kernels.epilogue import Epilogue
from canter.runtime.plan import Plan
from canter.runtime.program import Program
from canter.runtime.state import State
from canter.runtime.store import WeightStore

CALL_WORK = 1 << 32  # multiply-adds in one native call, for which the host's other models must wait
_TOKEN, _POSITION, _STOP = map(Row._fields.index, ("token", "position", "stop"))


class WholeText(NamedTuple):
    tokens: NDArray[np.int32]
    second: int | None = None  # where a pair's second text begins, if the model is to be told


class TextProgram(Program):
    """The graph's output is "pooled", with a row for each text: its first, or its `last`."""

    def __init__(self, plan: Plan, store: WeightStore, context: int, max_rows: int, *, last: bool) -> None:
        self._tiles = store.device.allocate(8 + 8 * len(Queries._fields) * max_rows)  # their count comes first
        super().__init__(plan, store, State(plan.state, [0, 0], store), context, max_rows)
        self._last, ops = last, [tensor.op for tensor in plan.graph.tensors]
        self._row_work = sum(w.rows * w.columns for op in ops if isinstance(op, Linear) for w in op.weights)
        self._pair_work = sum(2 * op.heads * op.head_size for op in ops if isinstance(op, TextAttention))
        self._calls: dict[int, list[Callable[[], None]]] = {}

    def begin(self, batch: Sequence[WholeText]) -> list[Callable[[], None]]:
        """The calls that compute the batch, in order. The more work it is, the fewer launches each has."""
        self._write(batch)
        work = sum(len(tokens) * (self._row_work + len(tokens) * self._pair_work) for tokens, _ in batch)
        size = max(len(self.launches) >> (work // CALL_WORK).bit_length(), 1)
        if size not in self._calls:
            starts = range(0, len(self.launches), size)
            self._calls[size] = [self.device.bind(self.launches[start : start + size]) for start in starts]
        return self._calls[size]

    def _write(self, batch: Sequence[WholeText]) -> None:
        """Kernels trust what they find, so it is checked here."""
        tokens, lengths = np.concatenate([text.tokens for text in batch]), np.array([len(t.tokens) for t in batch])
        if not (lengths.min() > 0 and lengths.max() <= self.context and len(tokens) <= self.batch.max_rows):
            raise ValueError(f"a step cannot have texts of the lengths {lengths}")
        if tokens.min() < 0 or tokens.max() >= self.tokens:
            raise ValueError("a token is out of range")
        stops = lengths.cumsum()
        starts = stops - lengths
        rows = np.zeros((len(tokens), len(Row._fields)), np.int64)
        rows[:, _TOKEN], rows[:, _STOP] = tokens, stops.repeat(lengths)
        rows[:, _POSITION] = np.arange(len(tokens)) - starts.repeat(lengths)
        bounds = zip(starts.tolist(), stops.tolist(), strict=True)
        tiles = [Queries(first, start, stop) for start, stop in bounds for first in range(start, stop, QUERIES)]
        for address, words in (
            (self.batch.count, [len(tokens)]),
            (self.batch.wanted_count, [len(batch)]),
            (self.batch.rows, rows),
            (self.batch.wanted, stops - 1 if self._last else starts),
            (self._tiles, [len(tiles)]),
            (self._tiles + 8, tiles),
        ):
            self.device.write(address, np.asarray(words, np.int64).tobytes())
        if SECOND in self.inputs:
            seconds = np.repeat([self.context if text.second is None else text.second for text in batch], lengths)
            self.inputs[SECOND].write((rows[:, _POSITION] >= seconds).astype(np.float32)[:, None])

    def _other_launches(self, head: Tensor, count: int, epilogue: Epilogue, buffers: list[int]) -> Iterator[Launch]:
        batch, arguments = self.batch, [*self._floats(head), *buffers]
        match op := head.op:
            case Rotate():
                kernel = texts.rotate(size=op.head_size, half=len(op.rope.frequencies), epilogue=epilogue)
                yield Launch(kernel, [count, self._attention.angles(op.rope), *arguments])
            case TextAttention():
                yield Launch(texts.attend_texts(op=op, epilogue=epilogue), [self._tiles, self._tiles + 8, *arguments])
            case Hadamard():
                yield Launch(texts.hadamard(epilogue=epilogue), [count, *arguments])
            case Pooling():
                kernel = texts.pool(mode=op.mode, epilogue=epilogue)
                yield Launch(kernel, [batch.wanted_count, batch.wanted, batch.rows, *arguments])
            case _:
                yield from super()._other_launches(head, count, epilogue, buffers)
