import pytest
import torch

from outsize.kernels.jobs import ABSENT, BAD_ID, BAD_OFFSETS, PADDING


@pytest.fixture
def request_for(kernels, gpu):
    def make(ids, offsets=None, bags=None, limit=10, padding=None):
        ids = torch.as_tensor(ids, device=gpu)
        size = ids.numel()
        if offsets is not None:
            offsets = torch.as_tensor(offsets, device=gpu)
        if bags is None:
            bags = size if offsets is None else len(offsets)
        memory = torch.full((size + bags + 2,), 99, device=gpu)
        bounds = 0 if offsets is None else memory.data_ptr() + 8 * size
        into = kernels.Bags(memory, memory.data_ptr(), size, bags, bounds)
        return kernels.Ids(ids, offsets, limit, padding, into)

    return make


@pytest.mark.first
def test_each_lookup_of_a_launch_gets_its_rows_bounds_and_flags(kernels, gpu, request_for):
    strided = torch.arange(10, dtype=torch.int32, device=gpu)
    nothing = strided[:0]
    cases = [
        (request_for([3, 0, 9]), [3, 0, 9], 0),
        (request_for([3, 0, 9], padding=0), [3, PADDING, 9], 0),
        (request_for([10, -1, 2**40, 1]), [ABSENT, ABSENT, ABSENT, 1], BAD_ID),
        (request_for(nothing), [], 0),
        (request_for([2**40], limit=2**41), [2**40], 0),
        (request_for(strided[::3], strided[:4:2]), [0, 3, 6, 9, 0, 2, 4], 0),
        (request_for(strided.view(2, 5)[:, :2]), [0, 1, 5, 6], 0),
        (request_for([1, 2, 3], [0, 0, 2], bags=2), [1, 2, 3, 0, 0, 2], 0),
        (request_for([1, 2], nothing), [1, 2, 0], 0),
        (request_for(nothing, [0, 0]), [0, 0, 0], 0),
    ]
    flags, _ = kernels.resolve([request for request, _, _ in cases])
    assert flags.tolist() == [flag for _, _, flag in cases]
    for request, written, _ in cases:
        memory = request.into.memory.tolist()
        assert memory == written + [99] * (len(memory) - len(written))


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 5], [0, -(2**50), 2**50]])
def test_bad_offsets_are_flagged_and_later_kernels_stay_in_range(
    kernels, gpu, request_for, offsets
):
    request = request_for([1, 2, 3, 50], offsets)
    assert kernels.resolve([request])[0].tolist() == [BAD_ID | BAD_OFFSETS]
    assert all(0 <= bound <= 4 for bound in request.into.memory[4:-1].tolist())
    pooled = torch.empty(len(offsets), 4, device=gpu)
    kernels.pool([kernels.Lookup(torch.ones(10, 4, device=gpu), request.into, pooled)])
    assert set(pooled.flatten().tolist()) <= {0, 1, 2, 3}


def test_faults_are_found_in_any_program_and_between_two(kernels, request_for):
    ids, offsets = torch.zeros(1100, dtype=torch.int64), torch.arange(1100)
    late, between = ids.clone(), offsets.clone()
    late[-1], between[512] = 10, 510
    requests = [request_for(ids, offsets), request_for(late, offsets), request_for(ids, between)]
    assert kernels.resolve(requests)[0].tolist() == [0, BAD_ID, BAD_OFFSETS]
    assert requests[0].into.memory[1100:-1].tolist() == list(range(1101))
