"""Kernels as native code in this process."""

import llvmlite.binding as llvm

from canter.compiler import Target
from canter.compiler.cache import cached_code, symbol_of
from canter.compiler.codegen import target_machine
from canter.compiler.kernel import Kernel


class Linker:
    """The code is unloaded when this is dropped."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._jit = llvm.create_lljit_compiler(target_machine(target), suppress_errors=True)
        self._libraries: list[llvm.ResourceTracker] = []
        self._addresses: dict[Kernel, int] = {}

    def address_of(self, kernel: Kernel) -> int:
        """Load a kernel, compiling it first unless it is cached. The linker raises on a symbol that it lacks."""
        if kernel not in self._addresses:
            symbol = symbol_of(kernel, self._target)
            library = llvm.JITLibraryBuilder().add_object_img(cached_code(kernel, symbol, self._target))
            self._libraries.append(library.export_symbol(symbol).link(self._jit, symbol))
            self._addresses[kernel] = self._libraries[-1][symbol]
        return self._addresses[kernel]
