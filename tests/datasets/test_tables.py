"""``read_log``: what it makes of a table, and what it refuses."""

import datetime
import decimal
import pickle

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from shop_tables import assert_same_log, buffer_with, read, shops

from sb3_per import PlaceholderEnv, PrioritizedDQN, SumTreeReplayBuffer, read_log


def refusal(table, message, error=ValueError, **changes):
    with pytest.raises(error, match=message):
        read(table, **changes)


def with_cell(table, row, column, value):
    table = table.astype({column: object})
    table.loc[row, column] = value
    return table


def series(times, **changes):
    """The log of one episode, whose observations are the positions of the table's rows."""
    table = pd.DataFrame({"t": times, "x": range(len(times)), "a": 0, "r": 0.0})
    return read_log(table, observations="x", actions="a", rewards="r", time="t", **changes)


def decided(actions, **changes):
    """The log of independent decisions, with a column for each of ``actions``."""
    table = pd.DataFrame(actions).assign(x=0.0, r=1.0)
    return read_log(table, observations="x", actions=list(actions), rewards="r", terminated=True, **changes)


# Order and endings


def test_a_table_sorted_by_time_is_stored_shop_by_shop():
    table = shops()
    log = read(table)
    assert log.observation_space == spaces.Box(-np.inf, np.inf, (2,))
    assert log.action_space == spaces.Discrete(3)
    assert log.action_labels == ["few", "many", "none"]
    episodes = list(buffer_with(log).episodes())
    assert len(episodes) == 4
    for episode, (_, rows) in zip(episodes, table.groupby("shop"), strict=True):
        seen = rows[["price", "stock"]].to_numpy(np.float32)
        np.testing.assert_array_equal(episode.observations, seen)
        np.testing.assert_array_equal(episode.rewards, rows["profit"].to_numpy(np.float32)[:-1])
        assert [log.action_labels[action] for action in episode.actions.ravel()] == rows["order"].tolist()[:-1]
    assert not log["terminals"].any()
    assert np.flatnonzero(log["timeouts"]).tolist() == [11, 23, 35, 47]


