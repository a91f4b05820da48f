"""Hashing n-grams, and looking them up."""

import numpy as np

from canter.compiler.language import *
from canter.graph.ngrams import Hashing
from canter.kernels.epilogue import Epilogue, from_memory
from canter.kernels.tables import Shard, read_row, request_row
from canter.quant import Format


def _table_row(latest: Ptr[f32], head: Value, hashing: Hashing) -> Value:
    end, hashed, ended = hashing.end_token, full(0, i64), head < 0
    for age, multiplier in enumerate(hashing.multipliers):
        token = latest[age].to(i64) - 1
        if age:
            ended |= (token < 0) | (token == end)
        hashed ^= where(hashing.length(head) > age, where(ended, end, token) * multiplier, 0)
    offset, size = (constants(np.array(each, np.int64), i64)[head] for each in (hashing.offsets, hashing.sizes))
    return offset + hashed % size


@kernel
def embed_ngrams(
    count: Ptr[i64], shards: Table[Shard], latest: Rows[f32], buffers: Rest,
    *, hashing: Hashing, format: Format, epilogue: Epilogue,
) -> None:  # fmt: skip
    """An item is as few heads as it can be. A row's first asks the disk for all its heads together."""
    columns = epilogue.width // len(hashing.sizes)
    span = epilogue.span(columns)
    spans = epilogue.width // span
    for item in parallel(count[0] * spans, threads_for(span // 32)):
        row, start, values = item // spans, item % spans * span, scratch(f32, span)
        for head in loop(where(start == 0, len(hashing.sizes), 0)):
            request_row(shards, _table_row(latest[row], head, hashing), format=format, columns=columns)
        for offset in loop(0, span, columns):
            index = _table_row(latest[row], (start + offset) // columns, hashing)
            read_row(shards, index, values + offset, format=format, columns=columns)
        epilogue.emit(buffers, row, start, span, from_memory(values))
