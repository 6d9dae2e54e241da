import pytest
import torch

from outsize.train.models.interactions import PairProducts


@pytest.mark.parametrize("count", [2, 5])
def test_products_and_their_gradient(count):
    vectors = torch.randn(3, count, 4, dtype=torch.float64, requires_grad=True)
    pairs = [(a, b) for a in range(count) for b in range(a + 1, count)]
    expected = torch.stack([(vectors[:, a] * vectors[:, b]).sum(1) for a, b in pairs], dim=1)
    torch.testing.assert_close(PairProducts(count)(vectors), expected)
    assert torch.autograd.gradcheck(PairProducts(count), vectors)
