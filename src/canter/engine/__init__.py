"""The step loop: it schedules sequences over a runner, and reports their tokens."""

from canter.engine.drafts import Draft
from canter.engine.engine import Engine
from canter.engine.opening import open_engine
from canter.engine.settings import EngineSettings

__all__ = ["Draft", "Engine", "EngineSettings", "open_engine"]
