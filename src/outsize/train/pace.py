"""What is due after which step. Steps and epochs count from 1."""

from dataclasses import dataclass

from outsize.errors import ArgumentError

_LOG_STEPS = 100


@dataclass(frozen=True, kw_only=True)
class Pace:
    """A step takes `accumulate` batches, or fewer at the end of an epoch."""

    batches: int  # in an epoch
    accumulate: int = 1
    epochs: int | None = None
    steps: int | None = None
    log_every: int | None = None
    snapshot_every: int | None = None
    validates_at_start: bool = False
    shows_epochs: bool = True  # whether the training loss of each epoch is of interest

    def __post_init__(self) -> None:
        if not self.batches:
            raise ArgumentError(
                "there is no batch to train on: the data is empty, or drop_last drops all of it."
            )
        if self.epochs is None and self.steps is None:
            raise ArgumentError("say how long to train: give epochs, steps, or both.")

    @property
    def epoch_steps(self) -> int:
        return -(-self.batches // self.accumulate)

    @property
    def length(self) -> int:
        """In steps. Of two limits, the earlier counts."""
        return min(filter(None, (self.steps, (self.epochs or 0) * self.epoch_steps)))

    def epoch_of(self, step: int) -> int:
        return -(-step // self.epoch_steps)

    def batches_after(self, step: int) -> int:
        return min(self.accumulate, self.batches - step % self.epoch_steps * self.accumulate)

    def stage(self, done: int) -> tuple[str, float]:
        """What a progress bar shows: the whole run if it is set in steps, else the epoch."""
        if self.steps:
            return "training", done / self.length
        return f"epoch {self.epoch_of(done + 1)}", done % self.epoch_steps / self.epoch_steps

    def logs_at(self, step: int) -> bool:
        return self._due(step, self.log_every) or (not self.log_every and step % _LOG_STEPS == 0)

    def shows_at(self, step: int) -> bool:
        return bool(self.log_every or self.shows_epochs) and self._due(step, self.log_every)

    def validates_at(self, step: int, every: int | None) -> bool:
        return self._due(step, every) if step else self.validates_at_start

    def snapshots_at(self, step: int) -> bool:
        return self.snapshot_every is not None and step % self.snapshot_every == 0

    def _due(self, step: int, every: int | None) -> bool:
        return step % (every or self.epoch_steps) == 0 or step == self.length
