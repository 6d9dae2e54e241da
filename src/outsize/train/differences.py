"""Say how the settings of a run differ from those of the snapshot that it would resume."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from outsize.feed import Feed


def data_identity(feed: Feed) -> dict[str, Any]:
    return {name: feed.state_dict()[name] for name in ("samples", "fingerprint")}


def differences(then: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in {**then, **now}:
        old, new = then.get(key), now.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            yield from differences(old, new, f"{prefix}{key}.")
        elif _spelled(old) != _spelled(new) and old != new:
            yield f"{prefix}{key} was {_spelled(old)} and is now {_spelled(new)}"


def _spelled(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False, sort_keys=True)