VARIANTS = {
    "shuffled": lambda table: table.sample(frac=1, random_state=0),
    "reversed": lambda table: table[::-1],
    "nullable": lambda table: table.convert_dtypes(),
    "arrow": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda table: table.astype("category"),
    "other categories": lambda table: table.astype({"order": pd.CategoricalDtype(["none", "x", "many", "few"], True)}),
    "objects": lambda table: table.astype(object),
    "text": lambda table: table.astype(str),
    "floats": lambda table: table.astype({"day": float, "stock": float}),
    "sparse": lambda table: table.astype({"stock": "Sparse[int]", "profit": "Sparse[float]"}),
    "decimals": lambda table: table.assign(price=[decimal.Decimal(str(price)) for price in table["price"]]),
    "index": lambda table: table.set_index(["shop", "day"]),
    "index and column": lambda table: table.set_index("day", drop=False),
    "headers": lambda table: table.rename(columns=lambda name: f" {name.upper()} "),
    "labels": lambda table: with_cell(with_cell(table, 5, "shop", " B "), 0, "order", f"{table['order'][0].upper()} "),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("has_empty_rows", [False, True])
def test_types_and_order_of_rows_change_nothing(variant, has_empty_rows):
    table = shops().reindex([-1, *range(20), -2, *range(20, 48)]) if has_empty_rows else shops()
    if has_empty_rows and variant == "sparse":
        table = table.astype({"stock": "Sparse[float]"})
    else:
        table = VARIANTS[variant](table)
    if has_empty_rows and variant in ("decimals", "text"):
        table = table.replace("nan", " ")
    assert_same_log(read(table), read(shops()))


@pytest.mark.parametrize(
    "convert", [list, tuple, np.array, lambda values: np.array(list(values)), lambda values: values]
)
def test_a_mapping_serves_as_a_table(convert):
    table = shops()
    assert_same_log(read({name: convert(table[name]) for name in table}), read(table))


def test_the_table_is_left_alone_and_shares_no_memory():
    table = {name: np.array(column.tolist()) for name, column in shops().sort_values(["shop", "day"]).items()}
    table["profit"] = table["profit"].astype(np.float32)
    before = pickle.dumps(table)
    for array in read(table).values():
        array[:] = 1
    assert pickle.dumps(table) == before


def test_several_columns_identify_an_episode():
    table = shops().assign(week=lambda table: table["day"] // 6, weekday=lambda table: table["day"] % 6, profit=1)
    log = read(table.sample(frac=1, random_state=0), episode=["shop", "week"], time="weekday")
    np.testing.assert_array_equal(log["observations"], read(table)["observations"])
    assert np.flatnonzero(log["timeouts"]).tolist() == list(range(5, 48, 6))
    refusal(table, "in row 24, .*'weekday' has 0, the same time as row 0 .* episode=", time="weekday")


def test_episodes_with_huge_or_padded_numbers_stay_apart():
    for labels in ([2**62 + 1, 2**62, 2**62 + 2, -5], ["10", "9", "09", "100"], [2**70 + 1, 2**70, 1, 2]):
        table = shops().assign(shop=labels * 12)
        assert read(table)["timeouts"].sum() == 4


def test_rows_must_hang_together_somehow():
    refusal(shops(), "episode=.*time=.*terminated=", episode=None, time=None)
    refusal(shops(), "episode=.*time=.*terminated=", episode=None, time=None, terminated=False)
    refusal(shops(), "in row 1, the column 'day' has 0, the same time as row 0 .* episode=", episode=None)


def test_without_times_the_order_must_be_plain():
    table = shops()
    assert_same_log(read(table, time=None), read(table))
    assert_same_log(read(table.sort_values(["shop", "day"], ascending=[False, True]), time=None), read(table))
    refusal(table.sample(frac=1, random_state=0), "'shop' .* order is unknown.* time=", time=None)
    joined = pd.concat([table.sort_values(["shop", "day"])] * 2)
    refusal(joined, r"in row 48 \(by position, from 0\), the column 'shop' has 'a'", time=None)
    assert len(read(joined.assign(step=range(len(joined))), time="step")["rewards"]) == 96


BERLIN = pd.date_range("2024-10-27 00:00", periods=4, freq="30min", tz="UTC").tz_convert("Europe/Berlin")
ASCENDING = {
    "numbers as text": ["-3", "9", "10", "1e3"],
    "fractions": [0.1, 0.25, 0.3, 7.0],
    "nanoseconds": [2**60, 2**60 + 1, 2**60 + 2, 2**60 + 3],
    "nanoseconds as text": [str(2**60 + step) for step in range(4)],
    "precisions": ["2024-01", "2024-01-02", "2024-01-02T09:00", "2024-01-02 09:00:00.5"],
    "offsets": ["2024-01-01T12:00+05:30", "2024-01-01T07:00Z", "2024-01-01 03:00:00-0500", "2024-01-01 09:00 UTC"],
    "clocks go back": BERLIN,
    "clocks go back, as text": BERLIN.astype(str),
    "clocks go back, as objects": pd.Series(BERLIN, dtype=object),
    "clocks go back, in Arrow": pd.Series(BERLIN).convert_dtypes(dtype_backend="pyarrow"),
    "dates": [datetime.date(2024, month, 1) for month in (1, 2, 10, 11)],
    "dates in Arrow": pd.array([datetime.date(2024, month, 1) for month in (1, 2, 10, 11)], "date32[pyarrow]"),
    "months": pd.period_range("2023-11", periods=4, freq="M"),
    "quarters": pd.period_range("2023-11", periods=4, freq="Q"),
    "durations": pd.to_timedelta([-1, 2, 10, 100], unit="h"),
}


@pytest.mark.parametrize("kind", ASCENDING)
def test_times_sort_as_times(kind):
    times = pd.Series(ASCENDING[kind]).iloc[[2, 0, 3, 1]].reset_index(drop=True)
    assert series(times)["observations"].ravel().tolist() == [1, 3, 0, 2]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2024", "02/01/2024"], "row 0, .* '01/02/2024', .*pd.to_datetime"),
        (["2024-01-01", "2024-01-02", "2024-1-3"], "row 2, .* '2024-1-3', .*pd.to_datetime"),
        (["2024-02-28", "2024-02-30"], "row 1, .* '2024-02-30'"),
        (["2024-02-28", "now"], "row 1, .* 'now'"),
        (["Mon", "Tue"], "row 0, .* 'Mon'"),
        (["1", "2", "three"], "row 2, .* 'three', which is not a number"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00"], "row 1, .* no time zone"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00+01"], "row 1, .* same time as row 0"),
        ([1.0, np.inf], "row 1, .* not finite"),
        (pd.to_datetime(["2024-01-01", None], utc=True), "row 1, the column 't' is empty"),
    ],
)
def test_unclear_times_are_refused(times, message):
    with pytest.raises(ValueError, match=message):
        series(times)


