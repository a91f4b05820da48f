"""Instruction sets that this machine may not have: their code is compiled, and read."""

import re

import pytest

from canter.compiler.codegen import listings
from canter.compiler.language import Ptr, i64, kernel, parallel
from canter.compiler.target import choose_target
from canter.devices import workers
from canter.kernels.cpu.product import product
from canter.quant import FORMATS
from tests.marks import slow_but

TARGETS = {
    target.name: target
    for target in (
        choose_target(f"{architecture}-unknown-linux-gnu", cpu, dict.fromkeys(features.split(), True))
        for architecture, cpu, features in [
            ("x86_64", "znver4", "avx2 fma f16c avx512vnni avx512bw avx512dq avx512vl"),
            ("x86_64", "alderlake", "avx2 fma f16c avxvnni"),
            ("aarch64", "neoverse-n1", "neon dotprod"),
        ]
    )
}
DOT = {"avx512-vnni": r"vpdpbusd.*zmm", "avx-vnni": r"\{vex\}\s+vpdpbusd.*ymm", "neon-dotprod": r"sdot\s+v\d+\.4s"}
LOOKUP = {"avx512-vnni": r"vpshufb.*zmm", "avx-vnni": r"vpshufb.*ymm", "neon-dotprod": r"tbl\s+v\d+\.16b"}
SPILL = r"\(%rsp\).*%[xyz]mm|%[xyz]mm.*\(%rsp\)|\bq\d+, \[sp"  # a vector on the stack


def inner_loops(target, name):
    """The straight runs of code that hold dot products."""
    assembly = listings(product(format=FORMATS[name]), TARGETS[target])[1]
    return [run for run in re.split(r"\n\.LBB", assembly) if re.search(DOT[target], run)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", slow_but(["Q4_0", "Q8_0", "IQ4_NL"], "IQ4_NL"))
def test_inner_loops_hold_the_dot_instruction_and_no_spills(target, name):
    loops = inner_loops(target, name)
    sums = min(TARGETS[target].registers // 2, 12)
    assert max(len(re.findall(DOT[target], loop)) for loop in loops) >= 8 * sums
    assert any(re.search(LOOKUP[target], loop) for loop in loops) == (name == "IQ4_NL")
    assert [re.findall(SPILL, loop) for loop in loops] == [[]] * len(loops)


@kernel
def square(words: Ptr[i64]) -> None:
    """NEON cannot multiply 64-bit lanes, so LLVM uses SVE for this wherever it may."""
    for _ in parallel(1):
        words.store(0, words.load(0, 2) * words.load(0, 2))


@pytest.mark.parametrize(
    ("cpu", "features", "uses_sve"),
    [
        ("neoverse-v2", {"sve": True, "sve2": True}, True),
        ("generic", {"sve": False, "sve2": True}, False),  # a Linux guest on an M4
        ("generic", {"sve2": True}, False),
        ("generic", {"sve": False, "sve2": True, "sve2-sha3": True}, False),
        ("neoverse-v2", {}, False),  # a kernel that was started with SVE off
    ],
)
def test_sve_is_used_only_where_the_system_lists_sve_itself(cpu, features, uses_sve):
    target = choose_target("aarch64-unknown-linux-gnu", cpu, {"neon": True, "dotprod": True} | features)
    assert bool(re.search(r"\bz\d+\.d", listings(square(), target)[1])) == uses_sve


def test_avx512_is_not_used_without_its_foundation():
    listed = ["avx2", "fma", "f16c", "avx512vnni", "avx512bw", "avx512dq", "avx512vl"]
    target = choose_target("x86_64-unknown-linux-gnu", "znver4", dict.fromkeys(listed, True) | {"avx512f": False})
    assembly = listings(product(format=FORMATS["Q8_0"]), target)[1]
    assert "vpmaddubsw" in assembly
    assert not re.search(r"zmm|%k\d|mm(1[6-9]|[23]\d)", assembly)


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instructions"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "neon dotprod", [r"mrs\s+x\d+, CNTVCT_EL0", "isb"]),
        ("arm64-apple-darwin24.0.0", "apple-m2", "", [r"mrs\s+x\d+, CNTVCT_EL0", "isb"]),
        ("x86_64-pc-windows-msvc", "znver3", "avx2 fma f16c", ["rdtsc", "pause"]),
    ],
)
def test_workers_read_a_real_clock_before_and_after_a_stage_and_relax_as_they_spin(triple, cpu, features, instructions):
    target = choose_target(triple, cpu, dict.fromkeys(features.split(), True))
    assembly = listings(workers.lead(), target)[1]
    assert all(len(re.findall(instruction, assembly)) >= 2 for instruction in instructions)
