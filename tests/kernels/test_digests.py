import json

import llvmlite.binding as llvm
import pytest

from canter.compiler import host_target
from canter.compiler.target import choose_target
from tests.kernels.digests import CASES, FILE, digests_of
from tests.kernels.products import SLOW_TO_COMPILE
from tests.marks import slow_but


@pytest.mark.parametrize("case", slow_but(CASES, *{*CASES} - {*SLOW_TO_COMPILE}))
def test_every_cpu_gives_the_same_bits(case):
    """If a change is meant to alter them, `python -m tests.kernels.digests` writes the digests again."""
    assert digests_of(case) == json.loads(FILE.read_text())[case]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "hidden"), [("avx-vnni", ("avx512",)), ("avx2", ("avx512", "avxvnni"))])
def test_so_do_the_older_instruction_sets_that_this_cpu_has(name, hidden):
    host = host_target()
    features = {} if host.is_arm else llvm.get_host_cpu_features()
    older = {feature: present and not feature.startswith(hidden) for feature, present in features.items()}
    if not older or name == host.name or (target := choose_target(host.triple, host.cpu, older)).name != name:
        pytest.skip(f"{name} is not an older instruction set of this CPU")
    assert {case: digests_of(case, target) for case in CASES} == json.loads(FILE.read_text())
