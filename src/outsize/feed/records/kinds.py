"""Decide what each column holds, from what the user said and a survey of the rows.

Whole numbers are the hard case, as they may be amounts or ids. Their column's name speaks first,
then their spelling, and then the labels: an amount's neighbouring values have similar labels, and
neighbouring ids do not.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import numpy.typing as npt

from outsize.errors import ArgumentError, DataError
from outsize.feed.cells import MISSING, canonical_text, is_numeral, read_number, shown
from outsize.feed.dates import AmbiguousDate, Order, read_moment
from outsize.feed.encoding import Encoding
from outsize.feed.labels import Task, find_classes
from outsize.feed.lists import BRACKETED, SEPARATORS, items_of
from outsize.feed.names import fold, is_unnamed, listed
from outsize.feed.records.survey import Survey

Guess = Literal["id", "category", "number", "date", "list", "useless"]
Floats = npt.NDArray[np.float64]

REST = "..."  # among the categorical columns, for "and whatever else there is"

_THINGS = (
    "user|item|movie|film|product|customer|client|account|shop|store|seller|merchant|vendor|ad|"
    "campaign|site|device|session|song|track|artist|album|book|author|article|video|post|game|"
    "player|team|student|school|patient|member|visitor|brand|category|business|order|invoice"
)
_ID_WORD = re.compile(
    rf"(?:{_THINGS})(?:id|no)|[cgipsuv]?id|uuid|guid|code|zip|zipcode|postcode|sku"
)
_THING_WORD = re.compile(rf"{_THINGS}|idx|key|isbn|asin")
_USER_WORD = re.compile(r"user|customer|client|member|visitor|account|session|uid")
_COUNT_WORD = re.compile(r"n|num|number|count|total|sum|mean|avg|per|days|age|price|of|by|at|in|to")
_TIME_WORD = re.compile(r".*(?:date|time|stamp)|ts|dt|at|day|epoch|created|updated|when|unix|utc")
_WHOLE = re.compile(r"[+-]?[0-9]+(?:\.0+)?")
_DECIMAL_COMMA = re.compile(r"^([^,.]*),([0-9]+)$")

_FEW = 50  # distinct values, up to which a column is called a category
_ENOUGH = 100  # rows, to believe that a column never repeats
_MOST = 0.9  # of a column's values. The rest are then taken for mistakes, and refused.
_FLAGS = {
    "id": "--numeric {} or --ignore {}",
    "category": "--ignore {}",
    "number": f"--categorical {{}},{REST}",
    "date": f"--categorical {{}},{REST}",
    "list": f"--categorical {{}},{REST}",
    "useless": f"--categorical {{}},{REST} or --numeric {{}}",
}
_MOST_LINES = 60


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """What the user said. A date may be "NAME=dmy" or "NAME=mdy", and a list "NAME=COLUMN"."""

    label: str | None
    categorical: tuple[str, ...] | None = None
    numeric: tuple[str, ...] = ()
    dates: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    weight: str | None = None
    columns: tuple[str, ...] = ()
    task: Task | None = None
    text_encoding: str | None = None
    infers: bool = False
    """Otherwise the columns that are not named are categorical."""
    merges_zeros: bool = False
    """Whether 007 is 7 even in a column that has both."""
    settled: Encoding | None = None
    """A saved model's, which decides on the inputs."""
    is_partial: bool = False
    """Whether more files will come, in which what is constant here may vary."""

    @property
    def takes_rest(self) -> bool:
        """Whether columns that are not named are inputs."""
        is_open = self.categorical is None or REST in self.categorical or bool(self.ignore)
        return is_open and not self.settled

    @property
    def given(self) -> list[tuple[str, Guess]]:
        """The inputs that were named."""
        if self.settled:
            return [(name, "id") for name in self.settled.inputs]
        named: dict[Guess, Sequence[str]] = {
            "id": [name for name in self.categorical or () if name != REST],
            "number": self.numeric,
            "date": list(settings_of(self.dates)),
            "list": list(settings_of(self.lists)),
        }
        return [(name, guess) for guess, names in named.items() for name in names]

    @property
    def named(self) -> tuple[str, ...]:
        return (*self.read_of(()), *self.ignore)

    def read_of(self, columns: Sequence[str]) -> list[str]:
        """Those that are named for use, and any other of `columns` that may be an input."""
        names = [*filter(None, (self.label, self.weight)), *(name for name, _ in self.given)]
        left = {*names, *self.ignore}
        return names + [n for n in columns if self.takes_rest and not (n in left or is_unnamed(n))]


