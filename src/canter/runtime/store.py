"""Packed weights in a device's memory."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from canter.devices.device import Device, Launch, Stream
from canter.errors import ModelError
from canter.kernels.by_device import kernels_for
from canter.kernels.matrices import pack, quantize
from canter.kernels.panels import STRIP
from canter.quant import Format, Weight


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
        self._matrices: dict[object, Matrix] = {}

    def vector(self, values: ArrayLike, dtype: type[np.generic] = np.float32) -> int:
        data = np.asarray(values, dtype).tobytes()
        self.device.write(address := self.device.allocate(len(data)), data)
        return address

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
