"""The interpreter accepts much that the compiler refuses, and says nothing of instructions."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from outsize import kernels

pytest.importorskip("triton")

# Every branch that is settled at compile time is taken by some case. Narrow rows compile fastest.
CASES = [
    "resolve-float32-1-80",
    "resolve-float32-1-90",
    "fill-bfloat16-2-80",
    "fill-float32-4-90",
    "max-bfloat16-1-80",
    "gather-float16-3-80",
    "sum-float32-64-90",
    "weight_gradient-float16-1-80",
    "weight_gradient-float32-1-90",
    "momentum-float16-1-80",
    "adagrad-bfloat16-1-80",
    "adam-float32-1-80",
    "rowwise_adagrad-float32-1-80",
    "coalesce-float32-1-80",
    "sgd-float32-132-90",
    "rowwise_adagrad-float32-132-90",
]


@pytest.fixture(scope="module")
def compiled():
    # The simulator turns the interpreter on. The other paths may be the only way to Outsize.
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    kept = os.pathsep.join(path for path in paths if Path(path).name != "simulator")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": kept}
    command = [sys.executable, "-P", Path(__file__).with_name("compile_launches.py"), *CASES]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=540)
    assert done.returncode == 0, done.stderr[:2000] + done.stderr[-4000:]
    return json.loads(done.stdout)


@pytest.mark.long
def test_every_kernel_compiles_for_both_targets_to_what_its_results_and_speed_need(compiled):
    sources = "".join(path.read_text() for path in Path(*kernels.__path__, "gpu").glob("*.py"))
    launched = set(re.findall(r"\.run\((\w+),", sources)) - {"entries"}  # A plan's own argument.
    for target in ("sm_80", "sm_90"):
        assert {one["name"] for one in compiled if f".target {target}" in one["ptx"]} == launched

    for one in compiled:
        name, case, ptx = one["name"], one["case"], one["ptx"]
        assert not re.search(r"\b(atom|red)\.\S*f(16|32)", ptx), case  # Sums keep their order.
        if name == "_fill":  # Only exactly rounded operations give the CPU's bits.
            assert not re.search(r"\bfma\.|\.approx\.|\bdiv\.full", ptx), case
        if name in ("_pool", "apply_rule") and int(case.split("-")[2]) >= 64:
            assert "ld.global.v4" in ptx, case
            assert "st.global.v4" in ptx, case