@pytest.mark.parametrize(
    "spellings", [(False, True), (0, 1), (0.0, 1.0), ("FALSE", "True "), ("no", "Yes"), ("0", "1.0")]
)
def test_a_termination_ends_an_episode_wherever_it_is(spellings):
    table = shops()
    is_over = ((table["shop"] == "a") & (table["day"] == 11)) | ((table["shop"] == "b") & (table["day"] == 4))
    log = read(table.assign(over=[spellings[flag] for flag in is_over]), terminated="over")
    assert np.flatnonzero(log["terminals"]).tolist() == [11, 16]
    assert np.flatnonzero(log["timeouts"]).tolist() == [23, 35, 47]
    assert [len(episode.rewards) for episode in buffer_with(log).episodes()] == [12, 5, 6, 11, 11]


def test_flags_that_are_none_or_describe_whole_episodes_are_refused():
    table = shops().assign(over=0)
    refusal(with_cell(table, 7, "over", 2), "row 7, the column 'over' has 2, which is not a flag", terminated="over")
    refusal(with_cell(table, 7, "over", "maybe"), "row 7, .* 'maybe', which is not a flag", terminated="over")
    refusal(table.assign(over=table["shop"] == "c"), "row 2, .* like every row of that episode", terminated="over")


def test_a_flag_that_stays_set_ends_its_episode_once():
    table = shops().assign(over=lambda table: (table["day"] >= 5) & (table["shop"] != "d"))
    log = read(table, terminated="over")
    assert_same_log(log, read(table[~table["over"] | (table["day"] == 5)], terminated="over"))
    assert [len(episode.rewards) for episode in buffer_with(log).episodes()] == [6, 6, 6, 11]


def test_episodes_of_one_step_among_others_are_kept():
    log = read(shops().assign(over=lambda table: table["day"].isin([3, 4, 10, 11])), terminated="over")
    assert [len(episode.rewards) for episode in buffer_with(log).episodes()] == [4, 1, 6, 1] * 4


def test_rewards_that_grow_with_time_are_ordinary():
    assert buffer_with(read(shops().assign(profit=lambda table: 100 * 1.05 ** table["day"]))).size() == 44


@pytest.mark.parametrize(("space", "stored"), [(spaces.Discrete(5), (4, 2)), (spaces.Box(0, 4, (1,)), (1, 0))])
def test_numbered_actions_are_refused_for_another_space(space, stored):
    table = shops().assign(order=lambda table: table["day"] % 3 * 2)
    log = read(table)
    buffer = SumTreeReplayBuffer(200, log.observation_space, space, "cpu")
    with pytest.raises(ValueError, match=r"numbered the actions \[0, 2, 4\].*action_space="):
        buffer.add_from(log)
    buffer.add_from(read(table, action_space=space))
    buffer.add_from(read(table.assign(order=table["day"] % 3)))
    assert [episode.actions.max() for episode in buffer.episodes()] == np.repeat(stored, 4).tolist()


