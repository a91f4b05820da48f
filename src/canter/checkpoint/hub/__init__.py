"""Models on the Hugging Face hub. One that is in the cache starts with no request, and without the HTTP client."""

from canter.checkpoint.hub.download import Check, FindSidecar, fetch
from canter.checkpoint.hub.names import HUB_ID
from canter.checkpoint.hub.sidecars import sidecar_beside

__all__ = ["HUB_ID", "Check", "FindSidecar", "fetch", "sidecar_beside"]
