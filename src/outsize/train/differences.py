"""Say how the settings of a run differ from those of the snapshot that it would resume."""

import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.optim import lr_scheduler

from outsize.feed import Feed


def data_identity(feed: Feed) -> dict[str, Any]:
    return {name: feed.state_dict()[name] for name in ("samples", "fingerprint")}


def schedule_settings(schedules: Iterable[object], prefix: str = "schedule") -> dict[str, Any]:
    """The arguments of torch's own schedules, which keep them under their names and unchanged."""
    found: dict[str, Any] = {}
    for place, schedule in enumerate(schedules):
        if type(schedule).__module__ != lr_scheduler.__name__:
            continue
        for name in inspect.signature(type(schedule)).parameters:
            value = getattr(schedule, name, getattr(schedule, f"_{name}", None))
            if name == "schedulers":
                found |= schedule_settings(value or (), f"{prefix}.{place}")
            elif name == "milestones":
                found[f"{prefix}.{place}.{name}"] = sorted(map(int, value or ()))
            elif name != "last_epoch" and isinstance(value, int | float | str):
                found[f"{prefix}.{place}.{name}"] = value
    return found


def differences(then: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in {**then, **now}:
        old, new = then.get(key), now.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            yield from differences(old, new, f"{prefix}{key}.")
        elif _spelled(old) != _spelled(new) and old != new:
            yield f"{prefix}{key} was {_spelled(old)} and is now {_spelled(new)}"


def _spelled(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False, sort_keys=True)
