"""Estimate what a worker sends in a DLRM's step, from the orders it writes. Nothing is sent."""

from unittest import mock

import torch

from benchmarks.sharded.dlrm import BAGS
from benchmarks.tables.cases import WORKLOADS
from benchmarks.tables.dlrm import Dlrm
from benchmarks.tables.timing import draw_ids
from outsize.tables.request import Request, Settings
from outsize.tables.sharded import orders

BATCH = 1024  # of one worker
COLUMNS = (
    "Bags",
    "Workers",
    "Tables by sums",
    "Ids",
    "Answers and their gradients",
    "Dense",
    "Total",
)


def main() -> None:
    load = WORKLOADS["B"]
    weight, row = torch.empty(load.rows, load.width), 4 * load.width
    dense = sum(parameter.nbytes for parameter in Dlrm(load._replace(rows=1), []).parameters())
    print(f"| {' | '.join(COLUMNS)} | If only rows travelled | If tables lay whole |")
    print("|---" * (len(COLUMNS) + 2) + "|")
    for name, sizes in BAGS.items():
        bags = draw_ids("Zipf", load.rows, (BATCH, sum(sizes))).split(sizes, dim=1)
        distinct = sum(len(ids.unique()) for ids in bags)
        for workers in (8, 16, 32, 64, 128, 256):
            with mock.patch.object(orders, "size", return_value=workers):
                tables = orders.write_orders(
                    [Request(Settings("", "sum"), weight, b) for b in bags]
                )
            away, every = (workers - 1) / workers, [order for own in tables for order in own]
            parts = [
                2 * away * sum(order.words.nbytes for order in every),
                2 * away * row * sum(order.answers for order in every),
                2 * away * dense,
            ]
            by_rows = 2 * away * (8 + row) * distinct + parts[2]
            # The worker with the most tables answers all the others, besides what each one sends.
            held = -(-load.tables // workers)
            whole = BATCH * (row * (held * (workers - 2) + load.tables) + 8 * away * sum(sizes))
            cells = (f"{n / 1e6:,.1f}" for n in (*parts, sum(parts), by_rows, whole + parts[2]))
            summed = sum(any(order.sums for order in own) for own in tables)
            print(f"| {name.replace('-', ' ')} | {workers} | {summed} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
