"""Who has which page of keys and values, and which slot of recurrent state: running sequences, and cached prefixes."""

from canter.cache.cache import Cache, Lease, bytes_for, capacities_for, shares_for

__all__ = ["Cache", "Lease", "bytes_for", "capacities_for", "shares_for"]
