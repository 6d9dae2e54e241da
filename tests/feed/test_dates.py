import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outsize.errors import DataError
from outsize.feed.dates import calendar, read_moments

NOON = datetime.datetime(2024, 3, 14, 13, 5, tzinfo=datetime.UTC)
MIDNIGHT = NOON.replace(hour=0, minute=0)
SECONDS = int(NOON.timestamp())


def read(values, order=None):
    """Arrow's path and Python's, which must agree."""
    moments = read_moments("t", values, order)
    np.testing.assert_array_equal(read_moments("t", pa.array(values), order), moments)
    return moments.tolist()


@pytest.mark.parametrize(
    "value",
    [
        *("2024-03-14 13:05", "2024-03-14T13:05:00Z", "2024-03-14T15:05:00.000+02:00"),
        *(" 2024/3/14 13:05:00 UTC", "14.03.2024 13:05", "3/14/24 1:05 PM", "14/03/2024, 13:05"),
        *("Thu, 14 Mar 2024 08:05:00 -0500", "March 14th, 2024 at 1:05\u202fp.m."),
        *(SECONDS, str(SECONDS), float(SECONDS), SECONDS * 10**3, str(SECONDS * 10**9), NOON),
    ],
)
def test_spellings_of_a_time(value):
    assert read([value]) == [NOON.timestamp()]


@pytest.mark.parametrize(
    "value", ["2024-03-14", "14-Mar-24", "20240314", 20240314, 45365, NOON.date()]
)
def test_spellings_of_a_day(value):
    assert read([value]) == [MIDNIGHT.timestamp()]


def test_a_day_that_could_be_a_month_needs_an_order():
    assert read(["03/04/2024"], "dmy") == read(["2024-04-03"]) == read(["04/03/2024"], "mdy")
    with pytest.raises(DataError, match=r"position 1: .* the day or the month may come first"):
        read_moments("t", pa.array(["", "03/04/2024"]), None)
    with pytest.raises(DataError, match="not a date like 31/12/2024"):
        read(["03/14/2024"], "dmy")


@pytest.mark.parametrize("value", ["soon", "2023-02-29", "2024-01-01 25:00", 365, "2024", True])
def test_what_is_no_date_is_refused(value):
    for column in ([value], pa.array([value])):
        with pytest.raises(DataError, match="is not a date"):
            read_moments("t", column, None)


@given(st.datetimes(datetime.datetime(1000, 1, 1)))
def test_the_calendar_is_pythons(moment):
    moment = moment.replace(microsecond=0)
    [seconds, _] = read([moment.isoformat(), None])
    [found, missing] = calendar(np.array([seconds, np.nan]))
    hour = moment.hour + moment.minute / 60 + moment.second / 3600
    wanted = [moment.timetuple().tm_yday - 1, moment.day - 1, moment.weekday(), hour]
    assert found[1:] == pytest.approx(wanted)
    assert np.isnan(missing).all()


@given(st.text("0123456789-/.: TZ+", max_size=25))
def test_arrow_and_python_read_or_refuse_the_same_text(text):
    def outcome(column):
        try:
            return repr(read_moments("t", column, None))
        except DataError as error:
            return str(error)

    assert outcome(pa.array([text])) == outcome([text])
