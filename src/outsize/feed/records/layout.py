"""Decide, from the first lines of delimited text, on its delimiter and its column names."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from outsize.errors import DataError
from outsize.feed.cells import MISSING
from outsize.feed.names import check_width, fold, listed, no_such_column

DELIMITERS = ("\t", "::", ";", ",", "|", " ")
STAND_IN = "\x1f"  # for "::", since both parsers split at single characters only

_SAMPLE = 50
_NUMERAL = re.compile(r"\s*[+-]?[0-9][0-9.,]*\s*")

Sample = list[tuple[int, list[str]]]  # records that are not blank, each with its last line


@dataclass(frozen=True)
class Layout:
    delimiter: str
    columns: tuple[str, ...]
    header_line: int = 0  # the data starts after it
    title_lines: int = 0
    guessed: bool = False


@dataclass(frozen=True)
class Expected:
    """What the caller knows of a file's columns. A header has all of `needed`.

    Without one, `names` are the columns. Without those, `guesses` are tried by their length.
    """

    needed: Sequence[str]
    names: Sequence[str] = ()
    guesses: Sequence[Sequence[str]] = ()

    def is_header(self, cells: Sequence[str]) -> bool:
        found = set(map(fold, cells))
        # Given names say that there is no header, and a stray cell such as "y" must not undo that.
        return all(fold(name) in found for name in self.needed) and (
            not self.names or 2 * sum(fold(name) in found for name in self.names) > len(self.names)
        )


def split_records(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    """Split by the rules of CSV, taking no more lines than each record needs."""
    if len(delimiter) == 1:
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    records = split_records((line.replace(delimiter, STAND_IN) for line in lines), STAND_IN)
    return ([cell.replace(STAND_IN, delimiter) for cell in cells] for cells in records)


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def find_layout(lines: Sequence[str], expected: Expected) -> Layout:
    samples = {delimiter: _sample(lines, delimiter) for delimiter in DELIMITERS}
    samples = {delimiter: sample for delimiter, sample in samples.items() if sample}
    if not samples:
        raise DataError("the first row has a quote that is not closed.")
    # Any text splits at spaces, so they come last. Ties keep the order of DELIMITERS.
    ranked = sorted(samples, key=lambda mark: (mark == " ", -_usual_width(samples[mark])))

    for delimiter in ranked:
        sample = samples[delimiter]
        for line, cells in sample:
            # A title may happen to name the columns, but it is narrower than the rows below.
            if expected.is_header(cells) and 2 * len(cells) > _usual_width(sample):
                _refuse_data_above(line, len(cells), sample)
                above = line - 1 - "".join(cells).count("\n")
                return Layout(delimiter, tuple(cell.strip() for cell in cells), line, above)

    for delimiter in ranked:
        sample = samples[delimiter]
        for names in [expected.names] if expected.names else expected.guesses:
            fits = len(names) == len(sample[0][1]) == _usual_width(sample)
            if fits and expected.names:
                _refuse_other_header(sample)
                return Layout(delimiter, tuple(names))
            if fits and not _starts_with_header(sample, names):
                return Layout(delimiter, tuple(names), guessed=True)
        if _usual_width(sample) > 1 and not expected.names:
            break
    delimiter = next((mark for mark in ranked if _usual_width(samples[mark]) > 1), ranked[0])
    if len(expected.names) == _usual_width(samples[delimiter]):
        return Layout(delimiter, tuple(expected.names))  # reading will name the odd line
    raise DataError(_mismatch(samples[delimiter], expected))


def _sample(lines: Sequence[str], delimiter: str) -> Sample:
    last = 0

    def counted() -> Iterator[str]:
        nonlocal last
        for line in lines:
            last += 1
            yield line

    sample: Sample = []
    records = split_records(counted(), delimiter)
    try:
        while len(sample) < _SAMPLE:
            if not is_blank(cells := next(records)):
                sample.append((last, cells))
    except (StopIteration, csv.Error):
        pass
    return sample


def _refuse_data_above(header_line: int, width: int, sample: Sample) -> None:
    for line, cells in sample:
        full = len(cells) == width and 2 * sum(map(bool, cells)) > width
        if line < header_line and full and any(map(_NUMERAL.fullmatch, cells)):
            raise DataError(
                f"line {line} looks like data, but the header is below it, on line {header_line}."
            )


def _refuse_other_header(sample: Sample) -> None:
    if _starts_with_header(sample, ()):
        line, cells = sample[0]
        raise DataError(
            f"line {line} looks like a header ({listed(cells)}), but --columns is for a file "
            "without one. Remove that line or, if it is data, put a header above it."
        )


def _usual_width(sample: Sample) -> int:
    widths = sorted(len(cells) for _, cells in sample)
    return widths[len(widths) // 2]


def _starts_with_header(sample: Sample, names: Sequence[str]) -> bool:
    """Whether the first row holds names, so that scoring it as data would be a silent mistake."""
    first, *rest = (cells for _, cells in sample)
    if any(map(_NUMERAL.fullmatch, first)):
        return False
    if set(map(fold, first)) & set(map(fold, names)):
        return True
    below = zip(*rest, strict=False)
    return any(
        fold(top) not in MISSING and all(map(_NUMERAL.fullmatch, column))
        for top, column in zip(first, below, strict=False)
    )


def _mismatch(sample: Sample, expected: Expected) -> str:
    width = _usual_width(sample)
    check_width(width)
    if expected.names:
        return f"{len(expected.names)} column names were given, but the rows have {width} cells."
    rows = [(line, cells) for line, cells in sample if len(cells) == width]
    first = rows[0][1]
    advice = "If the file has no header, name its columns with --columns."
    if expected.guesses and not _starts_with_header(rows, expected.guesses[0]):
        if width in map(len, expected.guesses):
            line, cells = sample[0]
            return (
                f"line {line} has {len(cells)} cells, but most rows have {width}. "
                "A file without a header must start with its data."
            )
        trained = expected.guesses[0]
        return (
            f"the rows have {width} cells, but the model was trained on {len(trained)} "
            f"({listed(trained)}). {advice}"
        )
    found = set(map(fold, first))
    absent = next(name for name in expected.needed if fold(name) not in found)
    return f"{no_such_column(absent, first)} {advice}"
