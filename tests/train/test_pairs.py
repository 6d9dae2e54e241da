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


@pytest.mark.parametrize("width", [1, 16, 17, 64, 128])
@pytest.mark.parametrize(("rows", "count"), [(0, 3), (2, 1), (200, 27)])
def test_the_kernel_agrees_with_torch_in_float64(rows, count, width, monkeypatch):
    monkeypatch.setattr("outsize.train.models.fields._WORTH_KERNELS", 0)
    torch.manual_seed(0)
    spread = (16 / max(width, 16)) ** 0.5  # so that wider sums are no larger
    products = PairProducts(count)
    vectors = (spread * torch.randn(rows, count, width)).requires_grad_()
    found, wanted = products(vectors), products(vectors.double()).float()
    torch.testing.assert_close(found, wanted)
    weights = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(y, vectors, weights) for y in (found, wanted)))
