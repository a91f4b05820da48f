"""One rank's share of a graph.

A tensor is either whole on every rank, or made on demand as a run of its columns, from the runs of its inputs that
those depend on. That ends at a matrix, of which the rank keeps only the rows for its run. Where an op needs all of an
input, the ranks deal its columns out and gather them. No sum is ever split, so no bit changes.

Every choice is made for all ranks at once, and no run is empty. So their graphs differ only in widths and weights, and
reach the same gathers in the same order.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from canter.errors import UnsupportedError
from canter.graph.graph import Graph
from canter.graph.ngrams import EmbedNgrams
from canter.graph.ops import (
    Attention,
    Convolution,
    Embed,
    GatedRecurrence,
    Linear,
    LinearAttention,
    Mix,
    Normalize,
    Pick,
    Route,
)
from canter.graph.sparse import ChooseBlocks, SparseAttention
from canter.graph.streams import MatchStreams, Spread
from canter.graph.tensor import Columns, Constant, Elementwise, Tensor, Vector, Wanted
from canter.kernels.panels import STRIP
from canter.parallel.ops import EmbedShare, FromOwner, Gather
from canter.quant import Format, Weight
from canter.runtime.rewrite import rowless

Runs: TypeAlias = tuple[range, ...]  # of columns, one for each rank; of each chosen expert's part, where there are any

_COLUMN_BY_COLUMN = Elementwise | Wanted | Convolution | GatedRecurrence
_CHEAP = Constant | Vector | Elementwise | Wanted | Columns | Pick | Normalize  # better repeated than gathered
_REPEATED = (
    Route | ChooseBlocks | EmbedNgrams | Spread | MatchStreams
)  # every rank makes all of these, from whole inputs


class Grain(NamedTuple):
    """Columns are best dealt in whole groups. With more ranks than groups, ranks share a group's units."""

    group: int
    unit: int


_STRIPS = Grain(STRIP, STRIP)


def shard(graph: Graph, formats: Mapping[Weight, Format], rank: int, ranks: int) -> tuple[Graph, dict[Weight, Format]]:
    """The graph that gives `rank` all of each output, and the formats of the matrices in it."""
    sharder = _Sharder(graph.tensors, formats, rank, ranks)
    return Graph({name: sharder.whole(output) for name, output in graph.outputs.items()}), sharder.formats