def test_independent_decisions_keep_every_row():
    log = read(shops(), terminated=True, episode=None)
    assert log["terminals"].all()
    np.testing.assert_array_equal(log["rewards"], shops()["profit"].to_numpy(np.float32))
    assert [len(part["rewards"]) for part in log.split(0.25)] == [36, 12]
    assert len(list(buffer_with(log).episodes())) == 48


def test_final_rewards_are_not_dropped_in_silence():
    table = shops().assign(last=lambda table: table["day"] == 11)
    table.loc[table["last"], "profit"] = 500
    with pytest.raises(ValueError, match=r"500 in row 44 of the column 'profit'.*next_observations=.*terminated="):
        buffer_with(read(table))
    part, _ = read(table.assign(row=table.index), observations="row").split(0.75, seed=0)
    with pytest.raises(ValueError, match=f"500 in row {part['observations'][-1, 0]:.0f} of"):
        buffer_with(part)
    with pytest.raises(ValueError, match=r"leave 0 of 48 rows.*terminated=True"):
        buffer_with(read(table, episode=["shop", "day"]))
    for remedy in ({"terminated": "last"}, {"observations": "price", "next_observations": "price"}):
        constant = table.assign(price=1.0)
        rewards = [episode.rewards[-1] for episode in buffer_with(read(constant, **remedy)).episodes()]
        assert rewards == [500] * 4


# Observations


def test_dict_observations_and_their_next_ones():
    table = shops().sort_values(["shop", "day"])
    table = table.join(table.groupby("shop")[["price", "stock"]].shift(-1, fill_value=9).add_prefix("next "))
    names = {"b": "price", "a": ["stock", "price"]}
    next_names = {"a": ["next stock", "next price"], "b": "next price"}
    log = read(table.sample(frac=1, random_state=0), observations=names, next_observations=next_names)
    assert {key: space.shape for key, space in log.observation_space.items()} == {"a": (2,), "b": (1,)}
    episodes = list(buffer_with(log).episodes())
    assert [len(episode.rewards) for episode in episodes] == [12] * 4
    assert episodes[0].observations["a"][-1].tolist() == [9, 9]
    refusal(table, "must match observations", observations=names, next_observations={"b": "next price"})
    refusal(table, "must match observations", next_observations="next price")


def test_cells_may_hold_arrays_and_images():
    table = shops().sort_values(["shop", "day"])
    images = np.random.default_rng(0).integers(256, size=(48, 36, 36, 3), dtype=np.uint8)
    table = table.assign(pair=table[["price", "stock"]].to_numpy().tolist(), camera=list(images))
    joined = read(table.reindex([-1, *table.index]), observations=["pair", "day"])["observations"]
    np.testing.assert_array_equal(joined, table[["price", "stock", "day"]].to_numpy(np.float32))
    log = read(table, observations={"image": "camera", "state": "pair"})
    model = PrioritizedDQN("MultiInputPolicy", PlaceholderEnv(log.observation_space, log.action_space), buffer_size=99)
    model.replay_buffer.add_from(log)
    stored = next(iter(model.replay_buffer.episodes())).observations["image"]
    np.testing.assert_array_equal(stored, images[:12].transpose(0, 3, 1, 2))
    refusal(table, "'camera' holds images.* dict", observations=["pair", "camera"])
    refusal(table, "'pair' must have one value in each row", rewards="pair")
    table.at[9, "pair"] = [1.0]
    refusal(table, r"in row 9, the column 'pair' has an array of shape \(1,\), but row 0", observations="pair")
    table.at[9, "pair"] = [1.0, np.nan]
    refusal(table, "in row 9, the column 'pair' has nan", observations="pair")


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        *[(column, gap, "is empty") for column in ("price", "order", "shop") for gap in (None, np.nan, pd.NA, " ")],
        ("price", "n.a.", "has 'n.a.', which is not a number. Correct"),
        ("price", "1,5", "has '1,5', which is text.*decimal="),
        ("price", np.inf, "has inf, which is not finite"),
        ("profit", "-inf", "has '-inf', which is not finite"),
        ("profit", 1e300, "has 1e.300, which float32 cannot hold"),
        ("stock", datetime.date(2024, 1, 2), "has '2024-01-02', which is not a number"),
    ],
)
def test_a_bad_cell_is_named_as_the_table_names_it(column, value, message):
    table = with_cell(shops(), 17, column, value).sample(frac=1, random_state=0).reindex([-1, *range(47, -1, -1)])
    refusal(table, f"in row 17, the column '{column}' {message}")


