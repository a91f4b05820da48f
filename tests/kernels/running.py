"""Running a small graph, or one kernel, with guards around all of its memory."""

from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from canter.compiler import host_target
from canter.devices.cpu import Device, Launch
from canter.graph import ops
from canter.graph.batch import MAX_ROWS, PAGE, Pages, Segment, Slot, Tree
from canter.graph.graph import Graph
from canter.quant import Weight
from canter.runtime import Plan, Program, Runner, State, WeightStore
from tests.kernels.guards import guarding

EPSILON = 2.0**-24  # the most that one rounding to float32 changes a number by, relatively
TILINGS = {
    name: replace(host_target(), dot="portable", lanes=lanes, registers=registers)
    for name, lanes, registers in [("neon", 4, 32), ("avx2", 8, 16), ("avx512", 16, 32)]
}


def given(values):
    """A tensor whose row for token i is `values[i]`."""
    return ops.embed(Weight.of("given", values), *np.shape(values))


@contextmanager
def running_on(output, pages, context, *, quantize=None, target=None, edge="end", threads=1):
    """A runner of `output`, with so many pages, and a function that fills those with NaN and its one slot with 0."""
    plan = Plan.of(output if isinstance(output, Graph) else Graph({"logits": output}), quantize)
    with guarding(edge), closing(Device(threads, target)) as device:
        store = WeightStore(device)
        state = State(plan.state, [pages] * len(plan.state.windows) + [int(plan.state.slot_bytes > 0), 0], store)

        def reset():
            for address, size in zip(state.addresses, plan.state.page_bytes, strict=False):
                device.write(address, b"\xff" * pages * size)
            device.write(state.addresses[-2], bytes(plan.state.slot_bytes))

        reset()
        yield Runner(Program(plan, store, state, context)), reset


@contextmanager
def loaded(output, length, **options):
    """A function from the sizes of steps to `output` for tokens 0 to `length`."""
    count = -(-length // PAGE)
    with running_on(output, count, length, **options) as (runner, reset):
        layout = runner.state.layout
        pages = (Pages(0, tuple(reversed(range(count)))),) * len(layout.windows)

        def read(*sizes):
            reset()
            start, results = 0, []
            for size in sizes:
                slots = [Slot(0)] * (size + 1) if layout.slot_bytes else []
                runner.run([Segment(start, range(start, start + size), Tree(), size, pages, slots)])
                results.append(runner.outputs["logits"][:size].copy())
                start += size
            return np.concatenate(results)

        yield read


def run(output, length, **options):
    with loaded(output, length, **options) as read:
        return read(*(min(MAX_ROWS, length - start) for start in range(0, length, MAX_ROWS)))


def launch(kernel, *arguments, target=None, threads=1):
    """Arrays stand for their addresses."""
    with closing(Device(threads, target)) as device:
        device.run(Launch(kernel, [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]))


def assert_within(actual, expected, tolerance):
    excess = np.abs(actual - np.asarray(expected, np.float64)) - tolerance
    assert actual.shape == expected.shape
    assert (excess <= 0).all(), f"over by {excess.max():.3g} at {np.unravel_index(excess.argmax(), excess.shape)}"


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
