"""A compiled graph, ready to run."""

from collections.abc import Sequence

from canter.devices.device import Launch
from canter.graph.batch import Segment
from canter.runtime.program import Program
from canter.runtime.recorder import Recorder


class Runner:
    """Fill the graph's `inputs`, if it has any, `run` a batch, and read its `outputs`.

    The `tail` runs after the graph, in the same native call. A runner that generates has a sampler's launches there.
    """

    def __init__(self, program: Program, tail: Sequence[Launch] = ()) -> None:
        self.device, self.state = program.device, program.state
        self.context, self.tokens, self.max_rows = program.context, program.tokens, program.batch.max_rows
        self.inputs, self.outputs = program.inputs, program.outputs
        self.launches = [*program.launches, *tail]
        self.recorder: Recorder | None = None
        self._program = program  # which keeps the launches' memory alive
        self._reads_files = program.store.reads_files
        self._run = self.device.bind(self.launches)

    def run(self, segments: Sequence[Segment]) -> None:
        self.write(segments)
        if self._reads_files:
            self._program.store.check()  # reading a mapped file that has been cut short would end the process
        if self.recorder:
            self.recorder.run(segments)
        else:
            self._run()
        if self.state.moving:
            self.state.moved()
        if self._reads_files:
            self._program.store.check()

    def write(self, segments: Sequence[Segment]) -> None:
        self._program.batch.write(segments)
