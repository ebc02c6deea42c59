"""Without ``time=``, a table's own dates and flags show whether its rows are in order."""

import numpy as np
import pandas as pd
import pytest
from shop_tables import assert_same_log, read, shops


def dated():
    table = shops().sort_values(["shop", "day"], ignore_index=True)
    return table.assign(date=pd.Timestamp("2024-12-25") + pd.to_timedelta(table["day"], "D"), over=table["day"] == 11)


SPELLINGS = {
    "datetime": lambda dates: dates,
    "with a zone": lambda dates: dates.dt.tz_localize("UTC"),
    "text": lambda dates: dates.astype(str),
    "date": lambda dates: dates.dt.date,
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("episodes", [{}, {"episode": None, "terminated": "over"}])
def test_the_newest_rows_first_are_refused(spell, episodes):
    table = dated().assign(date=lambda table: spell(table["date"]))
    assert_same_log(read(table, time=None, **episodes), read(table.drop(columns="date"), time=None, **episodes))
    with pytest.raises(ValueError, match=r"in row 4[56], the column 'date' goes back in time.*time="):
        read(table[::-1], time=None, **episodes)
    assert_same_log(read(table[::-1], time="date"), read(table))


@pytest.mark.parametrize("name", ["date", None])
def test_the_dates_may_be_the_index(name):
    table = dated().set_index("date").rename_axis(name)[::-1]
    with pytest.raises(ValueError, match="goes back in time"):
        read(table, time=None)


def test_rows_that_are_shuffled_within_their_episodes_are_refused():
    table = dated().sample(frac=1, random_state=0).sort_values("shop", kind="stable")
    with pytest.raises(ValueError, match="goes back in time"):
        read(table, time=None)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.reindex(range(-1, 49)),
        lambda table: table.assign(date=table["date"].where(table.index != 5)),
        lambda table: table.assign(exported=["2025-01-31"] * 5 + ["2025-02-01"] * 43),
    ],
)
def test_empty_rows_gaps_and_a_date_that_hardly_changes_hide_nothing(change):
    table = change(dated()[::-1].reset_index(drop=True))
    with pytest.raises(ValueError, match="goes back in time"):
        read(table, time=None)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.assign(due=table["date"].to_numpy()[::-1]),  # the other dates bear the order out
        lambda table: table.assign(date=table["date"].where(table["day"] != 6, pd.Timestamp("2024-12-29"))),
        lambda table: table.assign(date=["2024-12", *["a code"] * 47]),
        lambda table: table.assign(date=["2024-12-01", ["2024-12-01", "2024-12-02"]] * 24),
        lambda table: table.assign(date=[f"{4821 - row}-03" for row in range(48)]),
        lambda table: table.assign(date=table["date"].to_numpy()[np.repeat([3, 2, 1, 0], 12)]),  # one for each shop
    ],
)
def test_other_dates_are_no_reason_to_refuse(change):
    assert_same_log(read(change(dated()), time=None), read(dated()))


def test_independent_decisions_and_numbered_rows_may_have_any_dates():
    table = dated()[::-1]
    for log in (read(table, episode=None, time=None, terminated=True), read(table.assign(day=range(48)))):
        assert len(log["rewards"]) == 48


def test_flags_only_at_the_starts_of_episodes_are_refused():
    table = dated().drop(columns="date")[::-1]
    with pytest.raises(ValueError, match=r"in row 47, the column 'over' has True, in its episode's first row.*time="):
        read(table, time=None, terminated="over")
    assert read(table, terminated="over")["terminals"].nonzero()[0].tolist() == [11, 23, 35, 47]
    assert read(table.assign(day=range(48)), terminated="over")["terminals"].sum() == 4
