"""Fetching an adapter."""

from functools import partial
from pathlib import Path
from typing import Any

from canter.checkpoint.hub.download import fetch
from canter.checkpoint.hub.failures import explained
from canter.checkpoint.safetensors_file import ADAPTER, ADAPTER_WEIGHTS


def fetch_adapter(repository: str, tag: str | None, progress: bool) -> Path:
    """The cached folder with PEFT's two files, or the GGUF that `tag` picks."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    if tag is not None:
        return fetch(repository, tag, None, progress)[0]
    config, weights = (try_to_load_from_cache(repository, name) for name in (ADAPTER, ADAPTER_WEIGHTS))
    if isinstance(config, str) and isinstance(weights, str):
        return Path(config).parent
    bar: Any = None if progress else partial(tqdm, disable=True)
    with explained(repository):
        folder = Path(hf_hub_download(repository, ADAPTER, tqdm_class=bar)).parent
        hf_hub_download(repository, ADAPTER_WEIGHTS, revision=folder.name, tqdm_class=bar)  # of the same commit
    return folder
