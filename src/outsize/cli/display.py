"""What the commands print about a run."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from outsize.train.jobs.runs import disk_use
from outsize.train.progress import figure, figures
from outsize.units import format_size

if TYPE_CHECKING:
    from outsize.train.jobs.follower import Publication
    from outsize.train.jobs.running import Outcome


def news(published: "Publication", as_json: bool) -> str:
    if as_json:
        return json.dumps(asdict(published), default=str)
    parts = [f"Published {published.version} after {published.rows:,} rows"]
    parts += [figures(published.metrics), f"{published.table_rows:,} categories"]
    return "  ".join(
        filter(None, [*parts, f"{published.evicted:,} evicted" * bool(published.evicted)])
    )


def summary(outcome: "Outcome") -> str:
    report, lines = outcome.report, []
    if recommends := report.model == "retrieval":
        lines += ["On the validation pairs:"] * bool(report.metrics)
    elif report.metrics:
        kept = f"Kept step {report.kept_step:,} of {report.steps:,}"
        if report.kept_step * report.epochs == report.kept_epoch * report.steps and report.baseline:
            kept = f"Kept epoch {report.kept_epoch} of {report.epochs}"
        lines.append(f"{kept}. On the validation rows:")
    for name, value in report.metrics.items():
        constant = report.baseline.get(name)
        rival = "popularity" if recommends else "a constant"
        beside = "" if constant is None else f" ({rival} gets {figure(constant)})"
        lines.append(f"  {figures({name: value})}{beside}")
    if outcome.version:
        size = f", with {report.table_rows:,} categories," if report.table_rows else ""
        lines.append(f"Saved {report.model}{size} as {outcome.version}")
    if recommends:  # It has no snapshots.
        return "\n".join(lines)
    own, others = disk_use(outcome.run)
    lines.append(f"Its snapshots and metrics are in {outcome.run} ({format_size(own)})")
    if others:
        lines.append(f"Other runs there take {format_size(others)}. No saved version needs them.")
    return "\n".join(lines)
