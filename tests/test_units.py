import pytest

from outsize.errors import ArgumentError
from outsize.units import format_size, parse_size


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        ("2GiB", 2 << 30),
        (" 1.5 gib ", 3 << 29),
        ("512Mi", 512 << 20),
        ("500MB", 500_000_000),
        ("2G", 2_000_000_000),
        ("100 B", 100),
        ("4096", 4096),
        (4096, 4096),
        (format_size(3 << 20), 3 << 20),
    ],
)
def test_sizes_are_read_as_people_write_them(size, nbytes):
    assert parse_size(size) == nbytes


@pytest.mark.parametrize("size", ["", "lots", "-1GiB", "0MB", "1,5GiB", "2 GiBs", 0, 1.5, True])
def test_what_is_no_size_is_refused_by_name(size):
    with pytest.raises(ArgumentError, match='--memory must be a size such as "2GiB"'):
        parse_size(size, "--memory")