def deal(width: int, grain: Grain, ranks: int) -> Runs:
    """Runs that cover `width`. A rank for which no unit is left gets the same run as the one before it."""

    def evenly(count: int, takers: int) -> list[tuple[int, int]]:
        return list(pairwise(-(-count * taker // takers) for taker in range(takers + 1)))

    groups = -(-width // grain.group)
    if groups >= ranks:
        return tuple(range(low * grain.group, min(high * grain.group, width)) for low, high in evenly(groups, ranks))
    runs: list[range] = []
    for group, (first, last) in enumerate(evenly(ranks, groups)):
        for low, high in evenly(grain.group // grain.unit, last - first):
            start, stop = (group * grain.group + unit * grain.unit for unit in (low, high))
            runs.append(range(start, min(stop, width)) if low < high else runs[-1])
    return tuple(runs)


class _Sharder:
    def __init__(self, order: list[Tensor], formats: Mapping[Weight, Format], rank: int, ranks: int) -> None:
        self._formats, self._rank, self._ranks, self._rowless = formats, rank, ranks, rowless(order)
        self.formats: dict[Weight, Format] = {}
        self._wholes: dict[Tensor, Tensor] = {}
        self._runs: dict[tuple[Tensor, Runs], Tensor] = {}
        self._matrices: dict[tuple[Weight, range], Weight] = {}
        for tensor in order:
            op = tensor.op
            if isinstance(op, Embed):
                self._wholes[tensor] = self._embedding(tensor, op)
            elif _needs_all(tensor):
                for used in tensor.inputs:
                    self.whole(used)
            if isinstance(op, EmbedNgrams):
                self.formats[op.table] = formats[op.table]
            if isinstance(op, _REPEATED) or self._is_at_hand(tensor):
                self.whole(tensor)

    def whole(self, tensor: Tensor) -> Tensor:
        if tensor not in self._wholes:
            if isinstance(tensor.op, _REPEATED) or self._is_at_hand(tensor):
                self._wholes[tensor] = replace(tensor, inputs=tuple(self._wholes[used] for used in tensor.inputs))
            else:
                parts = _parts(tensor)
                runs = deal(tensor.width // parts, self._grain(tensor) or _STRIPS, self._ranks)
                self._wholes[tensor] = _gathered(self._run(tensor, runs), runs, [len(run) for run in runs], parts)
        return self._wholes[tensor]

    def _is_at_hand(self, tensor: Tensor) -> bool:
        return isinstance(tensor.op, _CHEAP) and all(used in self._wholes for used in tensor.inputs)

    def _grain(self, tensor: Tensor) -> Grain | None:
        """Cuts elsewhere would be right too, but two ranks would then both compute the head or block that is cut."""
        match None if tensor in self._wholes else tensor.op:
            case Attention(heads, kv_heads):
                return Grain(tensor.width // kv_heads, tensor.width // heads)
            case LinearAttention(value_size=size) | Normalize(group=size):
                return Grain(size, size)
            case Linear() as op if not _needs_all(tensor):
                return Grain(op.outputs, op.outputs)
            case op if isinstance(op, _COLUMN_BY_COLUMN):
                return max(filter(None, map(self._grain, tensor.inputs)), default=None)
        return None

    def _embedding(self, tensor: Tensor, op: Embed) -> Tensor:
        """Tokens are dealt as the logits are, so a table that is also the output layer stays one copy."""
        runs = deal(op.table.rows, _STRIPS, 1 if op.by_position else self._ranks)
        if len(set(runs)) == 1:
            return replace(tensor, op=replace(op, table=self._rows(op.table, runs[0])))
        own = runs[self._rank]
        share = replace(tensor, op=EmbedShare(self._rows(op.table, own), False, own.start, op.table.rows))
        firsts = tuple(run.start for run in dict.fromkeys(runs))
        return Tensor(FromOwner(firsts), (_gathered(share, runs, [tensor.width] * self._ranks),), tensor.width)

    def _run(self, tensor: Tensor, runs: Runs) -> Tensor:
        """This rank's run of the tensor's columns."""
        if (tensor, runs) not in self._runs:
            if tensor in self._wholes and tensor not in self._rowless:
                made, covers = self._wholes[tensor], (range(tensor.width),) * self._ranks
            else:
                covers = tuple(_cover(tensor, run) for run in runs)
                made = self._make(tensor, runs) if covers == runs else self._run(tensor, covers)
            own, start = runs[self._rank], covers[self._rank].start
            self._runs[tensor, runs] = made if covers == runs else made.columns(own.start - start, own.stop - start)
        return self._runs[tensor, runs]

    def _make(self, tensor: Tensor, runs: Runs) -> Tensor:
        """For runs that cut no head, block or group."""
        own, inputs, op = runs[self._rank], tensor.inputs, tensor.op
        width = _parts(tensor) * len(own)

        def alike(used: Tensor) -> Tensor:
            """The same fraction of an input's columns, rounded out to whole heads where they are shared."""
            size = op.head_size if isinstance(op, Attention) else 1
            units = used.width // size
            return self._run(
                used,
                tuple(
                    range(run.start * units // tensor.width * size, -(-run.stop * units // tensor.width) * size)
                    for run in runs
                ),
            )

        match op:
            case Constant():
                return Tensor(op, (), width)
            case Vector(weight):
                return Tensor(Vector(_elements(weight, own)), (), width)
            case Columns(start):
                return self._run(inputs[0], tuple(range(start + run.start, start + run.stop) for run in runs))
            case Elementwise() if isinstance(inputs[-1].op, Constant):  # it is the same in each expert's run
                made = (self._run(used, runs) for used in inputs[:-1])
                return Tensor(op, (*made, replace(inputs[-1], width=width)), width)
            case Elementwise() | Wanted() | Normalize() if {*map(_parts, inputs)} == {_parts(tensor)}:
                return Tensor(op, tuple(self._run(used, runs) for used in inputs), width)
            case Convolution(taps):
                return Tensor(Convolution(_elements(taps, own)), (alike(inputs[0]),), width)
            case GatedRecurrence():
                return Tensor(GatedRecurrence(width), tuple(map(alike, inputs)), width)
            case Linear((weight,), bias, blocks) if _needs_all(tensor):
                op = Linear((self._rows(weight, own, blocks),), bias and _columns(bias, own), blocks)
                return Tensor(op, tuple(map(self.whole, inputs)), width)
            case Linear((weight,), None):
                op = Linear((self._rows(weight, own),), blocks=width // op.outputs)
                return Tensor(op, (alike(inputs[0]),), width)
            case Mix() if _parts(inputs[0]) == inputs[1].width // 2:
                return Tensor(op, (self._run(inputs[0], runs), self.whole(inputs[1])), width)
            case SparseAttention():
                return Tensor(_heads(op, own, tensor.width), (*map(alike, inputs[:3]), self.whole(inputs[3])), width)
            case Attention():
                return Tensor(_heads(op, own, tensor.width), tuple(map(alike, inputs)), width)
            case LinearAttention(key_heads, key_size, size):
                used = [key_heads[run.start // size : run.stop // size] for run in runs]
                spans = tuple(range(min(heads) * key_size, (max(heads) + 1) * key_size) for heads in used)
                op = replace(op, key_heads=tuple(head - min(used[self._rank]) for head in used[self._rank]))
                return Tensor(op, (*(self._run(each, spans) for each in inputs[:2]), *map(alike, inputs[2:])), width)
            case Pick(columns):
                return self._pick(inputs, [np.array(columns[run.start : run.stop]) for run in runs])
        raise UnsupportedError(f"this model's use of {type(op).__name__} cannot be split over ranks")

    def _pick(self, inputs: tuple[Tensor, ...], picks: list[NDArray[np.int64]]) -> Tensor:
        """Each input is made from the first to the last of its columns that a rank picks."""
        parts: list[Tensor] = []
        kept: list[int] = []
        for used, start in zip(inputs, accumulate((used.width for used in inputs), initial=0), strict=False):
            inside = [(each[(start <= each) & (each < start + used.width)] - start).tolist() or [0] for each in picks]
            runs = tuple(range(min(each), max(each) + 1) for each in inside)
            parts.append(self._run(used, runs))
            kept += (start + column for column in runs[self._rank])
        columns = tuple(np.searchsorted(kept, picks[self._rank]).tolist())
        return Tensor(Pick(columns), tuple(parts), len(columns))

    def _rows(self, weight: Weight, run: range, blocks: int = 1) -> Weight:
        """The same run of each block's rows. A file is mapped, so the others are not even read."""
        if (weight, run) not in self._matrices:
            self._matrices[weight, run] = share = weight.take(run, blocks)
            self.formats[share] = self._formats[weight]
        return self._matrices[weight, run]


def _needs_all(tensor: Tensor) -> bool:
    """Whether each of its columns depends on all those of its inputs."""
    match tensor.op:
        case Linear(blocks=blocks):
            return blocks == 1 or len(tensor.inputs) == 2
        case Normalize(group=group):
            return group == tensor.width
    return isinstance(tensor.op, _REPEATED)


def _parts(tensor: Tensor) -> int:
    """How many experts have a run of columns in each of its rows; otherwise 1."""
    if isinstance(tensor.op, Linear) and len(tensor.inputs) == 2:
        return tensor.inputs[1].width // 2
    if not isinstance(tensor.op, Elementwise):
        return 1
    return _parts(tensor.inputs[0 if isinstance(tensor.inputs[-1].op, Constant) else -1])


def _cover(tensor: Tensor, run: range) -> range:
    """The fewest columns around `run` that the op can make alone."""
    match tensor.op:
        case Attention(heads, kv_heads):
            group = tensor.width // kv_heads
            unit = tensor.width // heads if run.start // group == (run.stop - 1) // group else group
        case LinearAttention(value_size=unit) | Normalize(group=unit):
            pass
        case Linear() as op if not _needs_all(tensor):
            unit = op.outputs
        case _:
            unit = 1
    return range(run.start // unit * unit, -(-run.stop // unit) * unit)


def _heads(op: Attention, run: range, width: int) -> Attention:
    """The heads that make a run of the columns. A name gains its KV heads, so a layer never reads the wrong ones."""
    heads, kv_heads = (
        range(run.start * count // width, -(-run.stop * count // width)) for count in (op.heads, op.kv_heads)
    )
    name = op.name and f"{op.name}[{kv_heads.start}:{kv_heads.stop}]"
    return replace(
        op, heads=len(heads), kv_heads=len(kv_heads), sinks=op.sinks and _elements(op.sinks, heads), name=name
    )


def _gathered(share: Tensor, runs: Runs, widths: list[int], parts: int = 1) -> Tensor:
    if len(set(runs)) == 1:
        return share
    given = tuple(width if runs.index(runs[rank]) == rank else 0 for rank, width in enumerate(widths))
    return Tensor(Gather(given, parts), (share,), parts * sum(given))


def _columns(weight: Weight, run: range) -> Weight:
    return Weight.of(weight.name, weight.values()[..., run.start : run.stop])


def _elements(weight: Weight, run: range) -> Weight:
    return Weight.of(weight.name, weight.values()[run.start : run.stop])
