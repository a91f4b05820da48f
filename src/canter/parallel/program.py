"""The program of a rank: its share of a model, with the stages that gather what the other ranks have computed."""

import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from canter.devices.device import Launch
from canter.graph.batch import MAX_ROWS
from canter.graph.tensor import Tensor
from canter.kernels.cpu import gathering
from canter.kernels.epilogue import Epilogue
from canter.parallel.ops import FromOwner, Gather
from canter.parallel.ranks import Ranks
from canter.runtime import Plan, Program, State, WeightStore

_Routine = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64, ctypes.c_void_p)


def gathers_of(plan: Plan) -> list[Gather]:
    """A step's exchanges, in order."""
    return [each.op for stage in plan.stages for each in stage.producers if isinstance(each.op, Gather)]


class RankProgram(Program):
    """An exchange is a stage that calls back into Python, so a step is still one native call."""

    def __init__(self, plan: Plan, store: WeightStore, state: State, context: int, ranks: Ranks) -> None:
        self._rank, self._gathers = ranks.rank, gathers_of(plan)
        floats = [[op.parts * width for width in op.widths] for op in self._gathers]
        self._pieces = store.device.share(4 * MAX_ROWS * max(map(sum, floats), default=1))
        pieces = self._pieces.bytes.view(np.float32)

        def exchange(arguments: Any, item: int, scratch: int) -> int:
            try:
                if rows := arguments[0]:
                    ranks.gather(pieces, [rows * count for count in floats[arguments[1]]])
            except BaseException as error:  # native code cannot pass it on
                ranks.abort(error)
            return 0

        self._exchange = _Routine(exchange)
        super().__init__(plan, store, state, context)

    def _other_launches(self, head: Tensor, count: int, epilogue: Epilogue, buffers: list[int]) -> Iterator[Launch]:
        match op := head.op:
            case Gather(widths, parts):
                kernel = gathering.offer(before=parts * sum(widths[: self._rank]), width=parts * widths[self._rank])
                yield Launch(kernel, [count, *self._floats(head), self._pieces.address])
                function = ctypes.cast(self._exchange, ctypes.c_void_p).value or 0
                yield Launch(gathering.exchange(), [count, function, self._gathers.index(op)])
                kernel = gathering.assemble(widths=widths, parts=parts, epilogue=epilogue)
                yield Launch(kernel, [count, self._pieces.address, *buffers])
            case FromOwner(firsts):
                kernel = gathering.from_owner(firsts=firsts, epilogue=epilogue)
                yield Launch(kernel, [count, self.batch.rows, *self._floats(head), *buffers])
            case _:
                raise NotImplementedError(op)
