"""From a graph to a runner: rewrite it, fuse it into stages, pack the weights, plan the buffers, list the launches."""

from canter.runtime.ceilings import copy_bandwidth, read_bandwidth
from canter.runtime.plan import Footprint, Plan
from canter.runtime.program import Program
from canter.runtime.runner import Runner
from canter.runtime.state import State
from canter.runtime.store import WeightStore

__all__ = ["Footprint", "Plan", "Program", "Runner", "State", "WeightStore", "copy_bandwidth", "read_bandwidth"]
