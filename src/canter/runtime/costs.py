"""The least that each launch must read and compute, to hold its time against."""

from collections.abc import Sequence
from dataclasses import dataclass

from canter.devices.device import Launch
from canter.graph.batch import Segment
from canter.quant import Quantized


@dataclass(frozen=True)
class Size:
    """Of a step."""

    spans: tuple[tuple[int, int], ...]  # each sequence's first position, and its rows
    rows: int
    wanted: int

    @staticmethod
    def of(batch: Sequence[Segment]) -> "Size":
        spans = tuple((segment.start, len(segment.trunk) + len(segment.tree.tokens)) for segment in batch)
        wanted = sum(segment.wanted + len(segment.tree.tokens) for segment in batch)
        return Size(spans, sum(rows for _, rows in spans), wanted)


def label_of(launch: Launch) -> str:
    settings = dict(launch.kernel.settings)
    if shape := settings.get("shape"):
        return f"{launch.kernel.name} {shape.format} {shape.products * settings['epilogue'].width}x{shape.columns}"
    return launch.kernel.name


def highest_code(launch: Launch) -> int | None:
    shape = dict(launch.kernel.settings).get("shape")
    return shape.format.highest if shape and isinstance(shape.format, Quantized) else None


def cost_of(launch: Launch, size: Size) -> tuple[float, float]:
    """Bytes of weights, keys and values, and multiply-adds. Experts count as if every row chose the same ones."""
    settings, rows = dict(launch.kernel.settings), size.wanted if launch.narrow else size.rows
    if shape := settings.get("shape"):
        outputs = shape.products * settings["epilogue"].width
        return min(rows, 1) * outputs * shape.format.row_bytes(shape.columns), rows * outputs * shape.columns
    if launch.kernel.name == "attend":
        heads, window = settings["heads"], settings["window"] or float("inf")
        keys = sum(min(start, window) + count for start, count in size.spans)
        pairs = sum(count * min(start + (count + 1) / 2, window) for start, count in size.spans)
        kept = heads.size if heads.latent else 2 * heads.size
        return 2 * keys * heads.keys * kept, pairs * heads.queries * (heads.size + heads.value_size)
    if launch.kernel.name == "attend_blocks":
        heads, budget = settings["heads"], settings["chosen"] * settings["block"]
        keys = sum(min(start + count, budget) for start, count in size.spans)
        pairs = sum(count * min(start + (count + 1) / 2, budget) for start, count in size.spans)
        return 4 * keys * heads.keys * heads.size, 2 * pairs * heads.queries * heads.size
    if launch.kernel.name == "linear_attention":
        state = len(settings["key_heads"]) * settings["key_size"] * settings["value_size"]
        return 4 * state * len(size.spans), (4 if settings["delta"] else 3) * state * rows
    return 0, 0
