"""Score a record file with a saved model, and write the scores as CSV."""

from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import torch

from outsize.bundles import Bundle
from outsize.errors import ArgumentError
from outsize.feed.encoding import Encoding
from outsize.feed.names import listed
from outsize.feed.records.file import RecordFile
from outsize.feed.records.layout import Expected
from outsize.train.csv_output import write_rows
from outsize.train.progress import Progress

_BATCH_ROWS = 4096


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
