"""The instruction sets that code is generated for."""

import ctypes
import sys
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

import llvmlite.binding as llvm

from canter.errors import UnsupportedError

Dot: TypeAlias = Literal["portable", "avx2", "vnni", "sdot"]
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


@dataclass(frozen=True)
class Target:
    """No field may change a kernel's results, only its speed."""

    name: str
    triple: str
    cpu: str
    features: str
    dot: Dot  # how integer dot products are lowered
    lanes: int  # 32-bit lanes in a register
    registers: int

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))


# The driver compiles this PTX for any GPU of compute capability 8.0 or later.
CUDA = Target("cuda", "nvptx64-nvidia-cuda", "sm_80", "+ptx70", "portable", 1, 255)


def choose_target(triple: str, cpu: str, features: dict[str, bool]) -> Target:
    """The best use of a CPU that has these LLVM features."""

    def has(*names: str) -> bool:
        return all(features.get(name) for name in names)

    if triple.startswith(("aarch64", "arm64")):
        flags = _flags({"sve": False} | features)  # a CPU's name may imply it where the system has it switched off
        # LLVM lists no features on macOS, where every Arm CPU has dot products.
        if has("dotprod") or cpu.startswith("apple"):
            return Target("neon-dotprod", triple, cpu, flags, "sdot", 4, 32)
        return Target("neon", triple, cpu, flags, "portable", 4, 32)
    if not triple.startswith("x86_64"):
        raise UnsupportedError(f"Canter runs on x86-64 and AArch64, and this machine is {triple}")
    if missing := [name.upper() for name in ("avx2", "fma", "f16c") if not has(name)]:
        raise UnsupportedError(f"Canter needs AVX2, FMA and F16C, and this CPU ({cpu}) lacks {', '.join(missing)}")
    flags = _flags(features)
    if has("avx512vnni", "avx512bw", "avx512dq", "avx512vl") and features.get("avx512f") is not False:
        return Target("avx512-vnni", triple, cpu, flags, "vnni", 16, 32)
    if has("avxvnni"):
        return Target("avx-vnni", triple, cpu, flags, "vnni", 8, 16)
    return Target("avx2", triple, cpu, flags, "avx2", 8, 16)


def _flags(features: dict[str, bool]) -> str:
    """LLVM applies these in order: `+` also adds what a feature builds on, and `-` also removes what builds on it.

    So the absent ones come last. A virtual machine may list a feature without its base, as `sve2` without `sve`.
    """
    present = [f"+{name}" for name in sorted(features) if features[name]]
    absent = [f"-{name}" for name in sorted(features) if not features[name]]
    return ",".join(present + absent)


@cache
def host_target() -> Target:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # how llvmlite says that LLVM lists none on this system
        features = {}
    triple = llvm.get_process_triple()
    if sys.platform == "linux" and triple.startswith("aarch64"):  # where LLVM's list leaves dot products out
        features["dotprod"] = bool(ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP)
    return choose_target(triple, llvm.get_host_cpu_name(), features)
