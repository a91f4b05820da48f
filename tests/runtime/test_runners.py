"""A graph runs with no engine: named inputs in, named outputs out."""

from contextlib import closing

import numpy as np

from canter.devices.cpu import Device
from canter.graph import ops, reference
from canter.graph.batch import PAGE, Pages, Segment, Tree
from canter.graph.graph import Graph
from canter.quant import Weight
from canter.runtime import Plan, Program, Runner, State, WeightStore

ROWS = 600  # more than a generating step has


def test_two_graphs_share_packed_weights_and_each_has_its_own_bound_on_rows():
    rng, reads = np.random.default_rng(0), []
    values = Weight.of("matrix", rng.normal(0, 0.2, (64, 64)))
    matrix = Weight("matrix", values.format, values.shape, lambda: reads.append(1) or values.read())
    given = ops.supplied("features", 64)
    hidden = given + ops.attention(*[ops.linear(given, matrix)] * 3, head_size=32)
    graphs = {
        ROWS: Graph({"hidden": hidden, "last": ops.silu(ops.wanted(hidden))}),
        8: Graph({"product": ops.linear(given, matrix)}),
    }
    features = rng.normal(size=(ROWS, 64)).astype(np.float32)

    found = {}
    with closing(Device(2)) as device:
        store = WeightStore(device)
        for rows, graph in graphs.items():
            plan, pages = Plan.of(graph), tuple(range(-(-rows // PAGE)))
            state = State(plan.state, [len(pages)] * len(plan.state.windows) + [0, 0], store)
            runner = Runner(Program(plan, store, state, context=rows, max_rows=rows))
            runner.inputs["features"].write(features[:rows])
            runner.run([Segment(0, [0] * rows, Tree(), 1, (Pages(0, pages),) * len(plan.state.windows), [])])
            found |= {name: port[: 1 if name == "last" else rows].copy() for name, port in runner.outputs.items()}
    assert len(reads) == 1

    for graph in graphs.values():
        for name, output in graph.outputs.items():
            expected = reference.evaluate(output, [0] * ROWS, features=features)
            np.testing.assert_allclose(
                found[name], expected[-1:] if name == "last" else expected[: len(found[name])], atol=0.02
            )
