"""Apply a saved model to a record file: predictions, their score, and the vectors of its values.

What is written is CSV that is safe to open in a spreadsheet.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from outsize.bundles import Bundle
from outsize.bundles.recommender import Recommender, recommends
from outsize.errors import ArgumentError, DataError
from outsize.feed.cells import CellError, Column, is_arrow, plain_array, read_keys
from outsize.feed.encoding import Encoding, rows_of
from outsize.feed.lists import SEPARATORS, split_lists
from outsize.feed.names import fold, listed
from outsize.feed.records.file import RecordFile
from outsize.feed.records.layout import Expected
from outsize.feed.records.rows import Rows
from outsize.feed.records.survey import as_texts
from outsize.train.metrics import metrics_for, target_of
from outsize.train.progress import Progress
from outsize.train.saved_tables import SavedFactors, Unseen, describe_unseen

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
    if recommends(bundle):
        raise ArgumentError(f"{bundle.path} has no label to predict. Use outsize recommend.")
    encoding, unseen = _encoding_of(bundle), Unseen(bundle)
    classes = encoding.classes if encoding.task == "multiclass" else ()
    expected = Expected(encoding.inputs, columns, _layouts(encoding))
    with RecordFile(path, expected, text_encoding) as file:
        blocks = read_blocks(file, (*encoding.inputs, *keep), progress)
        if encoding.classes and not classes:
            progress.note(f'Each prediction is the chance of "{encoding.classes[1]}".')
        form = "p({})" if "dim" in bundle.metadata else "score({})"  # One's own may give logits.
        header = (*keep, "prediction", *(form.format(name) for name in classes))
        write_rows(out, [[name] for name in header], raw=raw)
        for rows in blocks:
            unseen.add(batch := rows.encode(encoding))
            scores = _score(bundle, batch, len(rows)).numpy()
            found = [pa.array(each) for each in scores.T]
            if classes:
                found.insert(0, pa.array(classes).take(scores.argmax(1)))
            write_rows(out, [*(rows.columns[name] for name in keep), *found], raw=raw)
    if unseen.shares:
        progress.note(describe_unseen(unseen.shares))


@dataclass(frozen=True)
class Evaluation:
    rows: int
    metrics: dict[str, float]
    unseen: dict[str, float]
    """For each column of categories or lists, the share of its values that training never saw."""
    baseline: dict[str, float] | None = None
    """Popularity's metrics, for a model that recommends."""


def evaluate(
    bundle: Bundle,
    path: Path,
    progress: Progress,
    *,
    columns: Sequence[str] = (),
    text_encoding: str | None = None,
) -> Evaluation:
    """Rows count by their weights if the model was trained with some, and the file has them."""
    encoding, unseen = _encoding_of(bundle), Unseen(bundle)
    if (label := encoding.label) is None or "dim" not in bundle.metadata:
        raise ArgumentError(
            f"{bundle.path} is not a built-in model with a label, so there is no telling what its "
            "output means. Score the output of outsize predict instead."
        )
    metrics, count, needed = metrics_for(encoding.task), 0, [label, *encoding.inputs]
    with RecordFile(path, Expected(needed, columns, [encoding.columns]), text_encoding) as file:
        if encoding.weight and fold(encoding.weight) in map(fold, file.columns):
            needed.append(encoding.weight)
            progress.note(f'Rows count by their weight in "{encoding.weight}".')
        for rows in read_blocks(file, needed, progress):
            unseen.add(batch := rows.encode(encoding, label))
            metrics.add(_score(bundle, batch, len(rows)), target_of(batch))
            count += len(rows)
    if not count or not any(map(torch.any, metrics.sums)):
        raise DataError(f"{path} has no rows{' with a weight above 0' if count else ''}.")
    return Evaluation(count, metrics.result(), unseen.shares)