def test_columns_that_are_no_numbers_are_refused():
    refusal(shops(), "'shop' has 'a', which is not a number.*get_dummies", observations="shop")
    refusal(shops().assign(price=pd.Timestamp(2024, 1, 1)), "'price' has 2024-01-01.*not a real number")
    refusal(shops().assign(price=1j), "'price' has 1j, which is not a real number")
    refusal(shops().assign(price=[{"bytes": b""}] * 48), "'price' holds dicts")
    masked = dict(shops()) | {"price": np.ma.masked_equal(np.arange(48), 3)}
    refusal(masked, "in row 3, the column 'price' is empty")


# Actions and masks


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([20, -5, 100], [-5, 20, 100]),
        ([20.0, -5.0, 100.0], [-5, 20, 100]),
        (["20", " -5", "100.0"], [-5, 20, 100]),
        ([2**62 + 1, 2**62, 2**62 + 2], [2**62, 2**62 + 1, 2**62 + 2]),
        ([2**70 + 1, -1, 2**70 + 2], [-1, 2**70 + 1, 2**70 + 2]),
        (np.array([0, -128, 127], np.int8), [-128, 0, 127]),
        (["Hold", "buy", "SELL"], ["buy", "Hold", "SELL"]),
        (["hold", "1", "sell"], ["1", "hold", "sell"]),
    ],
)
def test_text_and_whole_numbers_are_numbered_by_their_sorted_labels(values, labels):
    log = decided({"a": values})
    assert log["actions"].tolist() == [1, 0, 2]
    assert log.action_space == spaces.Discrete(3)
    assert repr(log.action_labels) == repr(labels)


def test_several_decisions():
    log = decided({"a": ["up", "Down", "down ", "Down"], "b": [5.0, 7.0, 5.0, 6.0], "c": [True, False, True, True]})
    assert log.action_space == spaces.MultiDiscrete([2, 3, 2])
    assert log.action_labels == [["Down", "up"], [5, 6, 7], [False, True]]
    assert log["actions"].tolist() == [[1, 0, 1], [0, 2, 0], [0, 0, 1], [0, 1, 1]]
    assert buffer_with(log).size() == 4


def test_fractions_get_the_logs_bounds_and_a_constant_gets_a_width():
    log = decided({"a": [0.1, 0.7, 0.4], "grip": [-1, 1, 1], "still": [0.0, 0.0, 0.0]})
    assert log.action_labels is None
    np.testing.assert_array_equal(log.action_space.low[:2], np.float32([0.1, -1]))
    np.testing.assert_array_equal(log.action_space.high[:2], np.float32([0.7, 1]))
    assert -1e-4 < log.action_space.low[2] < 0 < log.action_space.high[2] < 1e-4
    np.testing.assert_allclose(buffer_with(log).actions[:3, 0], [[-1, -1, 0], [1, 1, 0], [0, 1, 0]], atol=1e-6)


