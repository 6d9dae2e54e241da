"""What a user may choose about a training run. Importing this is fast."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from outsize.errors import ArgumentError

ModelName = Literal["mf", "deepfm", "dlrm"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A field that is None is chosen from the data."""

    file: Path
    out: Path
    label: str
    categorical: tuple[str, ...] | None = None
    numeric: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    task: Literal["regression", "binary"] | None = None
    model: ModelName | None = None
    valid: Path | None = None
    valid_fraction: float | None = None
    epochs: int | None = None
    dim: int = 16
    batch_size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, most in {"epochs": math.inf, "dim": 4096, "batch_size": math.inf}.items():
            value = getattr(self, name)
            if value is not None and not 1 <= value <= most:
                bounds = "at least 1" if value < 1 else f"at most {most}"
                raise ArgumentError(f"--{name.replace('_', '-')} must be {bounds}, not {value}.")
        if not 0 <= self.seed < 2**63:
            raise ArgumentError(f"--seed must be from 0 to 2**63 - 1, not {self.seed}.")
        if self.valid_fraction is not None:
            if self.valid:
                raise ArgumentError("give either --valid or --valid-fraction, not both.")
            if not 0 <= self.valid_fraction < 1:
                raise ArgumentError(
                    f"--valid-fraction must be at least 0 and below 1, not {self.valid_fraction}."
                )
        self._check_out()

    def _check_out(self) -> None:
        """Saving would refuse these too, but only after the training."""
        out = self.out.absolute()
        nearest = next(folder for folder in (out, *out.parents) if folder.exists())
        if not nearest.is_dir():
            raise ArgumentError(f"{nearest} is a file. --out takes a folder for the versions.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise ArgumentError(f"{nearest} is not writable, so the model could not be saved.")
