import resource

import pytest
import torch

from outsize import cluster
from outsize.errors import ArgumentError, UnsupportedError

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.int64, torch.uint32, torch.float8_e4m3fn),
    *(torch.bfloat16, torch.float16, torch.float64, torch.complex64),
]


def samples():
    random = torch.Generator().manual_seed(0)
    small = torch.rand(6, 5, 4, generator=random) * 9
    big = torch.rand(3, 2200, 2100, generator=random)  # Even one of its planes exceeds a piece.
    waves = torch.randn(400_000, dtype=torch.complex64, generator=random)
    return [
        *(small.floor().to(dtype) for dtype in DTYPES),
        *(torch.tensor(2.5), torch.empty(0), torch.empty(3, 0, 2, dtype=torch.int8)),
        *(small.permute(2, 0, 1), small[1::2, :, 3], small[0, 0].expand(7, 4)),
        *(waves[:9].conj(), waves.conj(), waves[:1].conj().imag, waves.conj().imag),
        *(big, big.transpose(1, 2), big[:, ::3, 1:], big.view(-1)[::2], big > 0.5),
        torch.nn.Parameter(small),
        torch.nn.Parameter(big[0]) * 2,
    ]


def test_every_dtype_shape_and_stride_arrives():
    def work():
        for tensor in samples():
            if cluster.rank() == 0:
                cluster.send(tensor, 1)
            else:
                found = cluster.recv(0)
                torch.testing.assert_close(found, tensor.detach(), rtol=0, atol=0)
                assert found.is_contiguous()
                assert not found.requires_grad

    cluster.run(work)


def test_bad_arguments_are_refused_and_leave_the_cluster_usable():
    def work():
        peer, one = 1 - cluster.rank(), torch.ones(1)
        for call, kind, message in [
            (lambda: cluster.send(one, 2), ArgumentError, "`to` is 2, but the workers are 0 to 1"),
            (lambda: cluster.recv(-1), ArgumentError, "`source` is -1"),
            (lambda: cluster.recv("0"), ArgumentError, "`source` is '0'"),
            (lambda: cluster.recv(1 - peer), ArgumentError, "itself"),
            (lambda: cluster.send([1], peer), ArgumentError, "not list"),
            (lambda: cluster.send(one.to_sparse(), peer), UnsupportedError, "sparse"),
            (lambda: cluster.send(one.to("meta"), peer), UnsupportedError, "on meta"),
        ]:
            with pytest.raises(kind, match=message):
                call()
        return cluster.send(one, 1) if peer else cluster.recv(0)

    assert cluster.run(work) == [None, torch.ones(1)]


def test_outside_a_cluster_there_is_one_worker():
    cluster.join()
    assert (cluster.rank(), cluster.size()) == (0, 1)
    with pytest.raises(ArgumentError, match=r"only worker 0\. Use cluster\.run"):
        cluster.send(torch.ones(1), 1)


@pytest.mark.big
@pytest.mark.parametrize("strided", [False, True])
def test_a_tensor_over_4_gib_crosses_intact_in_bounded_memory(strided):
    rows, width = 33_000, 16_384
    assert rows * width * 8 > 2**32

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def work():
        before, pitch = peak(), width + strided
        if cluster.rank() == 0:
            tensor = torch.arange(rows * pitch).view(rows, pitch)[:, :width]
            cluster.send(tensor, 1)
        else:
            tensor = cluster.recv(0)
        extra = peak() - before - tensor.nbytes
        assert tensor.shape == (rows, width)
        columns = torch.arange(width)
        assert all(torch.equal(tensor[row], columns + row * pitch) for row in range(rows))
        return extra

    assert max(cluster.run(work)) < 256e6
