"""A model's weights, where a device's kernels can read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from canter.compiler.target import CUDA
from canter.devices.device import Device, Launch, Stream
from canter.devices.disk import advice_function
from canter.errors import ModelError
from canter.kernels.by_device import kernels_for
from canter.kernels.matrices import pack, quantize
from canter.kernels.panels import STRIP
from canter.kernels.tables import Shard
from canter.quant import Format, Weight
from canter.quant.extents import Extent
from canter.runtime.experts import ExpertCache, ExpertStage
from canter.runtime.files import OpenFiles


def reads_files(device: Device) -> bool:
    """Whether weights can stay on disk. A GPU has all of them in its own memory."""
    return device.target is not CUDA


@dataclass(frozen=True)
class Matrix:
    format: Format
    address: int
    stream_bytes: int
    stream: Stream


class WeightStore:
    """A matrix is packed once, for all the programs that use it. It lasts as long as the device."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._kernels = kernels_for(device.target)
        self.experts: ExpertCache | None = None
        self._files = OpenFiles()
        self._matrices: dict[object, Matrix] = {}
        self._tables: dict[Weight, int] = {}
        self._mappings: list[NDArray[np.uint8]] = []

    def leave_on_disk(self, stages: Sequence[ExpertStage], room: int) -> None:
        """Programs that are made from now on read these experts as they choose them, and keep `room` bytes of them."""
        self.experts = ExpertCache(stages, room, self._files, self._read)

    @property
    def reads_files(self) -> bool:
        return bool(self.experts or self._files)

    def check(self) -> None:
        """Raise an error if what is on disk has changed, or could not be read."""
        try:
            if self.experts:
                self.experts.check()
        finally:
            self._files.check()

    def close(self) -> None:
        """Let go of the files, after which no program may run."""
        if self.experts:
            self.experts.close()
        self._mappings.clear()
        self._files.close()

    def vector(self, values: ArrayLike, dtype: type[np.generic] = np.float32) -> int:
        data = np.asarray(values, dtype).tobytes()
        self.device.write(address := self.device.allocate(len(data)), data)
        return address

    def table(self, weight: Weight) -> int:
        """The address of its `Shard`s, for `kernels.tables.read_row`. The rows keep their format, and stay on disk."""
        if weight not in self._tables:
            sizes = [extent.size for extent in weight.extents] or [weight.nbytes]
            bounds = pairwise(accumulate((size * weight.rows // weight.nbytes for size in sizes), initial=0))
            mapped = weight.extents and reads_files(self.device)
            addresses, advise = (self._map(weight.extents), advice_function()) if mapped else (self._copy(weight), 0)
            shards = [Shard(*rows, address, advise) for rows, address in zip(bounds, addresses, strict=True)]
            self._tables[weight] = self.vector(shards, np.int64)
        return self._tables[weight]

    def _map(self, extents: tuple[Extent, ...]) -> list[int]:
        """Each file is mapped once, since a mapping holds it open and a table may have hundreds of shards."""
        origins = {}
        for path in {extent.path for extent in extents}:
            start = min(extent.offset for extent in extents if extent.path == path)
            span = Extent(path, start, max(extent.end for extent in extents if extent.path == path) - start)
            self._files.hold(span)
            self._mappings.append(span.map(scattered=True))
            origins[path] = self._mappings[-1].ctypes.data - start
        return [origins[extent.path] + extent.offset for extent in extents]

    def _copy(self, weight: Weight) -> list[int]:
        shards = map(Extent.map, weight.extents) if weight.extents else [self._read(weight, weight.format)]
        return [self.vector(shard, np.uint8) for shard in shards]

    def matrix(self, products: tuple[tuple[Weight, ...], ...], format: Format, blocks: int = 1) -> Matrix:
        """Matrices of one shape, with their strips alternating. Each is some weights, one below another."""
        if (products, format) not in self._matrices:
            self._matrices[products, format] = self._new_matrix(products, format, blocks)
        return self._matrices[products, format]

    def _new_matrix(self, products: tuple[tuple[Weight, ...], ...], format: Format, blocks: int) -> Matrix:
        block_rows, columns = sum(weight.rows for weight in products[0]) // blocks, products[0][0].columns
        strips = -(-block_rows // STRIP)
        streams = self._kernels.streams(format, blocks * strips * len(products), columns, self.device.target)
        size = streams.count * streams.stream_bytes
        address = self.device.allocate(size)
        with self.device.staging(address, size) as start:
            for index, weights in enumerate(products):
                place = start + index * streams.strip_bytes, streams.stream_bytes
                self._pack(weights, format, place, blocks, strips, len(products))
        item_bytes = len(products) * streams.strip_bytes
        stream = Stream(address, streams.count, streams.stream_bytes, blocks * strips, item_bytes)
        return Matrix(format, address, streams.stream_bytes, stream)

    def _pack(
        self, weights: tuple[Weight, ...], format: Format, place: tuple[int, int], blocks: int, strips: int, every: int
    ) -> None:
        kernel, row = pack(format=format, packing=self._kernels.packing), 0
        for weight in weights:
            # Blocks of whole strips need no padding between them.
            parts = blocks if weight.rows // blocks % STRIP else 1
            for block, data in enumerate(np.split(self._read(weight, format), parts)):
                source = [data.ctypes.data, len(data), weight.columns // format.size]
                self.device.prepare(Launch(kernel, [*source, *place, row + block * strips * STRIP, every]))
            row += weight.rows

    def _read(self, weight: Weight, format: Format) -> NDArray[np.uint8]:
        data = np.ascontiguousarray(weight.read())
        if weight.columns % format.size or data.shape != (weight.rows, weight.format.row_bytes(weight.columns)):
            raise ModelError(f"the data of tensor {weight.name} do not fit its shape {weight.shape} in {weight.format}")
        if format is weight.format:
            return data
        result = np.empty((weight.rows, format.row_bytes(weight.columns)), np.uint8)
        arguments = [data.ctypes.data, result.size // format.block_bytes, result.ctypes.data]
        self.device.prepare(Launch(quantize(stored=weight.format, format=format), arguments))
        return result
