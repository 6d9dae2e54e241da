"""Read dates and times in their usual spellings, and make calendar features of them.

A moment is seconds since 1970, or NaN if missing. One with a time zone becomes UTC, and one without
is taken as it stands. Saved models depend on the features, so those may not change.
"""

import datetime
import functools
import math
import re
from typing import Literal

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from outsize.feed.cells import (
    BLANKS,
    MISSING,
    CellError,
    Column,
    is_arrow,
    plain_array,
    python_values,
    read_each,
    shown,
)

Order = Literal["dmy", "mdy"]
Moments = npt.NDArray[np.float64]

FEATURES = ("day", "day of the year", "day of the month", "weekday", "hour")

_DAY = 86400
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?\s*(?P<half>[ap]\.?m\.?)?"
    r"\s*(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?"
)
_MOMENT = re.compile(rf"(?P<date>.*?)(?:(?:^|t|,?\s+(?:at\s)?){_CLOCK})?", re.ASCII | re.DOTALL)
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+")
_YEAR_FIRST = re.compile(r"(\d{4})(?:-(\d\d)|([-/.])(\d\d?)\3(\d\d?))", re.ASCII)
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)", re.ASCII)
_DAY_NAME = re.compile(r"(\d\d?)(?:st|nd|rd|th|\.)?[- /]?([a-z]{3,9})\.?,?[- /]?(\d{4}|\d\d)")
_NAME_DAY = re.compile(r"([a-z]{3,9})\.?[- ](?:(\d\d?)(?:st|nd|rd|th)?,?[- ])?(\d{4})")
_COUNT = re.compile(r"-?[0-9]{1,19}(?:\.[0-9]+)?")
_SERIAL_OF_1970 = 25569
_LONGEST = 64


class AmbiguousDate(ValueError):
    """Its day and month could be either way round."""


def read_moment(value: object, order: Order | None = None) -> float:
    """Raise `ValueError(cause)` for what is no date."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if value is None or value != value:  # as NaN and pandas' NaT are not
        return math.nan
    if isinstance(value, datetime.date | datetime.time | np.datetime64):
        value = str(value)
    if isinstance(value, str):
        return _from_text(value, order)
    if isinstance(value, int | float | np.number) and not isinstance(value, bool):
        if isinstance(value, np.float32) and value > 2**24:
            raise ValueError(f"{value} is a 32-bit float, which rounds a time. Give it as text.")
        if -1e19 < value < 1e19:
            return _from_count(float(value))
    raise ValueError(f"{shown(value)} is not a date.")


def _from_text(value: str, order: Order | None) -> float:
    text = " ".join(value.lower().split())
    if text in MISSING or text == "nat":
        return math.nan
    if _COUNT.fullmatch(text):
        return _from_count(float(text))
    try:
        if len(text) > _LONGEST or not (found := _MOMENT.fullmatch(text)):
            raise ValueError
        day = _day(_WEEKDAY.sub("", found["date"]), order) if found["date"] else _EPOCH
        return (day - _EPOCH).total_seconds() + (_time_of_day(found) if found["hour"] else 0)
    except AmbiguousDate:
        raise AmbiguousDate(
            f"in {shown(value)}, the day or the month may come first. Write it as 2024-12-31."
        ) from None
    except ValueError:
        like = {"dmy": "31/12/2024 or ", "mdy": "12/31/2024 or ", None: ""}[order]
        raise ValueError(f"{shown(value)} is not a date like {like}2024-12-31 23:59.") from None


def _day(text: str, order: Order | None) -> datetime.datetime:
    if found := _YEAR_FIRST.fullmatch(text):
        year, month, day = found[1], int(found[2] or found[4]), int(found[5] or 1)
    elif found := _YEAR_LAST.fullmatch(text):
        year, day, month = found[4], int(found[1]), int(found[3])
        if found[2] == "." and len(year) == 2 and min(len(found[1]), len(found[3])) < 2:
            raise ValueError  # a version, such as 1.2.10
        if order is None and found[2] != "." and day != month and max(day, month) <= 12:
            raise AmbiguousDate
        if order == "mdy" or (order is None and month > 12):
            day, month = month, day
    elif found := _DAY_NAME.fullmatch(text):
        year, month, day = found[3], _month(found[2]), int(found[1])
    elif found := _NAME_DAY.fullmatch(text):
        year, month, day = found[3], _month(found[1]), int(found[2] or 1)
    else:
        raise ValueError
    century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900  # as in POSIX
    return datetime.datetime(century + int(year), month, day, tzinfo=datetime.UTC)


def _month(name: str) -> int:
    return [month.startswith(name) for month in _MONTHS].index(True) + 1


def _time_of_day(found: re.Match[str]) -> float:
    hour, minute = int(found["hour"]), int(found["minute"])
    second = float((found["second"] or "0").replace(",", "."))
    if hour > (12 if found["half"] else 24) or minute > 59 or second >= 61:
        raise ValueError
    if found["half"]:
        hour = hour % 12 + 12 * found["half"].startswith("p")
    ahead = int(found["hours"] or 0) * 60 + int(found["minutes"] or 0)
    return (hour * 60 + minute + (ahead if found["sign"] == "-" else -ahead)) * 60 + second


def _from_count(count: float) -> float:
    """20241231, a spreadsheet's day, or a time since 1970 in a unit that puts it before 5000."""
    if 1e4 <= count < 1e5:
        return round((count - _SERIAL_OF_1970) * _DAY)
    if 1e7 <= count < 3e7:
        try:
            day = datetime.datetime.strptime(f"{count:.0f}Z", "%Y%m%d%z")
            return (day - _EPOCH).total_seconds()
        except ValueError:
            pass
    if 0 < abs(count) < 3e7:  # as a year is
        raise ValueError(f"{count:.10g} is not a date like 2024-12-31, or seconds since 1970.")
    return float(_in_seconds(np.array(count)))


