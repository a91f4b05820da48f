"""Experts that stay on disk.

A step's experts are known once a layer's router has run. The kernels then take them in waves, and before each wave
they call back here, to start the reads of the next one and to wait for their own. So an expert is read at most once in
a step, for all the rows that chose it, and the disk works while the cores do.

Each layer keeps the experts that it has lately chosen most, in slots of its own. Any other passes through one of two
transit areas, which all the layers share. A long prompt, which chooses every expert, therefore pushes none out.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from io import FileIO
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from canter.devices.disk import ALIGNMENT, DiskRead, DiskReader, bypass_cache
from canter.devices.memory import Buffer, bytes_at
from canter.errors import ModelError
from canter.graph.ops import Linear
from canter.graph.tensor import Tensor
from canter.kernels.experts import Group
from canter.quant import Format, Weight
from canter.quant.extents import Extent, StoredRows
from canter.runtime.files import OpenFiles
from canter.runtime.plan import Plan

WAVE_BYTES = 16 << 20
FADING = 0.98  # what each later token leaves of the weight that a choice has in an expert's popularity

_Routine = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.c_int64, ctypes.c_void_p)


@dataclass(frozen=True, eq=False)
class ExpertStage:
    """A stage that multiplies by the chosen experts: by one matrix of each, or by two, such as gate and up."""

    head: Tensor
    weights: tuple[Weight, ...]
    format: Format

    @property
    def routes(self) -> Tensor:
        return self.head.inputs[1]

    @property
    def experts(self) -> int:
        return self.routes.inputs[0].width

    @cached_property
    def matrix_bytes(self) -> int:
        return self.weights[0].rows // self.experts * self.format.row_bytes(self.weights[0].columns)

    @cached_property
    def matrix_room(self) -> int:
        """With the margins that align its read."""
        return self.matrix_bytes + -self.matrix_bytes % ALIGNMENT + ALIGNMENT

    @cached_property
    def expert_room(self) -> int:
        return len(self.weights) * self.matrix_room

    @cached_property
    def wave(self) -> int:
        return max(min(WAVE_BYTES // self.expert_room, self.experts // 8), 1)

    def extents(self, weight: Weight) -> tuple[Extent, ...]:
        """Of each expert, or none unless a file has every one in a single run and in the kernels' format."""
        if not isinstance(weight.read, StoredRows) or weight.format is not self.format:
            return ()
        rows = weight.rows // self.experts
        extents = weight.read.take(range(first, first + rows) for first in range(0, weight.rows, rows)).extents
        return extents if len(extents) == self.experts else ()


def expert_stages(plan: Plan) -> list[ExpertStage]:
    """A matrix of one column stands for a factor or a bias of each expert, and is too small to leave on disk."""
    stages = []
    for stage in plan.stages:
        routed = [each.op for each in stage.producers if isinstance(each.op, Linear) and len(each.inputs) == 2]
        if (weights := tuple(op.weights[0] for op in routed)) and weights[0].columns > 1:
            stages.append(ExpertStage(stage.producers[0], weights, plan.formats[weights[0]]))
    return stages


def expert_bytes(stages: Sequence[ExpertStage]) -> int:
    """If they were all in memory."""
    return sum({weight: stage.experts * stage.matrix_bytes for stage in stages for weight in stage.weights}.values())


def transit_bytes(stages: Sequence[ExpertStage]) -> int:
    """The least memory that they can be used with."""
    return 2 * max((stage.wave * stage.expert_room for stage in stages), default=0)


def converted_bytes(stages: Sequence[ExpertStage]) -> int:
    """Of those that must first be written to disk as the kernels read them."""
    return sum(each.experts * each.matrix_bytes for each in stages for one in each.weights if not each.extents(one))


class ExpertSlots:
    """Which of a layer's experts are kept, and where."""

    def __init__(self, experts: int, slots: int, chosen: int) -> None:
        self._chosen = chosen
        self._popularity = np.zeros(experts)
        self._slot_of = np.full(experts, -1)
        self._slots, self._taken = slots, 0

    def assign(self, experts: NDArray[np.int64], rows: NDArray[np.int64]) -> tuple[list[int], list[bool]]:
        """For a step's experts, with how many rows chose each: its slot or −1, and whether it has to be read."""
        popularity, slot_of, tokens = self._popularity, self._slot_of, rows.sum() / self._chosen
        popularity *= FADING**tokens
        popularity[experts] += rows * ((1 - FADING**tokens) / tokens)
        missing = slot_of[experts] < 0
        idle = slot_of >= 0
        idle[experts] = False
        newcomers, leavers = experts[missing], np.flatnonzero(idle)
        least_popular = iter(leavers[popularity[leavers].argsort()])
        for expert in newcomers[(-popularity[newcomers]).argsort()]:
            if self._taken < self._slots:
                slot_of[expert], self._taken = self._taken, self._taken + 1
            elif (leaver := next(least_popular, None)) is not None and popularity[leaver] < popularity[expert]:
                slot_of[expert], slot_of[leaver] = slot_of[leaver], -1
            else:
                break
        return slot_of[experts].tolist(), missing.tolist()

    def clear(self) -> None:
        self._slot_of[:], self._taken = -1, 0


class _Source(NamedTuple):
    file: FileIO
    offset: int


@dataclass(frozen=True)
class StreamedStage:
    """What the kernels of a stage are given."""

    number: int
    waves: range  # the first group of each
    places: NDArray[np.int64]


