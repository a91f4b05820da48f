"""Models on the Hugging Face hub. One that is in the cache starts with no request, and without the HTTP client."""

from canter.checkpoint.hub.download import Check, fetch
from canter.checkpoint.hub.names import HUB_ID

__all__ = ["HUB_ID", "Check", "fetch"]
