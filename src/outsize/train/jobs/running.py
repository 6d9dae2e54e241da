"""Run a job on its workers, from the data to a saved version."""

import os
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, chdir, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from outsize import bundles, cluster
from outsize.cluster.membership import attempt
from outsize.cluster.shared_folder import on_first
from outsize.devices.choice import HOST, gpus, on
from outsize.errors import ArgumentError, BundleError
from outsize.feed import Records
from outsize.train.jobs.built_in import train_built_in
from outsize.train.jobs.keys import Job
from outsize.train.jobs.origin import Origin, find_origin
from outsize.train.jobs.own import train_own
from outsize.train.jobs.retrieval import train_retrieval
from outsize.train.jobs.runs import Start, choose_run
from outsize.train.jobs.sources import read_records
from outsize.train.jobs.training import Report, Trained, Training
from outsize.train.progress import Display
from outsize.train.signals import Stopped


@dataclass(frozen=True)
class Outcome:
    version: Path | None  # None if the job asked for no bundle
    run: Path
    report: Report

    def as_json(self) -> dict[str, Any]:
        version = self.version and str(self.version)
        return {"version": version, "run": str(self.run), **asdict(self.report)}


def run_job(
    job: Job,
    *,
    resume: bool = False,
    folder: Path | None = None,
    while_reading: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Outcome:
    """Raise `Stopped` after a signal. The user's code runs in `folder`, and is found there.

    Record files are read within `while_reading`, if this process is also to train on them.
    """
    cluster.join()
    if job.data.user:
        return _run_retrieval(job, resume)
    if job.gpu and cluster.size() > 1:
        cluster.join(gpus=job.gpu)
    launch = os.environ.get("TORCHELASTIC_RUN_ID", "" if cluster.size() > 1 else None)
    workers = len(gpus(job.gpu)) if job.gpu else job.workers or 1
    works_here = launch is not None or (workers == 1 and not job.max_restarts)
    takes_all = job.data.categorical is None
    job, origin = find_origin(job, resume=resume)
    with ExitStack() as stack:
        with Display() as display:
            if launch is not None and ((job.workers or 1) > 1 or job.max_restarts):
                display.note("Under torchrun, its own flags set the workers and the restarts.")
            # Here and not in each worker, so that local workers and restarts share one reading.
            records = None
            if job.data.source == "records":
                with while_reading() if works_here else nullcontext():
                    records = stack.enter_context(read_records(job, display))
        if records is not None and origin and takes_all:
            origin.check_columns(records.encoding)
        if works_here:
            ending = _work(job, Start(resume, launch or ""), records, origin, folder)
        else:
            arguments = (job, Start(resume, secrets.token_hex(8)), records, origin, folder)
            ending, *_ = cluster.run(
                _work, *arguments, workers=workers, gpus=job.gpu, max_restarts=job.max_restarts
            )
    if isinstance(ending, Stopped):
        raise ending
    return ending


def _run_retrieval(job: Job, resume: bool) -> Outcome:
    if resume or cluster.size() > 1:
        raise ArgumentError(
            "a model for --user and --item trains in one process, without --resume."
        )
    with Display() as display:
        trained = train_retrieval(job, display)
        training = Training(job, start := Start(False, ""), display, None)
        training.run = choose_run(job.out, start)
        return _save(training, trained)


def _work(
    job: Job, start: Start, records: Records | None, origin: Origin | None, folder: Path | None
) -> Outcome | Stopped:
    """A stop is returned, since to the launcher anything raised is a failure."""
    device = HOST
    if job.gpu:
        device = cluster.device() if cluster.size() > 1 else gpus(job.gpu)[0]
    start = replace(start, is_restart=attempt() > 0)
    with (
        chdir(folder) if folder else nullcontext(),
        on(device),
        Display() as display,
        ExitStack() as cleanup,
    ):
        training = Training(job, start, display, records, device, origin)
        try:
            is_built_in = job.model.is_built_in
            trained = train_built_in(training, cleanup) if is_built_in else train_own(training)
        except Stopped as stop:
            return stop
        return _save(training, trained)


def _save(training: Training, trained: Trained) -> Outcome:
    job, run, report = training.job, training.run, trained.report
    step = {"subject": str(run.folder), "what": "the run's result"}

    def saved_before() -> Path | None:
        version = run.version() if (run.result() or {}).get("steps") == report.steps else None
        return version and job.out / version.name

    if version := on_first(saved_before, **step):
        training.progress.note(f"{run.folder} had finished already.")
    elif job.model.bundle:
        training.progress.advance("saving", 0)
        facts = asdict(report) | {"model": Path(report.model).name}  # without its file's folder
        try:
            with trained.exporting():
                version = bundles.save(
                    trained.model,
                    trained.example(),
                    job.out,
                    dynamic_shapes=trained.dynamic_shapes,
                    encoding=trained.encoding,
                    independent_rows=job.model.is_built_in,
                    table_dtype=job.model.table_dtype,
                    metadata={"seed": job.seed, **trained.metadata, **facts},
                )
        except BundleError as error:
            raise BundleError(
                f"{error}\nThe training is kept in {run.folder}. Mend the model or set "
                "model.bundle = false, and run again with --resume."
            ) from error
    outcome = Outcome(version, run.folder, report)
    on_first(lambda: run.finish(outcome.as_json()), **step)
    return outcome
