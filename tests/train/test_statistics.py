import numpy as np
import torch

from outsize.train.models.scaling import Moments


def test_moments_skip_missing_values_and_survive_a_large_mean():
    values = torch.randn(1000, 2, dtype=torch.float64) + torch.tensor([0, 1e9])
    values[:150, 0] = values[::3, 1] = torch.nan
    moments = Moments(2)
    for batch in values.split(100):
        moments.add(batch)
    np.testing.assert_allclose(moments.mean, np.nanmean(values, 0))
    np.testing.assert_allclose(moments.deviation, np.nanstd(values, 0), rtol=1e-5)
    np.testing.assert_array_equal(moments.high, np.nanmax(values, 0))


def test_a_constant_or_empty_column_has_no_deviation():
    moments = Moments(2)
    moments.add(torch.tensor([[0.1, torch.nan]] * 7, dtype=torch.float64))
    assert moments.deviation.tolist() == [0, 0]
