"""Where each stored tensor lives during a step."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from canter.devices.device import Device
from canter.graph.graph import Graph
from canter.graph.tensor import Columns, Tensor
from canter.kernels.activations import row_bytes
from canter.runtime.fusion import Encoding, Stage


class Place(NamedTuple):
    address: int
    stride: int  # bytes between rows


@dataclass(frozen=True)
class Port:
    """An input or output of a graph: rows of floats in a device's memory."""

    device: Device
    place: Place
    width: int
    max_rows: int

    def __getitem__(self, rows: slice) -> NDArray[np.float32]:
        """The next step may change the array."""
        (address, stride), (start, stop, _) = self.place, rows.indices(self.max_rows)
        size = (stop - start - 1) * stride + 4 * self.width if stop > start else 0
        data = self.device.read(address + start * stride, size)
        return np.ndarray((stop - start, self.width), np.float32, data, strides=(stride, 4))

    def write(self, rows: NDArray[np.float32]) -> None:
        """Fill the first rows."""
        padded = np.zeros((min(len(rows), self.max_rows), self.place.stride // 4), np.float32)
        padded[:, : self.width] = rows
        self.device.write(self.place.address, padded.tobytes())


class Buffers:
    """A buffer is used again once its last reader has run, so all layers work in the same few, which stay cached."""

    def __init__(self, stages: Sequence[Stage], graph: Graph, device: Device, max_rows: int) -> None:
        def allocate(stride: int) -> Place:
            return Place(device.allocate(max_rows * stride), stride)

        self._places = _assign(stages, graph, allocate)
        self.inputs = {
            name: Port(device, allocate(_stride(None, tensor.width)), tensor.width, max_rows)
            for name, tensor in graph.inputs.items()
        }
        self.outputs = {
            name: Port(device, self.place(tensor), tensor.width, max_rows) for name, tensor in graph.outputs.items()
        }

    def place(self, tensor: Tensor, encoding: Encoding = None) -> Place:
        whole, start = (tensor, 0) if encoding else _whole(tensor)
        address, stride = self._places[whole, encoding]
        return Place(address + 4 * start, stride)


def bytes_per_row(stages: Sequence[Stage], graph: Graph) -> int:
    """Of the buffers that every row of a step uses, wanted or not."""
    numbers = itertools.count()
    places = _assign(stages, graph, lambda stride: Place(next(numbers), stride))
    used = {places[stage.result, encoding] for stage in stages if not stage.narrow for encoding in stage.encodings}
    return sum(place.stride for place in used)


def _assign(
    stages: Sequence[Stage], graph: Graph, allocate: Callable[[int], Place]
) -> dict[tuple[Tensor, Encoding], Place]:
    places: dict[tuple[Tensor, Encoding], Place] = {}
    last_read = {tensor: index for index, stage in enumerate(stages) for tensor in _reads(stage)}
    last_read.update((_whole(output)[0], len(stages)) for output in graph.outputs.values())
    free: dict[int, list[Place]] = defaultdict(list)
    dying: dict[int, list[Place]] = defaultdict(list)
    for index, stage in enumerate(stages):
        for encoding in stage.encodings:
            stride = _stride(encoding, stage.result.width)
            place = free[stride].pop() if free[stride] else allocate(stride)
            places[stage.result, encoding] = place
            dying[last_read[stage.result]].append(place)
        for place in dying.pop(index, ()):
            free[place.stride].append(place)
    return places


def _stride(encoding: Encoding, width: int) -> int:
    """A row has room for a whole last strip, and an odd number of cache lines spreads rows over the cache."""
    return -(-row_bytes(encoding, width) // 128) * 128 + 192


def _whole(tensor: Tensor) -> tuple[Tensor, int]:
    """The tensor that this one is some columns of, and the first of them."""
    start = 0
    while isinstance(tensor.op, Columns):
        start += tensor.op.start
        tensor = tensor.inputs[0]
    return tensor, start


def _reads(stage: Stage) -> Iterator[Tensor]:
    """Some of these are not stored at all, which does no harm."""
    yield stage.result
    for tensor in (*stage.producers, *stage.inlined):
        for used in tensor.inputs:
            yield from (used, _whole(used)[0])
