"""Compile what the table kernels launch, for a GPU that need not exist. Print each one's PTX.

Run it without Triton's interpreter. The launches are real but for the last step, so Triton derives
the argument types as it does on a GPU. Arguments are cases such as `adam-float16-64-90`.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from outsize.kernels import gpu


class Driver:
    """Triton keeps compiled kernels by device, so the capability stands in for its number."""

    capability = 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def compile_instead(kernel, grid):
    def launch(*arguments, **options):
        result = kernel.run(*arguments, grid=grid, warmup=True, **options)
        assert result.asm["cubin"]
        compiled.append({"name": result.name, "case": case, "ptx": result.asm["ptx"]})

    return launch


def launch(operation, dtype, width):
    table, values = torch.zeros(4, width, dtype=dtype), torch.zeros(4, width)
    ids = torch.arange(4)
    bags = gpu.Bags(ids, ids.data_ptr(), 4, 2, length=2, mean=True)
    gradients = [gpu.Gradient(bags, values)]
    if operation == "fill":
        gpu.fill(table, 0, True, 0, 1)
    elif operation == "resolve":
        gpu.resolve([gpu.Ids(ids, None, 4, None, bags)])
    elif operation in ("sum", "max"):
        gpu.pool([gpu.Lookup(table, bags, table, operation == "max")])
    elif operation == "gather":
        gpu.pool([gpu.Lookup(table, bags._replace(length=1), table)])
    elif operation == "weight_gradient":
        gpu.weight_gradient(table, bags, values)
    elif operation == "coalesce":
        gpu.coalesce(gradients, 2**40, width, table.device)
    else:
        gpu.update([gpu.Step(operation, table, gradients, 0, [values, values], [0.0] * 6)])


driver, compiled = Driver(), []
triton.runtime.driver.set_active(driver)
triton.JITFunction.__getitem__ = compile_instead
for case in sys.argv[1:]:
    operation, dtype, width, capability = case.split("-")
    driver.capability = int(capability)
    launch(operation, getattr(torch, dtype), int(width))
json.dump(compiled, sys.stdout)
