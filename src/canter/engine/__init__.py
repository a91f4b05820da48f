"""The step loop: it schedules sequences over a runner, and reports their tokens."""

from canter.engine.engine import Engine
from canter.engine.opening import EngineSettings, open_engine

__all__ = ["Engine", "EngineSettings", "open_engine"]