@pytest.mark.parametrize(
    "space", [spaces.Discrete(9, start=2), spaces.MultiDiscrete([11]), spaces.Box(0, 10), spaces.Box(0, 10, (1,), int)]
)
def test_with_a_space_values_are_taken_as_they_are(space):
    log = decided({"a": [10.0, 2.0, 4.0]}, action_space=space)
    assert log.action_space == space
    assert log.action_labels is None
    assert log["actions"].ravel().tolist() == [10, 2, 4]
    assert all(action in space for action in log["actions"])
    assert buffer_with(log).size() == 3


@pytest.mark.parametrize(
    ("actions", "space", "message"),
    [
        ({"a": ["1", "2", "?"]}, None, r"row 2, the column 'a' has '\?', which is not a number"),
        ({"a": ["0,5", "1,5", "2"]}, None, "row 0, .*decimal="),
        ({"a": ["x", "y"], "b": [0.5, 1]}, None, "'a' has labels, and 'b' has fractions"),
        ({"a": np.arange(2000) * 7}, None, "2,000 different actions in 2,000 rows.*action_space=Box"),
        ({"a": ["x", "y"]}, spaces.Discrete(2), "row 0, .* must be numbers"),
        ({"a": [0, 2]}, spaces.Discrete(2), "row 1, the column 'a' has 2, which is no action"),
        ({"a": [0, 0.5]}, spaces.Discrete(2), "row 1, the column 'a' has 0.5, which is no action"),
        ({"a": [0, 1], "b": [0, 1]}, spaces.Discrete(2), "has 1 numbers, but 'a', 'b' gives 2"),
        ({"a": pd.Series([0, 90], ["x", "y"])}, spaces.Box(-2, 2), "'a' does not fit .* row 'y', the action is far"),
    ],
)
def test_unclear_actions_are_refused(actions, space, message):
    with pytest.raises(ValueError, match=message):
        decided(actions, action_space=space)


def test_masks_follow_their_rows_and_must_be_in_the_labels_order():
    table = shops()
    for label in ("few", "many", "none"):
        table[label] = (table["order"] == label) | (table["stock"] > 5)
    flags = ["few", "many", "none"]
    log = read(table, action_mask=flags)
    expected = table.sort_values(["shop", "day"])[flags].to_numpy()
    np.testing.assert_array_equal(log["action_mask"], expected)
    assert_same_log(read(table.assign(mask=table[flags].to_numpy(int).tolist()), action_mask="mask"), log)
    model = PrioritizedDQN("MlpPolicy", PlaceholderEnv(log.observation_space, log.action_space), action_masking=True)
    model.replay_buffer.add_from(log)
    np.testing.assert_array_equal(next(iter(model.replay_buffer.episodes())).extras["next_action_mask"], expected[1:12])
    refusal(table, r"forbids the action .* order: \['few', 'many', 'none'\]", action_mask=["none", "few", "many"])
    refusal(table, "each of the 3 actions.* gives 2.*action_space=", action_mask=flags[:2])
    refusal(table, "needs discrete actions", action_mask=flags, actions="price")


# Names


def test_names_must_be_clear():
    table = shops()
    refusal(table, "no column 'prices'. Did you mean 'price'", observations="prices")
    refusal(pd.concat([table, table["price"]], axis=1), "'price' could mean several columns")
    refusal(table.assign(Price=1.0), "'PRICE' could mean several columns, 'price' and 'Price'", observations="PRICE")
    assert (read(table.assign(Price=1.0), observations="Price")["observations"] == 1).all()
    assert_same_log(read(pd.concat([table, *[table["day"].rename("note")] * 2], axis=1)), read(table))
    assert_same_log(read(table, observations=table.columns[2:4]), read(table))
    numbered = {"observations": [2, 3], "actions": 4, "rewards": 5, "episode": 1, "time": 0}
    assert_same_log(read(table.set_axis(range(6), axis=1), **numbered), read(table))


