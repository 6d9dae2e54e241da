import torch
from torch.testing import assert_close

from outsize.cluster.collectives import pack, unpack


def test_small_tensors_of_a_kind_travel_as_one_and_big_ones_are_not_copied():
    big = torch.randn(1 << 17, 2)
    message = [torch.arange(3), torch.randn(2, 5).T, big, torch.empty(0, 2), torch.arange(4)]
    message += [torch.randn(3, 2).half(), torch.tensor([True, False]), torch.randn(1, 2)]
    packed = pack(message)
    assert len(packed) == 6
    assert any(tensor is big for tensor in packed)
    assert_close(unpack(packed), message, rtol=0, atol=0)
    assert unpack(pack([])) == []
