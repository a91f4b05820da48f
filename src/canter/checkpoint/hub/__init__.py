"""Models on the Hugging Face hub. One that is in the cache starts with no request, and without the HTTP client."""

from canter.checkpoint.hub.cache import CachedRepository
from canter.checkpoint.hub.contents import plan_removal, stored_models
from canter.checkpoint.hub.download import Check, FindSidecar, Report, fetch, fetch_newest
from canter.checkpoint.hub.names import HUB_ID, hub_id
from canter.checkpoint.hub.sidecars import sidecar_beside

__all__ = [
    "HUB_ID",
    "CachedRepository",
    "Check",
    "FindSidecar",
    "Report",
    "fetch",
    "fetch_newest",
    "hub_id",
    "plan_removal",
    "sidecar_beside",
    "stored_models",
]
