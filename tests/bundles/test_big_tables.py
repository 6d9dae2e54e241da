import subprocess
import sys

import pytest

SCRIPT = """
import sys, torch
from outsize import bundles

rows, base = int(sys.argv[1]), sys.argv[2]
from outsize.kernels.ahead import peak_bytes as peak
ids = torch.tensor([0, rows // 2, rows - 1])
bundles.save(torch.nn.Embedding(2, 128), (ids % 2,), base)  # The first save imports a great deal.

weight = torch.ones(rows, 128)
weight[ids] = torch.rand(3, 128)
before = peak()
bundles.save(torch.nn.Embedding.from_pretrained(weight), (ids,), base)
assert torch.equal(bundles.load(base)(ids), weight[ids])
print(peak() - before)
"""


@pytest.mark.parametrize(
    "rows", [600_000, pytest.param(2**23 + 1, marks=pytest.mark.big)], ids=["300MB", "past 4GiB"]
)
def test_saving_and_loading_copy_no_table(tmp_path, rows):
    try:
        command = [sys.executable, "-c", SCRIPT, str(rows), tmp_path]
        added = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout
    finally:
        for table in tmp_path.rglob("*.safetensors"):
            table.unlink()
    assert int(added) < 64 << 20
