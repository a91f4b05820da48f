"""A plan as a list of launches."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from canter.compiler.kernel import Kernel
from canter.devices.device import Launch
from canter.errors import ModelError
from canter.graph.adapters import AdaptDown, AdaptUp
from canter.graph.batch import MAX_ROWS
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
from canter.graph.tensor import Constant, Elementwise, Input, Tensor, Vector, Wanted
from canter.kernels import adapters, experts, matrices, ngrams, recurrent, rowwise, streams, tables
from canter.kernels.activations import Activations
from canter.kernels.by_device import kernels_for
from canter.kernels.cpu import streaming
from canter.kernels.epilogue import Adapted, Apply, Epilogue, Expression, Produced, Read, ReadChosen, Write
from canter.kernels.panels import STRIP
from canter.quant import Weight
from canter.runtime.adapters import place_down, place_up
from canter.runtime.batch import Batch
from canter.runtime.buffers import Buffers, Place
from canter.runtime.fusion import Stage
from canter.runtime.plan import Plan
from canter.runtime.sparse import SparseLayers
from canter.runtime.state import State
from canter.runtime.store import WeightStore


class Program:
    """The launches that compute a graph, for batches of up to `max_rows` rows at positions below `context`."""

    def __init__(self, plan: Plan, store: WeightStore, state: State, context: int, max_rows: int = MAX_ROWS) -> None:
        self.device, self.state, self.context = store.device, state, context
        self.tokens = _embedded_tokens(plan.graph, context)
        self.batch = Batch(state, plan.graph, self.device, tokens=self.tokens, context=context, max_rows=max_rows)
        self._formats, self.store, self._kernels = plan.formats, store, kernels_for(self.device.target)
        self._tables = plan.tables
        self._buffers = Buffers(plan.stages, plan.graph, self.device, max_rows)
        self.inputs, self.outputs = self._buffers.inputs, self._buffers.outputs
        self._attention = SparseLayers(state, self.batch, store)
        self._groups: dict[Tensor, list[int]] = {}
        launches = [replace(launch, narrow=stage.narrow) for stage in plan.stages for launch in self._launches(stage)]
        self.launches = [*state.launches, *self._attention.preparations, *launches]

    def _launches(self, stage: Stage) -> Iterator[Launch]:
        epilogue, buffers = self._epilogue(stage)
        count = self.batch.wanted_count if stage.narrow else self.batch.count
        if not stage.producers:
            yield Launch(rowwise.elementwise(epilogue=epilogue), [count, *buffers])
            return
        head = stage.producers[0]
        match op := head.op:
            case Linear():
                yield from self._matmul(stage, op, count, epilogue, buffers)
            case AdaptDown():
                kernel = adapters.adapt_down(columns=head.inputs[0].width, rank=op.rank, epilogue=epilogue)
                terms = self.batch.adapters(stage.narrow), place_down(op, self.batch.adapter_count, self.store)
                yield Launch(kernel, [count, *terms, *self._floats(head), *buffers])
            case Embed():
                yield self._embed(op, count, epilogue, buffers)
            case Normalize():
                kernel = rowwise.normalize(eps=op.eps, group=op.group, centred=op.centred, epilogue=epilogue)
                yield Launch(kernel, [count, *self._floats(head), *buffers])
            case EmbedNgrams():
                kernel = ngrams.embed_ngrams(hashing=op.hashing, format=op.table.format, epilogue=epilogue)
                yield Launch(kernel, [count, self.store.table(op.table), *self._floats(head), *buffers])
            case Spread():
                kernel = streams.spread(width=head.inputs[1].width, epilogue=epilogue)
                yield Launch(kernel, [count, *self._floats(head), *buffers])
            case MatchStreams():
                kernel = streams.match(width=head.inputs[0].width // head.width, epilogue=epilogue)
                yield Launch(kernel, [count, *self._floats(head), *buffers])
            case ChooseBlocks():
                yield from self._attention.choosing(head, op, self._floats(head), epilogue, buffers, self.context)
            case SparseAttention():
                yield from self._attention.attending(head, op, self._floats(head), epilogue, buffers)
            case Attention():
                yield from self._attention.launches(head, op, self._floats(head), epilogue, buffers, stage.narrow)
            case Convolution():
                kernel = recurrent.convolve(taps=op.taps.columns, epilogue=epilogue)
                yield Launch(kernel, [*self._recurrent(head), self.store.vector(op.taps.values().T), *buffers])
            case GatedRecurrence():
                yield Launch(recurrent.rg_lru(epilogue=epilogue), [*self._recurrent(head), *buffers])
            case LinearAttention():
                kernel = recurrent.linear_attention(**vars(op), epilogue=epilogue)
                yield Launch(kernel, [*self._recurrent(head), *buffers])
            case Pick():
                kernel = rowwise.pick(widths=tuple(part.width for part in head.inputs), epilogue=epilogue)
                tables = self.store.vector(op.columns, np.int32), self.store.vector(self._floats(head), np.int64)
                yield Launch(kernel, [count, *tables, *buffers])
            case Route():
                rule = {"softmax": op.softmax, "normalized": op.normalized, "scaled": bool(op.scales)}
                kernel = experts.route(**rule, experts=head.inputs[0].width, epilogue=epilogue)
                scales = self.store.vector(op.scales.values()) if op.scales else 0
                yield Launch(kernel, [count, *self._floats(head), scales, *buffers])
                yield self._group_rows(head, count)
            case Mix():
                kernel = experts.mix_experts(chosen=head.inputs[1].width // 2, epilogue=epilogue)
                yield Launch(kernel, [count, *self._floats(head), *buffers])
            case _:
                yield from self._other_launches(head, count, epilogue, buffers)

    def _other_launches(self, head: Tensor, count: int, epilogue: Epilogue, buffers: list[int]) -> Iterator[Launch]:
        """A program for graphs with further ops replaces this."""
        raise NotImplementedError(head.op)

    def _embed(self, op: Embed, count: int, epilogue: Epilogue, buffers: list[int]) -> Launch:
        format = self._formats[op.table]
        settings = {"format": format, "by_position": op.by_position, "held": op.held, "epilogue": epilogue}
        if op.table in self._tables:
            return Launch(tables.embed(**settings), [count, self.batch.rows, self.store.table(op.table), *buffers])
        matrix = self.store.matrix(((op.table,),), format)
        kernel = tables.embed_packed(**settings, packing=self._kernels.packing)
        return Launch(kernel, [count, self.batch.rows, matrix.address, matrix.stream_bytes, *buffers])

    def _matmul(self, stage: Stage, op: Linear, count: int, epilogue: Epilogue, buffers: list[int]) -> Iterator[Launch]:
        (x, *routes), columns = stage.producers[0].inputs, op.weights[0].columns
        products = tuple(each.op.weights for each in stage.producers if isinstance(each.op, Linear))
        format, cache = self._formats[op.weights[0]], self.store.experts
        inputs = self._buffers.place(x, Activations.of(format))
        aligned, routines = inputs.address % 16 == 0, self._kernels.routines(format)
        shape = matrices.Shape(format, columns, op.outputs, len(products), aligned, self.batch.max_rows)
        if cache and (streamed := cache.stages.get(stage.producers[0])):
            used, groups, members = self._groups[routes[0]]
            kernel = streaming.streamed_matmul(matrices=shape, shared_input=x.width == columns, epilogue=epilogue)
            pack = streaming.pack_strip(format=format, columns=columns, ragged=op.outputs % STRIP > 0)
            shared: list[int | Kernel] = [streamed.places.ctypes.data, pack, *routines, *inputs, *buffers]
            for first in streamed.waves:
                yield Launch(streaming.await_experts(), [used, groups, first, cache.function, streamed.number])
                yield Launch(kernel, [used, groups, members, first, streamed.waves.step, *shared])
            return
        matrix = self.store.matrix(products, format, op.blocks)
        arguments: list[int | Kernel] = [*routines, matrix.address, matrix.stream_bytes, *inputs, *buffers]
        if routes:
            kernel = self._kernels.expert_matmul(shape=shape, shared_input=x.width == columns, epilogue=epilogue)
            yield Launch(kernel, [*self._groups[routes[0]], *arguments])
        else:
            yield Launch(self._kernels.matmul(shape=shape, epilogue=epilogue), [count, *arguments], matrix.stream)

    def _group_rows(self, routes: Tensor, count: int) -> Launch:
        """Each layer has lists of its own, since the size of its stages is read from them."""
        total, chosen = routes.inputs[0].width, routes.width // 2
        sizes = 1, len(experts.Group._fields) * total, self.batch.max_rows * chosen
        self._groups[routes] = lists = [self.store.vector(np.zeros(size), np.int64) for size in sizes]
        return Launch(experts.group_rows(experts=total, chosen=chosen), [count, *self._buffers.place(routes), *lists])

    def _floats(self, tensor: Tensor) -> list[int]:
        """The address and stride of each input."""
        return [word for used in tensor.inputs for word in self._buffers.place(used)]

    def _recurrent(self, tensor: Tensor) -> list[int]:
        """The arguments that every recurrent kernel starts with."""
        layout, (slots, updates) = self.state.layout, self.state.addresses[-2:]
        slots, updates = slots + layout.offsets[tensor], updates + layout.update_offsets[tensor]
        memory = [slots, layout.slot_bytes, updates, layout.update_bytes, self.batch.updates]
        return [self.batch.count, self.batch.rows, self.store.vector(memory, np.int64), *self._floats(tensor)]

    def _epilogue(self, stage: Stage) -> tuple[Epilogue, list[int]]:
        """With the addresses of its buffers. They are arguments, so that all the layers share their kernels."""
        addresses = _Addresses()
        expression = self._express(stage.result, stage, addresses)
        places = {encoding: self._buffers.place(stage.result, encoding) for encoding in stage.encodings}
        writes = (Write(addresses.number(place.address), place.stride, encoding) for encoding, place in places.items())
        return Epilogue(expression, tuple(writes), stage.result.width), addresses

    def _express(self, tensor: Tensor, stage: Stage, addresses: "_Addresses") -> Expression:
        """As a recursive closure this would be a cycle, and keep a closed model's memory until a collection."""
        if tensor in stage.producers:
            produced = Produced(stage.producers.index(tensor))
            if isinstance(tensor.op, Linear) and tensor.op.bias:
                return Apply("add", (produced, self._bias(addresses, tensor.op.bias, *tensor.inputs[1:])))
            return produced
        match tensor.op if tensor in stage.inlined else None:
            case Elementwise(function):
                return Apply(function, tuple(self._express(used, stage, addresses) for used in tensor.inputs))
            case Constant(value):
                return value
            case Vector(weight):
                return addresses.read(Place(self.store.vector(weight.values()), 0))
            case Input(name):
                return addresses.read(self.inputs[name].place)
            case AdaptUp(weights) as op:
                return Adapted(
                    inputs=addresses.read(self._buffers.place(tensor.inputs[0])),
                    adapters=addresses.number(self.batch.adapters(stage.narrow)),
                    terms=addresses.number(place_up(op, self.batch.adapter_count, self.store)),
                    widths=tuple(weight.rows for weight in weights),
                    rank=tensor.inputs[0].width // len(weights),
                )
            case Wanted():
                return addresses.read(self._buffers.place(tensor.inputs[0]), addresses.number(self.batch.wanted))
        return addresses.read(self._buffers.place(tensor))

    def _bias(self, addresses: "_Addresses", weight: Weight, routes: Tensor | None = None) -> Expression:
        address = self.store.vector(weight.values())
        if routes:
            return ReadChosen(addresses.number(address), weight.columns, addresses.read(self._buffers.place(routes)))
        return addresses.read(Place(address, 0))


class _Addresses(list[int]):
    """Of an epilogue's buffers, which it knows by their numbers."""

    def number(self, address: int) -> int:
        self.append(address)
        return len(self) - 1

    def read(self, place: Place, rows: int | None = None) -> Read:
        return Read(self.number(place.address), place.stride, rows)


def _embedded_tokens(graph: Graph, context: int) -> int:
    """How many token ids the model has embeddings for."""
    embeddings = [tensor.op for tensor in graph.tensors if isinstance(tensor.op, Embed)]
    for op in embeddings:
        if op.by_position and op.table.rows < context:
            raise ModelError(f"the model has learned {op.table.rows} positions, so its context cannot be {context}")
    return min((op.tokens for op in embeddings if not op.by_position), default=1)
