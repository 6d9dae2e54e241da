"""The processor that a kernel is compiled for."""

import functools
from typing import Any, NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def lanes(self) -> int:
        """The floats in one vector register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.triple.startswith("x86") and not self.has("avx512f") else 32

    def machine(self) -> Any:
        if self.triple == llvm.get_process_triple():  # Each target's tables take memory.
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
        else:
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        # A loaded kernel may lie anywhere in the address space, far from its constants and libc.
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=self.features, opt=2, codemodel="jitdefault", jit=True
        )


@functools.cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system; the CPU's name implies them.
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