def settings_of(entries: Sequence[str]) -> dict[str, str | None]:
    """From names, each of which may be followed by "=" and a setting."""
    parts = (entry.rpartition("=") if "=" in entry else (entry, "", "") for entry in entries)
    return {name.strip(): setting.strip() if sign else None for name, sign, setting in parts}


def how_to_override(wanted: Wanted, encoding: Encoding, message: str) -> str:
    """To follow an error about a value that does not fit the kind that was inferred for it."""
    for name in {*encoding.numeric, *encoding.dates} - {*wanted.named}:
        if f', column "{name}": ' in message:
            return f" Or give --categorical {name},{REST} or --ignore {name}."
    return ""


class _Decision(NamedTuple):
    guess: Guess
    reason: str = ""


class _Values:
    """One column of a survey."""

    def __init__(self, name: str, survey: Survey) -> None:
        self.name, self.survey = name, survey
        self.words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())

    @cached_property
    def texts(self) -> list[str]:
        return list(self.survey.sample(self.name).to_pylist())

    @cached_property
    def counts(self) -> dict[str, int]:
        """Of the values that are not missing."""
        return {text: n for text, n in Counter(self.texts).items() if text.lower() not in MISSING}

    @cached_property
    def present(self) -> int:
        return sum(self.counts.values())

    def share(self, test: Callable[[str], object]) -> float:
        """Of the values that are not missing. It is 0 if not one of a hundred distinct ones is."""
        if not any(map(test, list(self.counts)[:: len(self.counts) // 100 + 1])):
            return 0.0
        return sum(count for text, count in self.counts.items() if test(text)) / self.present

    def read(self, read: Callable[[str], float]) -> Floats:
        """Each row's value, or NaN where `read` refuses it."""
        found = {}
        for text in self.counts:
            with contextlib.suppress(ValueError):
                found[text] = read(text)
        return np.array([found.get(text, np.nan) for text in self.texts])

    @cached_property
    def numbers(self) -> Floats:
        return self.read(lambda text: read_number(_DECIMAL_COMMA.sub(r"\1.\2", text)))

    @property
    def never_repeats(self) -> bool:
        """As far as a sample can show that."""
        is_telling = self.present >= _ENOUGH and self.present**2 >= _ENOUGH * self.survey.rows
        return is_telling and len(self.counts) == self.present

    @property
    def may_yet_tell(self) -> bool:
        """Whether it may seem useless in one file, and be useful over many."""
        is_subject = any(_USER_WORD.fullmatch(word) or word == "item" for word in self.words)
        return is_subject or not self.survey.varies(self.name)

    @property
    def is_named_as_id(self) -> bool:
        return bool(self.words and _ID_WORD.fullmatch(self.words[-1]))

    @property
    def is_named_as_thing(self) -> bool:
        """As "item" is, but not "clicks_per_item"."""
        is_thing = bool(self.words and _THING_WORD.fullmatch(self.words[-1]))
        return self.is_named_as_id or (is_thing and not any(map(_COUNT_WORD.fullmatch, self.words)))

    @cached_property
    def separators(self) -> str:
        """If the values are lists: the characters that part items, and never occur within one."""
        bare = [text for text in self.counts if not re.match(BRACKETED, text, re.DOTALL)]
        found = {mark: sum(mark in text for text in bare) for mark in SEPARATORS}
        most = max(found.values())
        used = next((mark for mark in SEPARATORS if found[mark] > most / 4), "")
        if not used and any(" " in text for text in bare) and len(bare) == len(self.counts):
            return SEPARATORS + " "
        within = "".join(str(item) for each in self._split(used) for item in each)
        return "".join(mark for mark in SEPARATORS if mark not in within)

    @cached_property
    def lists(self) -> list[list[str]]:
        """Of the distinct values."""
        split = self._split(self.separators)
        return [[text for item in each if (text := str(item).strip())] for each in split]

    def _split(self, separators: str) -> list[Sequence[object]]:
        lists, items = [], 0
        for text in self.counts:
            with contextlib.suppress(ValueError):
                lists.append(items_of(text, separators))
                if (items := items + len(lists[-1])) > 500_000:
                    break
        return lists


def decide(wanted: Wanted, columns: Sequence[str], survey: Survey) -> tuple[Encoding, list[str]]:
    """The encoding, and lines that explain it. An error starts with the column's name."""
    labelling: dict[str, Any] = {**_labelling(wanted, survey), "columns": tuple(columns)}
    if old := wanted.settled:
        merged = [n for n in (*old.categorical, *old.lists) if survey.mixes_zeros(n)]
        told = {fold(name): said for name, said in settings_of(wanted.dates).items() if said}
        orders = {name: _named_order(told[fold(name)]) for name in old.dates if fold(name) in told}
        return replace(old, orders={**old.orders, **orders}, **labelling), [
            f'In "{name}", the saved model takes ids such as 007 and 7 for one. A new model would '
            "keep them apart."
            for name in merged
            if name not in old.zeros
        ]
    names = wanted.read_of(columns)
    values = {n: _Values(n, survey) for n in names if n not in (wanted.label, wanted.weight)}
    labels = _labels(wanted.label, labelling["classes"], survey) if wanted.infers else None
    given = dict(wanted.given)
    decisions = {
        name: _infer(each, labels, drops=not (wanted.is_partial and each.may_yet_tell))
        if wanted.infers and name not in given
        else _Decision(given.get(name, "id"))
        for name, each in values.items()
    }
    if all(decision.guess == "useless" for decision in decisions.values()):
        decisions = {name: _infer(each, labels, drops=False) for name, each in values.items()}

    def of(*guesses: Guess) -> tuple[str, ...]:
        return tuple(name for name, decision in decisions.items() if decision.guess in guesses)

    categorical, said = of("id", "category"), settings_of(wanted.dates)
    orders = {n: order for n in of("date") if (order := _order(values[n], said.get(n)))}
    shared = _sharing(wanted, values, of("list"), categorical)
    zeros = {name for name in (*categorical, *of("list")) if survey.mixes_zeros(name)}
    zeros = set() if wanted.merges_zeros else zeros
    zeros |= {table for name, table in shared.items() if name in zeros}
    zeros |= {name for name, table in shared.items() if table in zeros}
    encoding = Encoding(
        categorical,
        of("number"),
        dates=of("date"),
        lists=of("list"),
        zeros=tuple(name for name in values if name in zeros),
        orders=orders,
        separators={n: s for n in of("list") if (s := values[n].separators) != SEPARATORS},
        shared=shared,
        **labelling,
    )
    remarks = [f'In "{name}", leading zeros count: 007 is not 7.' for name in encoding.zeros]
    return encoding, (_explain(wanted, encoding, decisions) if wanted.infers else []) + remarks


def _labelling(wanted: Wanted, survey: Survey) -> dict[str, Any]:
    task, old = wanted.task, wanted.settled
    if old and old.label == wanted.label and (old.classes or task):
        classes = old.classes
    else:
        counts: Counter[str] = Counter()
        for text, count in survey.labels.items():
            with contextlib.suppress(ValueError):
                text = canonical_text(text)
            counts[text] += count
        try:
            classes = find_classes(counts, task)
        except DataError as error:
            raise DataError(f'column "{wanted.label}": {error}') from None
    if classes and not task:
        task = "multiclass" if len(classes) > 2 else "binary"
    return {"label": wanted.label, "task": task, "classes": classes, "weight": wanted.weight}


def _labels(name: str | None, classes: Sequence[str], survey: Survey) -> Floats | None:
    """The sample's labels as standardised ranks, which a long tail does not sway."""
    if name is None:
        return None
    values = _Values(name, survey)
    labels: npt.NDArray[Any] = values.numbers
    if classes or np.isnan(labels).any():
        labels = np.array([text.lower() for text in values.texts], object)
    _, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[places]
    return np.asarray((ranks - ranks.mean()) / (ranks.std() or 1))


def _infer(values: _Values, labels: Floats | None, *, drops: bool = True) -> _Decision:
    distinct = len(values.counts)
    if drops and not values.survey.varies(values.name):
        return _Decision("useless", "always the same" if distinct else "empty")
    if not distinct:
        return _Decision("category", "nearly empty")
    if values.share(re.compile(r'\{\s*"[^"]*"\s*:').match) > _MOST:
        return _Decision("useless", "nested objects")
    if values.share(is_numeral) >= _MOST and not _has_words(values) and not _are_lists(values):
        if values.share(lambda text: is_numeral(text) and not _WHOLE.fullmatch(text)):
            if not values.is_named_as_id:
                return _as_dates(values) or _Decision("number")
        elif decision := _infer_whole_numbers(values, labels, drops):
            return decision
    elif values.share(_is_date) >= _MOST:
        return _Decision("date")
    elif _are_lists(values):
        return _Decision("list", f"up to {max(map(len, values.lists), default=0):,} items")
    if drops and values.never_repeats:
        return _Decision("useless", "no value repeats")
    more = "over " * (len(values.texts) < values.survey.rows and distinct > _FEW)
    return _Decision("id" if distinct > _FEW else "category", f"{more}{distinct:,} values")


def _has_words(values: _Values) -> bool:
    """Whether what is no number belongs there, as in 1, 2, 3+ or among codes like 85123A."""
    words = sum(not is_numeral(text) for text in values.counts)
    return words > 5 or (words > 0 and (len(values.counts) <= 20 or values.is_named_as_thing))


def _infer_whole_numbers(values: _Values, labels: Floats | None, drops: bool) -> _Decision | None:
    """None for ids."""
    distinct = np.unique(values.numbers[~np.isnan(values.numbers)])
    if values.is_named_as_thing or not len(distinct):
        return None
    if dates := _as_dates(values):
        return dates
    widths = {len(text) for text in values.counts}
    is_padded = len(widths) == 1 and min(widths) > 4 and values.share(re.compile("0[0-9]").match)
    is_long = distinct[-1] >= 2**53 or (min(widths) > 9 and len(widths) == 1)
    if is_padded or is_long or values.survey.mixes_zeros(values.name):
        return None
    span = distinct[-1] - distinct[0] + 1
    if drops and values.never_repeats and span <= 2 * values.survey.rows:
        return _Decision("useless", "it numbers the rows")
    is_uneven = distinct[-1] > 1e5 and values.share(lambda text: text.endswith("0")) < 0.3
    if is_uneven and distinct[0] > 2**24 and values.present > 3 * len(distinct):
        return None  # Such amounts would not repeat.
    is_crowded = len(distinct) > max(_FEW, span / 4)
    if (is_crowded or is_uneven) and _are_unrelated(values.numbers, labels):
        return None
    return _Decision("number")


def _as_dates(values: _Values) -> _Decision | None:
    """For numerals. Unless the name says so, amounts seldom keep within the years 1995 to 2040."""
    if not (greatest := np.nan_to_num(values.numbers).max()) > 1e4:
        return None
    moments = values.read(read_moment)
    moments = moments[moments > 1e8]
    if len(moments) < _MOST * values.present:
        return None
    is_recent = moments.min() > 7.9e8 and moments.max() < 2.2e9
    if greatest < 1e5:
        is_dated = any(word.endswith("date") or word in ("day", "at") for word in values.words)
        return _Decision("date", "a spreadsheet's days") if is_recent and is_dated else None
    is_unlike_ids = 2 * len(values.counts) > values.present or not (moments % 3600).any()
    if any(map(_TIME_WORD.fullmatch, values.words)) or (is_recent and is_unlike_ids):
        return _Decision("date", "digits of a day" if greatest < 3e7 else "time since 1970")
    return None


def _is_date(text: str) -> bool:
    try:
        read_moment(text)
    except ValueError as error:
        return isinstance(error, AmbiguousDate)
    return not is_numeral(text)


def _named_order(said: str) -> Order:
    if said.lower() not in get_args(Order):
        raise ArgumentError(f'--dates takes NAME, NAME=dmy or NAME=mdy, not "={said}".')
    return "dmy" if said.lower() == "dmy" else "mdy"


def _order(values: _Values, said: str | None) -> Order | None:
    """Whether the day or the month comes first, in a column where that matters."""
    if said is not None:
        return _named_order(said)
    orders: tuple[Order, ...] = get_args(Order)
    texts = [text for text in values.counts if re.search(r"(?:^|\s)\d\d?[-/.] ?\d\d?[-/.]", text)]
    faults, doubtful = Counter[Order](), None
    for text in texts:
        for order in (*orders, None):
            try:
                read_moment(text, order)
            except AmbiguousDate:
                doubtful = doubtful or text
            except ValueError:
                faults.update([order] if order else [])
    if faults["dmy"] != faults["mdy"]:
        return min(orders, key=faults.__getitem__)
    if doubtful:
        raise DataError(
            f'column "{values.name}": in {shown(doubtful)}, the day or the month may come first. '
            f"Say which with --dates {values.name}=dmy or --dates {values.name}=mdy."
        )
    return None


def _are_lists(values: _Values) -> bool:
    """Lists differ in length, and their items recur. Names and sentences with commas do not."""
    if values.share(re.compile(BRACKETED, re.DOTALL).match) >= _MOST:
        return True
    if not values.share(lambda text: re.search(r"[|;, ]", text) and not is_numeral(text)):
        return False
    items = [item for each in values.lists for item in each]
    lengths, distinct = Counter(map(len, values.lists)), set(items)
    if " " in values.separators and not all(re.search("[0-9]", item) for item in distinct):
        return False
    if len(items) < 1.1 * len(values.lists) or len(" ".join(items).split()) > 4 * len(items):
        return False
    if "|" in values.separators and values.share(lambda text: "|" in text) > 0.05:
        return True
    is_varied = max(lengths.values()) < _MOST * len(values.lists) or min(lengths) > 2
    return is_varied and len(items) >= 1.5 * len(distinct)


def _sharing(
    wanted: Wanted, values: Mapping[str, _Values], lists: Sequence[str], tables: Sequence[str]
) -> dict[str, str]:
    """For a list, the column that the user named, or else the one that has most of its items."""
    shared, said = {}, settings_of(wanted.lists)
    for name in lists:
        if table := said.get(name):
            if not (found := [each for each in tables if fold(each) == fold(table)]):
                raise ArgumentError(
                    f'--lists {name}={table} needs "{table}" among the columns of ids and '
                    f"categories, which are {listed(tables) or 'none'}."
                )
            shared[name] = found[0]
        elif table is None and wanted.infers:
            items = {item.lstrip("0") for each in values[name].lists for item in each}
            likeness = {each: _likeness(values[name], items, values[each]) for each in tables}
            if likeness and max(likeness.values()) > 0:
                shared[name] = max(likeness, key=likeness.__getitem__)
    return shared


def _likeness(lists: _Values, items: set[str], column: _Values) -> float:
    """Numbered users overlap with numbered items by chance, so the names count as well."""
    ids = {text.lstrip("0") for text in column.counts}
    overlap = len(items & ids) / max(len(items | ids), 1)
    stems = [{word.rstrip("s") for word in each.words} - {"id"} for each in (lists, column)]
    is_user = any(map(_USER_WORD.match, column.words))
    is_akin = bool(stems[0] & stems[1]) and not is_user
    is_numbered = all(map(str.isdigit, filter(None, ids)))
    if overlap < (0.1 if is_akin or not is_numbered else 0.4) or len(ids) < 10:
        return 0.0
    return 0.0 if is_user and is_numbered else overlap + is_akin


def _are_unrelated(values: Floats, labels: Floats | None) -> bool:
    """Whether the labels surely vary between values, and neighbours share under half of that."""
    is_present = ~np.isnan(values)
    _, places, counts = np.unique(values[is_present], return_inverse=True, return_counts=True)
    if labels is None or len(counts) < 20 or counts.sum() < 1.5 * len(counts):
        return False
    labels = labels[is_present] - labels[is_present].mean()
    means, freedom = np.bincount(places, labels) / counts, len(labels) - len(counts)
    noise = np.square(labels - means[places]).sum() / freedom
    trust = np.minimum(counts, 20.0)
    between = np.average(means**2 - noise / counts, weights=trust**2)
    common = np.average(means[1:] * means[:-1], weights=trust[1:] * trust[:-1])
    parts = trust**2 / counts / np.square(trust).sum()
    standard_error = noise * np.sqrt(2 * (np.square(parts).sum() + parts.sum() ** 2 / freedom))
    return bool(between > 4 * standard_error and common < between / 2)


def _explain(wanted: Wanted, encoding: Encoding, decisions: Mapping[str, _Decision]) -> list[str]:
    given, rows = dict(wanted.given), []
    for name, (guess, reason) in decisions.items():
        facts = [reason]
        if name in encoding.orders:
            facts.append({"dmy": "day first", "mdy": "month first"}[encoding.orders[name]])
        if name in encoding.shared:
            facts.append(f"in the table of {encoding.shared[name]}")
        typed = name if re.fullmatch(r"[\w.-]+", name) else "NAME"
        flag = "" if name in given else _FLAGS[guess].format(typed, typed)
        if name in encoding.shared and not settings_of(wanted.lists).get(name):
            flag = f"--lists {typed}= for a table of its own"
        if flag or any(facts):
            rows.append((listed([name]), guess, ", ".join(filter(None, facts)), flag))
    if len(rows) > _MOST_LINES:
        by_guess = {guess: [row[0] for row in rows if row[1] == guess] for guess in _FLAGS}
        lines = [
            f"{guess}: {', '.join(names)} (to change one: {_FLAGS[guess].format('NAME', 'NAME')})"
            for guess, names in by_guess.items()
            if names
        ]
    else:
        table = [("Column", "Taken as", "", "To change it"), *rows] if rows else []
        widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    used = {*decisions, *wanted.named}
    if left := [name for name in encoding.columns if name not in used and not is_unnamed(name)]:
        lines.append(f"Left out {listed(left)}. To use them, end --categorical with ,{REST}")
    return lines
