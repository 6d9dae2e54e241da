"""Sizes as people read and write them."""

import operator
import re
from fractions import Fraction

from outsize.errors import ArgumentError

_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_SIZE = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*(?:([kmgtpe])(i?)b?|b)?", re.ASCII | re.I)


def format_size(nbytes: int) -> str:
    """Spell a number of bytes in the largest binary unit that it reaches, as in `5.7 GiB`."""
    if nbytes < 1024:
        return f"{nbytes} B"
    power = min((nbytes.bit_length() - 1) // 10, len(_UNITS))
    return f"{nbytes / 1024**power:.1f} {_UNITS[power - 1]}"


def parse_size(size: int | str, name: str = "memory") -> int:
    """Read a positive number of bytes. `2GiB` and `2Gi` are binary; `2GB` and `2G` are decimal."""
    nbytes = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary = match.groups()
        power = "kmgtpe".index(prefix.lower()) + 1 if prefix else 0
        nbytes = int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif hasattr(size, "__index__") and not isinstance(size, bool):
        nbytes = operator.index(size)
    if nbytes < 1:
        raise ArgumentError(f'{name} must be a size such as "2GiB" or "500MB", not {size!r}.')
    return nbytes
