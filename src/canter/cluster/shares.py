"""How replicas divide their hosts."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any


def on_gpu(options: Mapping[str, Any]) -> bool:
    return str(options.get("device")).lower() == "cuda"


def cores_each(hosts: Sequence[float], replicas: int) -> float:
    """The most cores that each replica can reserve on hosts with these: whole ones, or hundredths of one."""
    hundredths = [round(cores * 100) for cores in hosts]
    most = max(hundredths, default=0) // 100 * 100
    whole, partial = range(most, 100, -100), range(100, 0, -1)
    for share in chain(whole, partial):
        if sum(host // share for host in hundredths) >= replicas:
            return share / 100
    return 0.0


def threads_each(cores: int, fraction: float) -> int:
    """`fraction` is a replica's part of its host. Ray may count logical cores, and `cores` are physical."""
    return max(math.floor(round(cores * fraction, 6)), 1)
