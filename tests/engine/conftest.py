from contextlib import closing, nullcontext

import pytest

from canter.devices.host import Host


@pytest.fixture
def own_host(monkeypatch):
    """The test's engines get a host of their own, on which no other test's model takes memory or turns."""
    with closing(Host("cpu")) as host:
        monkeypatch.setattr("canter.engine.opening.shared_host", lambda name: nullcontext(host))
        yield host
