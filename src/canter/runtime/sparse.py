"""The launches of a model's sparse attention layers."""

from collections.abc import Iterator

from canter.devices.device import Launch
from canter.graph.sparse import ChooseBlocks, SparseAttention
from canter.graph.tensor import Tensor
from canter.kernels import pages, sparse
from canter.kernels.attention import Partials
from canter.kernels.epilogue import Epilogue
from canter.runtime.attention import AttentionLayers


class SparseLayers(AttentionLayers):
    """It launches dense layers too, with which these share their buffers."""

    def choosing(
        self, tensor: Tensor, op: ChooseBlocks, inputs: list[int], epilogue: Epilogue, buffers: list[int], context: int
    ) -> Iterator[Launch]:
        heads, step = self._state.heads(op), self._step(narrow=False)
        paging, queries = self._paging(tensor, heads, step), self._queries(heads)
        half = len(op.rope.frequencies) if op.rope else 0
        yield Launch(
            sparse.store_index_keys(heads=heads, half=half, block=op.block, eps=op.eps),
            [*paging, self._angles(step, op.rope, op.block - 1), self._store.vector(op.norm.values()), *inputs[2:]],
        )
        yield Launch(
            pages.turn_queries(heads=heads, half=half, scale=1.0),
            [step.size, self._angles(step, op.rope), queries, *inputs[:2]],
        )
        stride = 64 * (context // op.block // 16 + 2)  # a row's scores are written and read a register at a time
        scores = [self._buffer(("block scores", stride), stride * self._batch.max_rows), stride]
        yield Launch(
            sparse.score_blocks(heads=heads, block=op.block, chosen=tensor.width),
            [*paging, self._enough(heads), queries, *scores],
        )
        yield Launch(sparse.choose_blocks(block=op.block, epilogue=epilogue), [*step, *scores, *buffers])

    def attending(
        self, tensor: Tensor, op: SparseAttention, inputs: list[int], epilogue: Epilogue, buffers: list[int]
    ) -> Iterator[Launch]:
        heads, step = self._state.heads(op), self._step(narrow=False)
        paging, queries, results = self._paging(tensor, heads, step), self._queries(heads), self._results(heads)
        partials = self._buffer("sparse partials", 8 * len(Partials._fields) * self._batch.max_rows)
        yield Launch(
            pages.store_keys(heads=heads, half=len(op.rope.frequencies) if op.rope else 0, scale=op.scale),
            [*paging, self._angles(step, op.rope), queries, *inputs[:-2]],
        )
        yield Launch(
            sparse.attend_blocks(heads=heads, block=op.block, chosen=tensor.inputs[-1].width),
            [*paging, self._enough(heads), queries, *inputs[-2:], partials, results],
        )
        yield self._finishing(op, epilogue, [step.size, partials, results], buffers)
