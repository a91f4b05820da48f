"""A word has one meaning."""

import ast
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "src" / "canter"
# Each kind of device implements the protocol under its name, and is chosen by module: `cpu.Device`, `cuda.Device`.
IMPLEMENTATIONS = {("Device", "devices/cpu.py"), ("Device", "devices/cuda.py")}


def test_no_public_class_name_means_two_things():
    homes = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        home = path.relative_to(PACKAGE).as_posix()
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and (node.name, home) not in IMPLEMENTATIONS:
                homes[node.name].append(home)
    assert {name: files for name, files in homes.items() if len(files) > 1 and not name.startswith("_")} == {}
