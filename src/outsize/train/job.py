"""One run of `outsize train`: from a record file to a saved version."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from outsize import bundles
from outsize.bundles.manifest import is_bundle
from outsize.errors import ArgumentError
from outsize.feed.encoding import Encoding
from outsize.feed.names import listed
from outsize.feed.scratch import ScratchFile, scratch_folder
from outsize.feed.spool import Spool
from outsize.train.fitting import Report, fit_model
from outsize.train.ingest import Dataset, ingest
from outsize.train.progress import Progress
from outsize.train.settings import ModelName, Settings


def run_job(settings: Settings, progress: Progress) -> tuple[Path, Report]:
    """Return the new version's folder, and what was measured."""
    if is_bundle(settings.out):
        raise ArgumentError(f"{settings.out} is one version. --out takes the folder that holds it.")
    with ExitStack() as stack:
        folder = scratch_folder(settings.out)
        train, valid, kept = (stack.enter_context(ScratchFile(folder)) for _ in range(3))
        data = ingest(settings, Spool(train, settings.seed), Spool(valid, settings.seed), progress)
        name = settings.model or _choose_model(data.encoding)
        progress.note(_describe(data, name))
        model, report = fit_model(name, data, settings, kept, progress)

    progress.advance("saving", 0)
    # A bundle keeps its example, so that is made of missing values and not of someone's data.
    example = data.encoding.encode({column: [None, None] for column in data.encoding.inputs})
    version = bundles.save(
        model,
        tuple(example.values()),
        settings.out,
        encoding=data.encoding,
        independent_rows=True,
        metadata={"seed": settings.seed, "dim": settings.dim, **asdict(report)},
    )
    return version, report


def _choose_model(encoding: Encoding) -> ModelName:
    return "mf" if len(encoding.categorical) <= 2 and not encoding.numeric else "deepfm"


def _describe(data: Dataset, name: ModelName) -> str:
    encoding = data.encoding
    lines = [
        f'Training {name} to predict "{encoding.label}" ({encoding.task}) on '
        f"{len(data.train):,} rows, with {len(data.valid):,} more for validation.",
        f"  categorical: {listed(encoding.categorical)}",
    ]
    if encoding.numeric:
        lines.append(f"  numeric: {listed(encoding.numeric)}")
    return "\n".join(lines)
