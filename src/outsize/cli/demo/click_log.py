"""A made-up click log, in which users have tastes that only a model with factors can find."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

CATEGORICAL = ("user", "ad", "site", "device")
NUMERIC = ("visits",)
LABEL = "clicked"

_TASTES = 3


def write_click_log(path: Path, rows: int, seed: int = 0) -> pa.Table:
    """Write the log as CSV. Return it, with each row's true click probability as "chance"."""
    random = np.random.default_rng(seed)
    sizes = {"user": rows // 50, "ad": rows // 500, "site": 40, "device": 3}
    picks = {}
    for name, size in sizes.items():
        popularity = 1 / np.sqrt(np.arange(size) + 3)
        picks[name] = random.choice(size, rows, p=popularity / popularity.sum())

    visits = random.geometric(0.1, rows)
    log_odds = 0.5 * np.log(visits) - 2.5
    for name, size in sizes.items():
        log_odds += random.normal(0, 0.4, size)[picks[name]]
    taste, appeal = (random.normal(size=(sizes[n], _TASTES))[picks[n]] for n in ("user", "ad"))
    log_odds += (taste * appeal).sum(1)
    chance = 1 / (1 + np.exp(-log_odds))

    log = pa.table(
        {
            LABEL: (random.random(rows) < chance).astype(np.int8),
            "user": random.integers(2**63, size=sizes["user"])[picks["user"]],
            "ad": np.char.add("ad-", picks["ad"].astype(str)),
            "site": np.char.add("site-", picks["site"].astype(str)),
            "device": np.array(["phone", "desktop", "tablet"])[picks["device"]],
            "visits": pa.array(visits, mask=random.random(rows) < 0.05),
        }
    )
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with path.open("wb") as file:
        file.write(",".join(log.column_names).encode() + b"\n")
        pyarrow.csv.write_csv(log, file, options)
    return log.append_column("chance", pa.array(chance))
