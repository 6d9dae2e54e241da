import numpy as np
import pytest
import xxhash

from outsize.errors import ArgumentError
from outsize.kernels.text import hash_texts


def test_hashes_are_xxh64_at_every_length_and_alignment():
    random = np.random.default_rng(0)
    offsets = np.cumsum([3, *range(130), *random.integers(0, 12, 40_000)], dtype=np.int32)
    data = random.integers(0, 256, offsets[-1], dtype=np.uint8)
    texts = np.split(data, offsets)[1:-1]
    expected = [xxhash.xxh64_intdigest(text.tobytes()) for text in texts]
    assert hash_texts(offsets, data)[0].view(np.uint64).tolist() == expected


@pytest.mark.parametrize("offsets", [[], [0, 5], [-1, 2], [2, 1]])
def test_offsets_outside_the_data_are_refused(offsets):
    with pytest.raises(ArgumentError, match="within the 4 bytes"):
        hash_texts(np.array(offsets, np.int64), np.zeros(4, np.uint8))
