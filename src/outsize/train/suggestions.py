"""Say what a mistyped name may have meant."""

import difflib
from collections.abc import Iterable


def closest(name: str, known: Iterable[str]) -> str | None:
    spelled = {each.lower(): each for each in known}
    if "lr" in spelled:  # which looks nothing like its other names
        spelled |= dict.fromkeys(("learning_rate", "base_lr", "rate"), "lr")
    close = difflib.get_close_matches(name.lower().replace("-", "_"), spelled, n=1)
    return spelled[close[0]] if close else None


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    known = list(known)
    hint = f"The choices are {', '.join(known)}." if known else "There are none."
    if close := closest(str(name), known):
        hint = f'Did you mean "{close}"?'
    return f'there is no {kind} "{name}". {hint}'
