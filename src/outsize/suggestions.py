"""Say what a mistyped name may have meant."""

import difflib
from collections.abc import Callable, Iterable

_RATES = ("learning_rate", "base_lr", "rate")  # which look nothing like "lr"


def closest(
    name: str, known: Iterable[str], *, fold: Callable[[str], str] = str, likeness: float = 0.6
) -> str | None:
    """The known name that is most like `name` once both are folded, if any is like enough."""
    spelled = {fold(each): each for each in known}
    close = difflib.get_close_matches(fold(name), spelled, 1, likeness)
    return spelled[close[0]] if close else None


def closest_key(name: str, known: Iterable[str]) -> str | None:
    """For keys and arguments, in any letter case and with hyphens for underscores."""
    meant = {each.lower(): each for each in known}
    if "lr" in meant:
        meant |= dict.fromkeys(_RATES, "lr")
    close = closest(name.lower().replace("-", "_"), meant)
    return None if close is None else meant[close]


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    known = list(known)
    hint = f"The choices are {', '.join(known)}." if known else "There are none."
    if close := closest_key(str(name), known):
        hint = f'Did you mean "{close}"?'
    return f'there is no {kind} "{name}". {hint}'
