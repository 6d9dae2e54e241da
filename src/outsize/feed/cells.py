"""What the readers of single values share: their input, and the error that locates a bad one."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa

from outsize.errors import DataError

Column: TypeAlias = "Sequence[object] | pa.Array | pa.ChunkedArray"
T = TypeVar("T")

BLANKS = " \t\r\n"


class CellError(DataError):
    """A bad value. It keeps its place so that a file's reader can turn the row into a line."""

    def __init__(self, column: str, row: int, cause: str) -> None:
        super().__init__(column, row, cause)
        self.column, self.row, self.cause = column, row, cause

    def __str__(self) -> str:
        return f'column "{self.column}", position {self.row}: {self.cause}'


def shown(value: object) -> str:
    """A value as an error message quotes it: short, and on one line."""
    if isinstance(value, str):
        return '"' + repr(value[:60])[1:-1] + ('..."' if len(value) > 60 else '"')
    return reprlib.repr(value)


def read_each(read: Callable[[object], T], name: str, values: Iterable[object]) -> list[T]:
    """Apply `read`, which raises `ValueError(cause)` for a bad value, to a whole column."""
    results: list[T] = []
    try:
        for value in values:
            results.append(read(value))
    except ValueError as error:
        raise CellError(name, len(results), str(error)) from None
    return results


def python_values(name: str, array: pa.Array) -> list[object]:
    """The values of `array`. Arrow also holds times too fine or too distant for Python."""

    def read(scalar: Any) -> object:
        try:
            return scalar.as_py()
        except (OverflowError, ValueError):
            raise ValueError(
                f"this {array.type} value cannot be read. Store the column as text or integers."
            ) from None

    try:
        return list(array.to_pylist())
    except (OverflowError, ValueError):
        return read_each(read, name, array)


def is_arrow(column: Column) -> bool:
    return isinstance(column, pa.Array | pa.ChunkedArray)


def plain_array(column: Column) -> pa.Array:
    """One contiguous Arrow array, not dictionary-encoded, with any text as `large_string`."""
    array: pa.Array = column
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_string(array.type) or pa.types.is_string_view(array.type):
        array = array.cast(pa.large_string())
    return array
