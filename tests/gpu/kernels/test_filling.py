import pytest
import torch


@pytest.mark.parametrize("normal", [True, False])
@pytest.mark.parametrize(
    ("dtype", "width"),
    [(torch.float32, 1), (torch.float32, 150), (torch.bfloat16, 16), (torch.float16, 16)],
)
def test_rows_start_with_the_bits_that_they_have_on_the_cpu(
    kernels, host, gpu, dtype, width, normal
):
    settings = (-(2**62) - 5, normal, 0.1, 0.3, (2**40 + 1, 3))
    rows = 5000 // width
    table = torch.full((rows + 1, width), 7, dtype=dtype, device=gpu)
    kernels.fill(table[:rows], *settings)
    expected = host.fill(torch.empty(rows, width, dtype=dtype), *settings)
    assert torch.equal(table[:rows].cpu(), expected)
    assert (table[rows] == 7).all()
