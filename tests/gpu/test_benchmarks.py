"""The benchmarks run only where a GPU is at hand, so nothing else would show that one broke."""

import re
import sys

import pytest
from torch import nn


def test_each_contender_for_tables_is_timed(gpu, monkeypatch, pytestconfig):
    pytest.importorskip("triton")
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    from benchmarks.gpu import tables

    for name, value in {"BATCHES": 1, "ROUNDS": 1, "KINDS": ["Zipf"], "RULES": ["SGD"]}.items():
        monkeypatch.setattr(tables, name, value)
    *_, on_gpu, with_model, beside = tables.report(gpu, [tables.Workload(2, 10, 16, 3, 2)])
    assert on_gpu.startswith("| SGD | 2 × 10 × 16 | 3 × 2 | Zipf |")
    assert with_model.startswith("| SGD, with a model |")
    assert beside.startswith("| SGD on the host, with a model |")
    for line in (on_gpu, with_model, beside):
        assert re.search(r" ms \| [\d.]+× torch.*× torch merged", line)


def test_volumes_are_timed_and_compared_with_torch(gpu, monkeypatch, pytestconfig):
    monkeypatch.setitem(sys.modules, "tensorflow", None)  # MONAI would load it.
    pytest.importorskip("monai")
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    from benchmarks.gpu import volumes

    _, *lines = volumes.report(gpu, nn.Conv3d(1, 2, 3, padding=1), 8)
    assert len(lines) == 5
    assert lines[-1].startswith("| Outsize in a quarter")
    assert float(lines[-1].split("|")[-2]) < 1e-5
