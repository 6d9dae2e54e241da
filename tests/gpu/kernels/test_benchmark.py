"""The benchmark runs only where a GPU is at hand, so nothing else would show that it broke."""

import re

import pytest


def test_the_benchmark_times_each_contender(gpu, monkeypatch, pytestconfig):
    pytest.importorskip("triton")
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    from benchmarks.gpu import cases

    for name, value in {"BATCHES": 1, "ROUNDS": 1, "KINDS": ["Zipf"], "RULES": ["Adam"]}.items():
        monkeypatch.setattr(cases, name, value)
    *_, on_gpu, beside = cases.report(gpu, [cases.Workload(2, 10, 16, 3, 2)])
    assert on_gpu.startswith("| Adam | 2 × 10 × 16 | 3 × 2 | Zipf |")
    assert beside.startswith("| SGD on the host, with a model |")
    for line in (on_gpu, beside):
        assert re.search(r" ms \| [\d.]+× torch.*× torch merged", line)
