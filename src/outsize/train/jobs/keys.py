"""The keys of a job. The flags of `outsize train` set the same ones."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationInfo,
)

from outsize.devices.lists import parse_gpus
from outsize.errors import ArgumentError
from outsize.feed.encoding import Encoding
from outsize.feed.labels import Task
from outsize.feed.names import parse_names
from outsize.storage.paths import at_home
from outsize.tables.interface import TableDtype
from outsize.train.models.interactions import INTERACTIONS
from outsize.train.placing import Precision
from outsize.units import parse_size


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | Path) else value


def _names(value: Any) -> Any:
    """In a string, commas part the names. In a list, they belong to a name."""
    if isinstance(value, str):
        return parse_names(value)
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        parts = (parse_names(name) if ".." in name else [name.strip()] for name in value)
        return [name for part in parts for name in part]
    return value


def _meant(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError("must not be empty")
    if isinstance(value, str) and re.search(r"[\0-\x1f]", value):  # as "data\train" has
        raise ValueError(f"is {value!r}. Write paths with /, or between 'single quotes'")
    return value


def _size(value: Any) -> int:
    try:
        return parse_size(value, name="")
    except ArgumentError as error:
        raise ValueError(str(error).strip(" .")) from None


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(ms|s|m|min|h|)\s*", value.lower())):
        raise ValueError(f"must be a time such as 10s, 500ms, 5m or 1h, not {value!r}")
    return float(found[1]) * {"ms": 0.001, "m": 60, "min": 60, "h": 3600}.get(found[2], 1)


def _gpus(value: Any) -> Any:
    try:
        return parse_gpus(value) or "all"
    except ArgumentError:
        raise ValueError(
            f'must be "all" or different numbers, as in 0,1,3, not {value!r}'
        ) from None


def _patch(value: Any) -> Any:
    sides = value if isinstance(value, list) and len(value) in (2, 3) else [value]
    if value != "whole" and not all(type(side) is int and side > 0 for side in sides):
        raise ValueError(f'must be like 96, [96, 96, 64] or "whole", not {value!r}')
    return value


def _located(path: Path, info: ValidationInfo) -> Path:
    base: Path = (info.context or {}).get("base", Path())
    return base / at_home(path)


_Number = BeforeValidator(_not_a_switch)
Count = Annotated[int, Field(ge=1), _Number]
Natural = Annotated[int, Field(ge=0), _Number]
Real = Annotated[float, Field(allow_inf_nan=False), _Number]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False), _Number]
Size = Annotated[int, BeforeValidator(_size), _Number]
Text = Annotated[str, AfterValidator(lambda text: text.strip())]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Place = Annotated[Path, BeforeValidator(_meant), AfterValidator(_located)]
Places = Annotated[tuple[Place, ...], BeforeValidator(_listed)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class OpenSection(BaseModel):
    """Its further keys are the arguments of what it names, and are checked against those."""

    model_config = ConfigDict(extra="allow", frozen=True)

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Model(Section):
    name: Text | None = None
    args: dict[str, Any] = {}
    dim: Annotated[Count, Field(le=4096)] = 16
    min_count: Annotated[Count, Field(lt=2**24)] = 1
    max_rows: Annotated[Count, Field(lt=2**63)] | None = None
    max_age: Annotated[Count, Field(lt=2**31)] | None = None
    forward: Text | None = None
    weights: Place | None = None
    strict: bool = True
    bundle: bool = True
    # Not among the settings that a resumed run must keep.
    table_memory: Size | None = Field(default=None, exclude=True)
    table_dtype: TableDtype | None = Field(default=None, exclude=True)
    memory: Size | None = Field(default=None, exclude=True)

    @property
    def is_bounded(self) -> bool:
        return bool(self.min_count > 1 or self.max_rows or self.max_age)

    @property
    def is_built_in(self) -> bool:
        return self.name is None or self.name in INTERACTIONS


class Data(Section):
    source: Text = "records"
    path: Places = ()
    args: dict[str, Any] = {}
    transform: Text | None = None
    collate: Text | None = None
    label: Text | None = None
    user: Text | None = None
    item: Text | None = None
    categorical: Names | None = None
    numeric: Names = ()
    dates: Names = ()
    lists: Names = ()
    ignore: Names = ()
    sample_weight: Text | None = None
    columns: Names = ()
    task: Task | None = None
    encoding: Text | None = None
    patch: Annotated[tuple[int, ...] | int | Literal["whole"], BeforeValidator(_patch)] | None = (
        None
    )
    foreground: Annotated[Rate, Field(le=1)] = 0.33
    normalize: bool = True
    shuffle: bool = True
    drop_last: bool = False
    prefetch: Count = 2
    readers: Natural = 0
    # No keys of a file: they come from the model or the run that a job goes on from.
    _settled: Encoding | None = PrivateAttr(None)
    _is_plain: bool = PrivateAttr(False)

    @property
    def settled(self) -> Encoding | None:
        """How the inputs must be read."""
        return self._settled

    @property
    def is_plain(self) -> bool:
        """Whether no kind is inferred, leading zeros never count, and there are no bins."""
        return self._is_plain

    def bound(self, settled: Encoding | None, *, is_plain: bool = False, **keys: Any) -> "Data":
        data = self.model_copy(update=keys)
        data._settled, data._is_plain = settled, is_plain
        return data


class Valid(Section):
    source: Text | None = None
    path: Places = ()
    args: dict[str, Any] | None = None
    transform: Text | None = None
    fraction: Annotated[Rate, Field(lt=1)] | None = None
    every: Count | None = None
    batch_size: Count | None = None
    batches: Count | None = None
    metrics: Annotated[tuple[Text, ...], BeforeValidator(_listed)] = ()
    patience: Count | None = None
    keep_best: bool | None = None
    at_start: bool = False

    @property
    def has_own_data(self) -> bool:
        return bool(self.source or self.path or self.args is not None)


class Loss(OpenSection):
    name: Text


class Group(OpenSection):
    match: Annotated[tuple[str, ...], BeforeValidator(_listed)]
    lr: Rate | None = None
    frozen: bool = False


class Optimizer(OpenSection):
    name: Text
    lr: Rate | None = None
    groups: tuple[Group, ...] = ()


class Schedule(OpenSection):
    name: Text = "fixed"
    warmup: Natural = 0


class Snapshots(Section):
    every: Count | None = None
    keep: Count = 3


class Log(Section):
    every: Count | None = None
    tensorboard: bool = False


def _named(value: Any) -> Any:
    """`loss = "mse"` is short for a section with only that name."""
    return {"name": value} if isinstance(value, str) else value


_Short = BeforeValidator(_named)


class Job(Section):
    out: Place
    epochs: Count | None = None
    steps: Count | None = None
    batch_size: Count | None = None
    accumulate: Count = 1
    clip_norm: Annotated[Real, Field(gt=0)] | None = None
    seed: Annotated[Natural, Field(lt=2**63)] = 0
    workers: Count | None = None
    gpu: Annotated[tuple[int, ...] | Literal["all"], BeforeValidator(_gpus)] | None = None
    precision: Precision = "float32"
    max_restarts: Natural = 0
    follow: bool = False
    publish_every: Annotated[Rate, BeforeValidator(_seconds)] = 10
    model: Annotated[Model, _Short] = Model()
    data: Data
    valid: Valid = Valid()
    loss: Annotated[Loss | None, _Short] = None
    optimizer: Annotated[Optimizer | None, _Short] = None
    schedule: Annotated[Schedule, _Short] = Schedule()
    snapshots: Snapshots = Snapshots()
    log: Log = Log()


SECTIONS: dict[str, type[BaseModel]] = {
    "model": Model,
    "data": Data,
    "valid": Valid,
    "loss": Loss,
    "optimizer": Optimizer,
    "schedule": Schedule,
    "snapshots": Snapshots,
    "log": Log,
}
