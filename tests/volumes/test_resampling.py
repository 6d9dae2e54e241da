import numpy as np
import pytest
import torch
from scipy import ndimage

from outsize.volumes.processing import slices
from outsize.volumes.regions import lengths
from outsize.volumes.resampling import Resizing


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize(
    ("before", "after"), [((70, 9, 64), (33, 20, 64)), ((1, 40, 300), (3, 20, 410))]
)
def test_blocks_give_scipys_zoom_of_the_whole(order, before, after):
    x, found = torch.randn(2, *before), torch.full((2, *after), torch.nan)
    resizing = Resizing(before, after, [order] * 3)
    blocks = [*resizing.blocks(12_000)]
    assert len(blocks) > 2
    for region in blocks:
        held = resizing.footprint(region)
        assert max(np.prod(lengths(one)) for one in (held, region)) <= 12_000
        found[:, *slices(region)] = resizing.along(range(3), x[:, *slices(held)], region)
    for own, values in zip(found, x.double().numpy(), strict=True):
        zoom = np.divide(after, before)
        expected = ndimage.zoom(values, zoom, order=order, mode="nearest", grid_mode=True)
        np.testing.assert_allclose(own, expected, atol=1e-5)
