"""Score a record file with a saved model, and write the scores as CSV."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import torch

from outsize.bundles import Bundle
from outsize.errors import ArgumentError
from outsize.feed.cells import Column, is_arrow, plain_array
from outsize.feed.encoding import Encoding
from outsize.feed.names import listed
from outsize.feed.records.file import RecordFile
from outsize.feed.records.layout import Expected
from outsize.train.progress import Progress

_BATCH_ROWS = 4096
_FORMULA = re.compile(r"[\t\r]|\s*[=+@-]")
_SIGNED_NUMBER = re.compile(r"\s*[+-][0-9.,]*(?:[eE][+-]?[0-9]+)?\s*")


def write_predictions(
    bundle: Bundle,
    path: Path,
    out: TextIO,
    progress: Progress,
    *,
    keep: Sequence[str] = (),
    columns: Sequence[str] = (),
    raw: bool = False,
) -> None:
    """Write a header, then one row for each of the file's, in its order."""
    encoding = bundle.encoding
    if encoding is None:
        raise ArgumentError(
            f"{bundle.path} was saved without an encoding, so it takes tensors, not a record "
            "file. Call it through outsize.bundles.load or outsize serve."
        )
    writer = csv.writer(out, lineterminator="\n")
    with RecordFile(path, Expected(encoding.inputs, columns, _layouts(encoding))) as file:
        blocks = file.read((*encoding.inputs, *keep))
        if file.guessed:
            progress.note(
                f"{path} has no header, so its columns are taken to be {listed(file.columns)}. "
                "If they are not, give --columns."
            )
        writer.writerow([*_copied(keep, raw), "prediction"])
        for rows in blocks:
            parts = (tensor.split(_BATCH_ROWS) for tensor in rows.inputs(encoding).values())
            scores = torch.cat([_score(bundle, batch) for batch in zip(*parts, strict=True)])
            # Arrow prints the fewest digits that give the same float32 back.
            texts = pa.array(scores.numpy()).cast(pa.string()).to_pylist()
            kept = [_copied(rows.columns[name], raw) for name in keep]
            writer.writerows(zip(*kept, texts, strict=True))
            progress.advance(f"scoring {path.name}", file.fraction_read)
        if file.skipped:
            progress.note(f"{path}: passed over {file.skipped:,} blank, title or comment lines.")


def _layouts(encoding: Encoding) -> list[Sequence[str]]:
    """What a file without a header may hold: all of training's columns, or fewer."""
    everything = encoding.columns or encoding.inputs
    return [
        everything,
        [name for name in everything if name != encoding.label],
        [name for name in everything if name in encoding.inputs],
    ]


def _score(bundle: Bundle, batch: Sequence[torch.Tensor]) -> torch.Tensor:
    output = bundle(*batch)
    scores = output.get("prediction") if isinstance(output, dict) else output
    if not isinstance(scores, torch.Tensor) or scores.numel() != len(batch[0]):
        raise ArgumentError(
            f"{bundle.path} must return one number for each row, as a tensor or under the "
            'name "prediction".'
        )
    return scores.flatten()


def _copied(column: Column, raw: bool) -> Sequence[object]:
    values = _printable(plain_array(column)) if is_arrow(column) else column
    return values if raw else [_defused(value) for value in values]


def _printable(array: pa.Array) -> Sequence[object]:
    try:
        values = array.to_pylist()
    except (OverflowError, ValueError):  # a time too fine or too distant for Python
        values = array.cast(pa.string()).to_pylist()
    # Some writers of Parquet do not mark their text as text.
    return [v.decode(errors="backslashreplace") if type(v) is bytes else v for v in values]


def _defused(value: object) -> object:
    """A spreadsheet would run text such as "=1+1". An apostrophe in front makes it plain."""
    if isinstance(value, str) and _FORMULA.match(value) and not _SIGNED_NUMBER.fullmatch(value):
        return "'" + value
    return value
