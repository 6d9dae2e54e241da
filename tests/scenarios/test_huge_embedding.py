import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from outsize import optim
from outsize.tables import Embedding

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "huge_embedding.py"))


def test_a_row_past_two_gibibytes_trains_as_in_torch():
    rows = 2**31 // (150 * 4) + 2
    table = Embedding(rows, 150)
    optimizer = optim.SGD(table.parameters(), lr=0.001)
    for row in (128, rows - 1):
        before = table.weight[row - 1 : row + 1].detach().clone()
        small = torch.nn.Embedding.from_pretrained(before.clone(), freeze=False)
        expected = EXAMPLE["step"](small, torch.optim.SGD(small.parameters(), lr=0.001), 1)
        assert EXAMPLE["step"](table, optimizer, row) == expected
        assert_close(table.weight[row - 1 : row + 1], small.weight, rtol=2e-7, atol=1e-10)
        assert (table.weight[row - 1 : row + 1] != before).any(1).tolist() == [False, True]


@pytest.mark.big
def test_the_example_trains_at_its_reported_size(capsys):
    EXAMPLE["main"]()
    losses = re.findall(r"row ([\d,]+): loss (\S+) -> (\S+)", capsys.readouterr().out)
    assert [row for row, _, _ in losses] == ["128", "9,999,999"]
    assert all(float(last) < float(first) for _, first, last in losses)