@dataclass(frozen=True)
class _Part:
    """One stage's part of a layer."""

    stage: ExpertStage
    sources: list[list[_Source]]  # for each weight and expert
    places: NDArray[np.int64]  # for each group and weight
    slots: ExpertSlots
    first_slot: int  # where its matrices lie in the layer's first slot, which holds all those of an expert
    slot_bytes: int
    first_in_layer: bool
    last_in_layer: bool


class ExpertCache:
    """It takes `room` bytes of the CPU's memory. `convert` gives a weight's rows in another format."""

    def __init__(
        self,
        stages: Sequence[ExpertStage],
        room: int,
        files: OpenFiles,
        convert: Callable[[Weight, Format], NDArray[np.uint8]],
    ) -> None:
        if converted := converted_bytes(stages):
            files.begin_copy(converted)
        sources = [[_sources(stage, weight, files, convert) for weight in stage.weights] for stage in stages]
        for file in {source.file for stage in sources for weight in stage for source in weight}:
            bypass_cache(file)
        self._transit = transit_bytes(stages) // 2
        share = max(room - 2 * self._transit, 0) / sum(stage.experts * stage.expert_room for stage in stages)
        self._parts: list[_Part] = []
        size = 2 * self._transit
        for layer in (list(run) for _, run in groupby(stages, lambda stage: stage.routes)):
            experts, slot_bytes = layer[0].experts, sum(stage.expert_room for stage in layer)
            count = int(min(share, 1) * experts)
            slots = ExpertSlots(experts, count, layer[0].routes.width // 2)
            starts = accumulate((stage.expert_room for stage in layer), initial=size)
            for stage, start in zip(layer, starts, strict=False):
                places = np.zeros(experts * len(stage.weights), np.int64)
                ends = stage is layer[0], stage is layer[-1]
                self._parts.append(_Part(stage, sources[len(self._parts)], places, slots, start, slot_bytes, *ends))
            size += count * slot_bytes
        self.stages = {
            part.stage.head: StreamedStage(number, range(0, part.stage.experts, part.stage.wave), part.places)
            for number, part in enumerate(self._parts)
        }
        self._memory = Buffer(size, inherited=False)
        self._memory.bytes[::ALIGNMENT] = 0  # taken now, so that whoever next measures the free memory sees it gone
        self._failure: BaseException | None = None
        self._reader = DiskReader()
        self._coming = self._reader.start(())
        self._waves: Iterator[list[DiskRead]] = iter(())
        self._routine = _Routine(self._called)
        self.function = ctypes.cast(self._routine, ctypes.c_void_p).value or 0

    def check(self) -> None:
        """After a step: raise what went wrong in it, if anything did."""
        failure, self._failure = self._failure, None
        if failure:
            self._coming.wait()
            for part in self._parts:
                part.slots.clear()
            raise ModelError(f"cannot read the experts from disk: {failure}") from failure

    def close(self) -> None:
        self._reader.close()
        del self._routine, self._waves, self._memory  # these refer back to it, which would keep the memory for long

    def _called(self, arguments: Any, item: int, scratch: int) -> int:
        """Native code cannot pass an error on, so after one the step runs to its end on whatever the memory holds."""
        number, first, used, groups = arguments[:4]
        try:
            if not self._failure:
                self._await_wave(number, first, used, groups)
        except BaseException as error:
            self._failure = error
        if self._failure:
            self._parts[number].places[:] = self._memory.address
        return 0

    def _await_wave(self, number: int, first: int, used: int, groups: int) -> None:
        if first == 0 and self._parts[number].first_in_layer:
            table = bytes_at(groups, 8 * len(Group._fields) * used).view(np.int64).reshape(used, -1)
            self._waves = self._layer_waves(number, *table.T)
            self._coming = self._reader.start(next(self._waves))
        due, self._coming = self._coming, self._reader.start(next(self._waves, ()))
        self._failure = due.wait()

    def _layer_waves(
        self, number: int, experts: NDArray[np.int64], firsts: NDArray[np.int64], stops: NDArray[np.int64]
    ) -> Iterator[list[DiskRead]]:
        """The reads of each wave of each of a layer's stages. It notes where the kernels will find the matrices."""
        groups = list(zip(experts.tolist(), *self._parts[number].slots.assign(experts, stops - firsts), strict=True))
        transit = 0
        for part in self._parts[number:]:
            for first in range(0, len(groups), part.stage.wave):
                yield self._wave(part, first, groups[first : first + part.stage.wave], transit)
                transit = self._transit - transit
            if part.last_in_layer:
                return

    def _wave(self, part: _Part, first: int, groups: list[tuple[int, int, bool]], transit: int) -> list[DiskRead]:
        stage, memory, reads, places = part.stage, self._memory.bytes.data, [], []
        for index, (expert, slot, missing) in enumerate(groups):
            start = part.first_slot + slot * part.slot_bytes if slot >= 0 else transit + index * stage.expert_room
            for sources in part.sources:
                file, offset = sources[expert]
                margin = offset % ALIGNMENT
                if missing:
                    needed = margin + stage.matrix_bytes
                    stop = start + needed + -needed % ALIGNMENT
                    reads.append(DiskRead(file, offset - margin, memory[start:stop], needed))
                places.append(self._memory.address + start + margin)
                start += stage.matrix_room
        part.places[first * len(stage.weights) :][: len(places)] = places
        return reads


def _sources(
    stage: ExpertStage, weight: Weight, files: OpenFiles, convert: Callable[[Weight, Format], NDArray[np.uint8]]
) -> list[_Source]:
    if extents := stage.extents(weight):
        return [_Source(files.hold(extent), extent.offset) for extent in extents]
    file, offset = files.copy(convert(weight, stage.format))
    return [_Source(file, offset + expert * stage.matrix_bytes) for expert in range(stage.experts)]