def _in_seconds(counts: Moments) -> Moments:
    seconds: Moments = counts / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.abs(counts))
    return seconds


def read_moments(name: str, column: Column, order: Order | None) -> Moments:
    read = functools.partial(read_moment, order=order)
    if not is_arrow(column):
        return np.array(read_each(read, name, column), np.float64)
    array = plain_array(column)
    if (moments := _cast_moments(array)) is not None:
        return moments
    if not pa.types.is_large_string(array.type):
        is_single = pa.types.is_float32(array.type)
        values = array.to_numpy(zero_copy_only=False) if is_single else python_values(name, array)
        return np.array(read_each(read, name, values), np.float64)
    distinct = array.fill_null("").dictionary_encode()
    places = distinct.indices.to_numpy()
    try:
        moments = np.array(read_each(read, name, distinct.dictionary.to_pylist()), np.float64)
    except CellError as error:
        raise CellError(name, int(np.argmax(places == error.row)), error.cause) from None
    return np.asarray(moments[places])


def _cast_moments(array: pa.Array) -> Moments | None:
    """Arrow's answer for timestamps, ISO 8601 and times since 1970. None leaves it to Python."""
    kinds = [array.type]
    if pa.types.is_large_string(array.type):
        array = pc.utf8_trim(array, BLANKS)
        array = pc.if_else(pc.equal(array, ""), None, array)
        kinds = [pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.int64()]
    elif pa.types.is_date(array.type):
        kinds = [pa.timestamp("ms")]
    for kind in kinds:
        if not (pa.types.is_timestamp(kind) or pa.types.is_integer(kind)):
            continue
        try:
            array[:1].cast(kind)  # A cast goes through all values before it fails.
            counts = array.cast(kind).cast(pa.int64()).cast(pa.float64(), safe=False)
        except pa.ArrowInvalid:
            continue
        values: Moments = counts.to_numpy(zero_copy_only=False)
        if pa.types.is_timestamp(kind):
            return values / _TICKS[kind.unit]
        return None if (np.abs(values) < 3e7).any() else _in_seconds(values)
    return None


def calendar(moments: Moments) -> npt.NDArray[np.float32]:
    """[rows, `FEATURES`], all counted from 0. Days start in 1970, and weeks on Monday."""
    days, seconds = np.divmod(np.floor(np.nan_to_num(moments)).astype(np.int64), _DAY)
    dates = days.astype("datetime64[D]")
    within = [(dates - dates.astype(f"datetime64[{unit}]")).astype(np.int64) for unit in "YM"]
    features = np.stack([days + seconds / _DAY, *within, (days + 3) % 7, seconds / 3600], axis=1)
    features[np.isnan(moments)] = np.nan
    return features.astype(np.float32)
