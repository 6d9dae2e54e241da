import re

import llvmlite.binding as llvm
import pytest

from outsize.kernels.catalog import OPERATIONS, Kernel, kernels_for
from outsize.kernels.compiler import compile_object, lower
from outsize.kernels.target import Target

ARM = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
AVX512 = Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f")
SIXTEEN_BITS = [
    Kernel(op, dtype, 150) for op in ("pool", "sgd") for dtype in ("float16", "bfloat16")
] + [Kernel("pool_wide", "int8", 150)]


def assembly(kernel, target):
    machine = target.machine()
    return machine.emit_assembly(lower(kernel, target, machine))


def test_the_catalog_lists_every_operation():
    assert {kernel.operation for kernel in kernels_for([150], ["bfloat16"])} == set(OPERATIONS)


@pytest.mark.parametrize(
    "kernel", kernels_for([150], ["float32"]) + SIXTEEN_BITS, ids=lambda k: k.name
)
def test_every_kernel_cross_compiles_to_neon_without_library_calls(kernel):
    text = assembly(kernel, ARM)
    assert not re.search(r"\b__(trunc|extend|gnu_|aarch64_)", text)
    assert re.search(r"\b(ldadd|ldxr)\b", text)
    if kernel.dtype:
        assert re.search(r"\bv\d+\.4s\b", text)
    if kernel.dtype and kernel.operation not in ("fill", "coalesce", "spread"):  # No lookups.
        assert "prfm" in text


def test_an_arm_object_file_is_emitted():
    code = compile_object(Kernel("adam", "bfloat16", 7), ARM)
    assert (code[:4], int.from_bytes(code[18:20], "little")) == (b"\x7fELF", 183)
    assert any(section.is_text() for section in llvm.ObjectFileRef.from_data(code).sections())


def test_avx512_gets_its_own_vectors():
    assert re.search(r"vfmadd\w+\s.*%zmm", assembly(Kernel("pool", "float32", 150), AVX512))