def write_vectors(
    bundle: Bundle,
    path: Path,
    column: str,
    out: TextIO,
    progress: Progress,
    *,
    columns: Sequence[str] = (),
    text_encoding: str | None = None,
    raw: bool = False,
) -> None:
    """Write a header, then each distinct value or item of `column` with its factors, in order."""
    encoding = _encoding_of(bundle)
    factors = Recommender(bundle) if recommends(bundle) else SavedFactors(bundle)
    if isinstance(factors, Recommender):
        offered, zeros = list(factors.zeros), [n for n, count in factors.zeros.items() if count]
        encoding = replace(encoding, categorical=tuple(offered), zeros=tuple(zeros))
    else:
        offered = [name for name in (*encoding.categorical, *encoding.lists) if name in factors]
    if (name := next((each for each in offered if fold(each) == fold(column)), None)) is None:
        raise ArgumentError(
            f'{bundle.path} has no vectors for "{column}". '
            + (f"It has them for {listed(offered)}." if offered else "It has none for any column.")
        )
    written: set[int] = set(read_keys(name, [None]).tolist())
    unknown, expected = 0, Expected([name], columns, [*_layouts(encoding), [name]])
    with RecordFile(path, expected, text_encoding) as file:
        blocks = read_blocks(file, [name], progress)
        header = (name, *(f"{name}_{at}" for at in range(bundle.metadata["dim"])))
        write_rows(out, [[each] for each in header], raw=raw)
        for rows in blocks:
            values, keys = _values(rows, name, encoding)
            firsts = np.sort(np.unique(keys, return_index=True)[1]).tolist()
            new = np.array([at for at in firsts if int(keys[at]) not in written], np.int64)
            written.update(keys[new].tolist())
            vectors = factors.vectors(name, torch.from_numpy(keys[new])).float().numpy()
            unknown += int((~vectors.any(1)).sum())
            write_rows(out, [values.take(new), *map(pa.array, vectors.T)], raw=raw)
    if unknown:
        progress.note(
            f"The model never saw {unknown:,} of these {len(written) - 1:,} values. Their vectors "
            "are all zero."
        )


def _values(rows: Rows, name: str, encoding: Encoding) -> tuple[pa.Array, np.ndarray]:
    """A column's values, or its lists' items, as text and as keys."""
    values, places = rows.columns[name], np.arange(len(rows))
    try:
        if name in encoding.lists:
            values, lengths = split_lists(name, values, encoding.separators.get(name, SEPARATORS))
            places = places.repeat(lengths)
        return as_texts(values), read_keys(name, values, zeros=name in encoding.zeros)
    except CellError as error:
        raise rows.located(CellError(name, int(places[error.row]), error.cause)) from None


def _encoding_of(bundle: Bundle) -> Encoding:
    if bundle.encoding is None:
        raise ArgumentError(
            f"{bundle.path} was saved without an encoding, so it takes tensors, not a record "
            "file. Call it through outsize.bundles.load or outsize serve."
        )
    return bundle.encoding


def read_blocks(file: RecordFile, names: Sequence[str], progress: Progress) -> Iterator[Rows]:
    """A column that is missing is an error at once, before any row is asked for."""
    blocks = file.read(names)
    if file.guessed:
        progress.note(
            f"{file.path} has no header, so its columns are taken to be {listed(file.columns)}. "
            "If they are not, give --columns."
        )

    def shown() -> Iterator[Rows]:
        for rows in blocks:
            yield rows
            progress.advance(f"reading {file.path.name}", file.fraction_read)
        if file.skipped:
            progress.note(f"{file.path}: {file.skipped}")

    return shown()


def _layouts(encoding: Encoding) -> list[Sequence[str]]:
    """What a file without a header may hold: all of training's columns, or fewer."""
    everything = encoding.columns or encoding.inputs
    return [
        everything,
        [name for name in everything if name != encoding.label],
        [name for name in everything if name in encoding.inputs],
    ]


def _score(bundle: Bundle, batch: Mapping[str, Tensor], rows: int) -> Tensor:
    """[rows, 1], or [rows, classes]."""
    encoding, found = _encoding_of(bundle), []
    width = len(encoding.classes) if encoding.task == "multiclass" else 1
    for start in range(0, rows, _BATCH_ROWS):
        stop = min(start + _BATCH_ROWS, rows)
        part = rows_of({name: batch[name] for name in encoding.arguments}, start, stop)
        output = bundle(*part.values())
        scores = output.get("prediction") if isinstance(output, dict) else output
        if not isinstance(scores, Tensor) or scores.numel() != (stop - start) * width:
            raise ArgumentError(
                f"{bundle.path} must return one number for each row{' and class' * (width > 1)}, "
                'as a tensor or under the name "prediction".'
            )
        found.append((scores.float() if scores.element_size() < 4 else scores).reshape(-1, width))
    return torch.cat(found)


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
