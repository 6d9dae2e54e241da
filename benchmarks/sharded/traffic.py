"""Estimate what a worker sends in a DLRM's step, by counting distinct ids. Nothing is sent."""

from benchmarks.tables.cases import WORKLOADS
from benchmarks.tables.dlrm import Dlrm
from benchmarks.tables.timing import draw_ids

BATCH = 1024  # of one worker


def main() -> None:
    load = WORKLOADS["B"]
    ids = draw_ids("Zipf", load.rows, (load.tables, BATCH))
    distinct = sum(len(table.unique()) for table in ids)
    model = Dlrm(load._replace(rows=1), [])
    dense = sum(parameter.nbytes for parameter in model.parameters())
    row = 4 * load.width
    print(f"{distinct:,} of {ids.numel():,} ids are distinct; dense weights take {dense:,} bytes\n")
    print(
        "| Workers | Ids | Rows | Their gradients | Dense gradients | Total | Total if unsharded |"
    )
    print("|---|---|---|---|---|---|---|")
    for workers in (8, 16, 32, 64, 128, 256):
        away = (workers - 1) / workers
        parts = [2 * 8 * distinct * away, row * distinct * away, row * distinct * away]
        reduced = 2 * dense * away
        unsharded = (8 + row) * distinct * (workers - 1) + reduced
        cells = (
            f"{size / 1e6:,.1f}" for size in (*parts, reduced, sum(parts) + reduced, unsharded)
        )
        print(f"| {workers} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
