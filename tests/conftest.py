"""Fixtures that several packages' tests share."""

import os
import signal
from pathlib import Path

import pytest

from canter.errors import ModelError
from canter.models import open_model

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure():
    """A shell's background jobs ignore Ctrl-C, and the tests of it would then wait for ever."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """Public data sets that are too large for the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"no data sets at {folder}")
    return folder


@pytest.fixture(scope="session", autouse=True)
def code_cache(tmp_path_factory):
    """The run's kernels stay out of the user's cache, unless CANTER_CACHE names one to reuse."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CANTER_CACHE", os.environ.get("CANTER_CACHE") or str(tmp_path_factory.mktemp("code")))
        yield


def fetched(hub_id):
    try:
        open_model(hub_id)
    except ModelError as error:
        if "cannot reach" not in str(error):
            raise
        pytest.skip(str(error))
    return hub_id


@pytest.fixture(scope="session")
def real_model():
    """The hub id of a small real chat model, whose files are then in the cache."""
    return fetched(REAL_MODEL)


@pytest.fixture(scope="session")
def real_gpt2():
    return fetched("openai-community/gpt2")
