"""Turn one kernel's Python source into a self-contained object file."""

import functools
import importlib
from typing import Any

import llvmlite.binding as llvm

from outsize.errors import UnsupportedError
from outsize.kernels.catalog import OPERATIONS, Kernel
from outsize.kernels.jobs import LINE_WORDS, word_types
from outsize.kernels.loops.emitter import module_of
from outsize.kernels.target import Target, host

# LLVM turns the square root into an instruction.
_C_LIBRARY = {"memcpy", "memmove", "memset", "sqrtf"}


def compile_object(kernel: Kernel, target: Target) -> bytes:
    """Return machine code that defines one function, `kernel`, and needs only the C library."""
    machine = target.machine()
    return bytes(machine.emit_object(lower(kernel, target, machine)))


def lower(kernel: Kernel, target: Target, machine: Any) -> Any:
    """Return the kernel as an LLVM module for `target`, free of Numba's runtime."""
    if kernel.dtype == "float16" and host().triple.startswith("x86") and not host().has("f16c"):
        raise UnsupportedError(
            "float16 rows need a processor with F16C instructions. Use bfloat16 or float32."
        )
    operation = OPERATIONS[kernel.operation]
    source = importlib.import_module(f"outsize.kernels.loops.{operation.module}")
    task = getattr(source, kernel.operation)
    if operation.emitted:
        return _optimized(
            module_of(functools.partial(task, target), operation.job), target, machine
        )

    import numba  # It takes half a second.

    from outsize.kernels.loops.intrinsics import Layout

    if kernel.dtype:
        task = task(Layout(kernel.dtype, kernel.width, target.lanes))
    elif operation.tuned:
        task = task(target)
    compiled = _claim_tasks(task, operation.job)

    module = llvm.parse_assembly(compiled.inspect_llvm())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == compiled.native_name:
            symbol.name = "kernel"
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_strip_dead_prototype_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))

    # An unresolved symbol would abort the process that loads the kernel without Numba.
    needed = {f.name for f in module.functions if f.is_declaration} - _C_LIBRARY
    if foreign := sorted(name for name in needed if not name.startswith("llvm.")):
        raise UnsupportedError(
            f"Numba {numba.__version__} compiled {kernel.name} with calls into its runtime: "
            f"{', '.join(foreign)}. Unset any NUMBA_* variables, or install another version."
        )
    return module


def _optimized(text: str, target: Target, machine: Any) -> Any:
    """Its loops are unrolled and on vectors already, as far as that pays."""
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


def _claim_tasks(task: Any, job: Any) -> Any:
    """Wrap `task(job, part, parts) -> flags` in the loop that every thread of a launch runs.

    The argument is the block that `launch` packs. Parts are dealt into one run per thread. A thread
    works through its own run, whose data its cache is likely to hold from the previous launch, and
    then helps with the others. So any number of threads, from one up, finishes the work.
    """
    import numba

    from outsize.kernels.loops.intrinsics import atomic_add, atomic_or, call_for_integer, job_reader

    read_job = job_reader(job)
    stride = 2 + len(word_types(job))

    def run(block: Any) -> None:
        total, runs = block[0], block[1]
        own = call_for_integer(block[2]) if block[2] else atomic_add(block, 3, 1)
        for turn in range(runs):
            current = (own + turn) % runs
            start, stop = total * current // runs, total * (current + 1) // runs
            place, first = LINE_WORDS * (1 + runs), 0
            for _ in range(stop - start):
                part = start + atomic_add(block, LINE_WORDS * (1 + current), 1)
                if part >= stop:
                    break
                while part >= first + block[place]:
                    first += block[place]
                    place += stride
                flags = task(read_job(block, place + 2), part - first, block[place])
                if flags:
                    atomic_or(block, place + 1, flags)

    signature = numba.void(numba.types.CPointer(numba.int64))
    return numba.cfunc(signature, error_model="numpy", boundscheck=False)(run)
