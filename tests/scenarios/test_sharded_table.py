import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from outsize import bundles

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded_table.py"


@pytest.mark.big
def test_twenty_million_rows_train_and_are_saved_with_each_worker_under_six_gigabytes(tmp_path):
    try:
        command = [sys.executable, EXAMPLE, tmp_path]
        run = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=900)
        workers = re.findall(r"loss (\S+) -> (\S+), peak (\S+) GB", run.stdout)
        assert len(workers) == 2
        for first, last, peak in workers:
            assert float(last) < float(first) / 10
            assert 5.12 < float(peak) < 6

        # The example's batch, which has the last row, is what the bundle must have learnt.
        torch.manual_seed(1)
        ids, labels = torch.randint(20_000_000, (4096, 4)), torch.rand(4096, 1).round()
        ids[0, 0] = 19_999_999
        scores = bundles.load(tmp_path)(ids)
        assert functional.binary_cross_entropy_with_logits(scores, labels) < 0.07
        assert torch.equal(scores > 0, labels > 0)
    finally:
        for table in tmp_path.rglob("*.safetensors"):
            table.unlink()
