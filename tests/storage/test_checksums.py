import random

import pytest
import xxhash

from outsize.storage.checksums import DamagedError, check_file, write_file


@pytest.mark.parametrize("size", [0, 1, 70_000, 3_000_000])
def test_the_checksum_is_xxh128_of_the_file(tmp_path, size):
    data = random.Random(0).randbytes(size)
    checksum = write_file(tmp_path / "file", [data[:5], memoryview(data)[5:]])
    assert (tmp_path / "file").read_bytes() == data
    assert (checksum.size, checksum.whole) == (size, xxhash.xxh128_hexdigest(data))
    check_file(tmp_path / "file", checksum, whole=True)


def test_a_sample_finds_an_unfinished_copy_and_the_whole_finds_any_byte(tmp_path):
    path, data = tmp_path / "file", random.Random(0).randbytes(8_000_000)
    checksum = write_file(path, [data])

    path.write_bytes(data[:100_000] + bytes([data[100_000] ^ 1]) + data[100_001:])
    check_file(path, checksum, whole=False)
    with pytest.raises(DamagedError, match="file is damaged"):
        check_file(path, checksum, whole=True)

    path.write_bytes(data[:-4] + bytes(4))
    with pytest.raises(DamagedError, match="file is damaged"):
        check_file(path, checksum, whole=False)

    path.write_bytes(data[:10])
    with pytest.raises(DamagedError, match="has 10 bytes, but 8,000,000 were saved"):
        check_file(path, checksum, whole=False)