def test_wrong_arguments_are_refused():
    table = shops()
    refusal("shops.csv", "opens no files.*pd.read_csv", TypeError)
    refusal(table, "rewards must be a column's name", TypeError, rewards=table["profit"])
    refusal(table, "observations must be a column's name", TypeError, observations={"price", "stock"})
    refusal(table, "observations must name at least one", observations=[])
    refusal(table, "time must name one column", time=["day", "stock"])
    with pytest.raises(TypeError, match="read_log"):
        buffer_with(read(table)).add_from(table)
    refusal(table[:0], "no rows")
    refusal(table[:0].reindex([1, 2]), "only empty rows")
    refusal(dict(table) | {"profit": [1.0]}, "'profit' has 1 rows, but 'price' has 48")
    refusal(dict(table) | {"profit": 1.0}, "'profit' must have a cell for each row")


# Splitting


def test_split_draws_whole_episodes_and_keeps_spaces_and_labels():
    table = with_cell(shops(10), 0, "order", "rare").assign(
        number=list(range(10)) * 12, over=lambda rows: rows["day"] == 3
    )
    log = read(table, observations={"shop": "number", "day": "day"}, terminated="over")
    rest, share = log.split(0.3, seed=0)
    drawn = set(share["observations"]["shop"].ravel())
    assert len(drawn) == 3
    is_drawn = np.isin(log["observations"]["shop"].ravel(), list(drawn))
    for part, is_in_part in ((rest, ~is_drawn), (share, is_drawn)):
        assert (part.observation_space, part.action_space) == (log.observation_space, log.action_space)
        assert part.action_labels == ["few", "many", "none", "rare"]
        for key in ("actions", "rewards", "terminals", "timeouts"):
            np.testing.assert_array_equal(part[key], log[key][is_in_part])
    assert_same_log(log.split(0.3, seed=0)[1], share)
    assert set(log.split(0.3, seed=1)[1]["observations"]["shop"].ravel()) != drawn
    assert [len(part["rewards"]) for part in rest.split(0.001)] == [72, 12]
    assert [len(part["rewards"]) for part in rest.split(0.999)] == [12, 72]
    assert_same_log(pickle.loads(pickle.dumps(rest)).split(0.5, seed=0)[0], rest.split(0.5, seed=0)[0])
    assert "84 rows in 14 episodes" in repr(rest)


def test_split_refuses_what_it_cannot_do():
    for share in (0, 1, 20, -0.1):
        with pytest.raises(ValueError, match="share must be"):
            read(shops()).split(share)
    with pytest.raises(ValueError, match=r"one episode.*episode="):
        series([1, 2, 3]).split(0.5)


# The remedies that add_from offers


def test_read_log_takes_the_mappings_that_add_from_refuses():
    episode = np.repeat([0, 1, 2], 4)
    obs = np.arange(12.0)[:, None]
    source = {"observations": obs, "actions": episode % 2, "rewards": np.ones(12), "terminals": np.arange(12) == 3}
    names = {"observations": "observations", "actions": "actions", "rewards": "rewards", "terminated": "terminals"}
    cases = [
        ({"episode_id": episode}, {"episode": "episode_id"}, [4, 3, 3]),
        ({"obs_next": obs + 1}, {"next_observations": "obs_next"}, [4, 8]),
        ({"doses": np.arange(12) % 3}, {}, [4, 7]),
    ]
    for unread, remedy, lengths in cases:
        log = read_log(source | unread, **names, **remedy)
        buffer = buffer_with(log)
        assert [len(one.rewards) for one in buffer.episodes()] == lengths
        with pytest.raises(ValueError, match="read_log"):
            buffer.add_from(source | unread)


def test_names_and_labels_in_another_unicode_form_are_the_same():
    table = {"pre\u0301cio": [1, 2, 3], "order": ["caf\u00e9", "cafe\u0301", "tea"], "profit": [0, 1, 2]}
    log = read_log(table, observations="pr\u00e9cio", actions="order", rewards="profit", terminated=True)
    assert log["actions"].ravel().tolist() == [0, 0, 1]
