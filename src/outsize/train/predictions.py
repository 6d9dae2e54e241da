"""Score a record file with a saved model, and write CSV that is safe to open in a spreadsheet."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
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

# Where a semicolon or a tab is the usual delimiter, a spreadsheet starts a cell after each of
# them and after a line break, whatever the quotes. Some take full-width signs for plain ones.
_FORMULA = r'(^|[;\t\r\n])([ \x{A0}"]*[=+@\-\x{FF1D}\x{FF0B}\x{FF20}\x{FF0D}])'
_SIGNED_NUMBER = r"^\s*[+-][0-9.,]*(?:[eE][+-]?[0-9]+|%)?\s*$"


def write_predictions(
    bundle: Bundle,
    path: Path,
    out: TextIO,
    progress: Progress,
    *,
    keep: Sequence[str] = (),
    columns: Sequence[str] = (),
    text_encoding: str | None = None,
    raw: bool = False,
) -> None:
    """Write a header, then one row for each of the file's, in its order."""
    encoding = bundle.encoding
    if encoding is None:
        raise ArgumentError(
            f"{bundle.path} was saved without an encoding, so it takes tensors, not a record "
            "file. Call it through outsize.bundles.load or outsize serve."
        )
    expected = Expected(encoding.inputs, columns, _layouts(encoding))
    with RecordFile(path, expected, text_encoding) as file:
        blocks = file.read((*encoding.inputs, *keep))
        if file.guessed:
            progress.note(
                f"{path} has no header, so its columns are taken to be {listed(file.columns)}. "
                "If they are not, give --columns."
            )
        write_rows(out, [[name] for name in (*keep, "prediction")], raw=raw)
        for rows in blocks:
            parts = (tensor.split(_BATCH_ROWS) for tensor in rows.encode(encoding).values())
            scores = torch.cat([_score(bundle, batch) for batch in zip(*parts, strict=True)])
            kept = [rows.columns[name] for name in keep]
            write_rows(out, [*kept, pa.array(scores.numpy())], raw=raw)
            progress.advance(f"scoring {path.name}", file.fraction_read)
        if file.skipped:
            progress.note(f"{path}: {file.skipped}")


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
    return scores.flatten().float() if scores.element_size() < 4 else scores.flatten()


def write_rows(out: TextIO, columns: Sequence[Column], *, raw: bool) -> None:
    """Unless `raw`, text that would run as a formula gets an apostrophe in front."""
    cells = [_cells(column, raw) for column in columns]
    lines = pc.binary_join_element_wise(*cells, pa.scalar(",", pa.large_string()))
    out.write("\n".join([*lines.to_pylist(), ""]))


def _cells(column: Column, raw: bool) -> pa.Array:
    if not is_arrow(column):
        return _escaped(_texts(column), raw)
    array = plain_array(column)
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        # Arrow prints the fewest digits that give the same value back.
        return array.cast(pa.large_string()).fill_null("")
    if not pa.types.is_large_string(array.type):
        try:
            array = _texts(array.to_pylist())
        except (OverflowError, ValueError):  # a time too fine or too distant for Python
            array = array.cast(pa.large_string())
    return _escaped(array.fill_null(""), raw)


def _texts(values: Sequence[object]) -> pa.Array:
    texts = [_text(value).encode(errors="backslashreplace") for value in values]
    return pa.array(texts, pa.large_string())


def _text(value: object) -> str:
    if isinstance(value, bytes):  # Some writers of Parquet do not mark their text as text.
        return value.decode(errors="backslashreplace")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def _escaped(texts: pa.Array, raw: bool) -> pa.Array:
    if not raw and pc.match_substring_regex(texts, _FORMULA).true_count:
        plain = pc.replace_substring_regex(texts, _FORMULA, r"\1'\2")
        texts = pc.if_else(pc.match_substring_regex(texts, _SIGNED_NUMBER), texts, plain)
    special = pc.match_substring_regex(texts, r'[",\r\n]')
    if not special.true_count:
        return texts
    quote, nothing = pa.array(['"', ""], texts.type)
    inner = pc.replace_substring(texts, '"', '""')
    return pc.if_else(special, pc.binary_join_element_wise(quote, inner, quote, nothing), texts)
