"""``read_log`` on files as spreadsheets, LeRobot and robomimic lay them out."""

import ast
import io
import re
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from shop_tables import assert_same_log, buffer_with, read, shops

from sb3_per import read_log


def exported(above="", sep=",", **options):
    """The shops' CSV file, with an empty row in the middle and two at the end."""
    lines = shops().to_csv(index=False, sep=sep, **options).splitlines()
    empty = sep * 5
    return above.replace(",", sep) + "\r\n".join([*lines[:9], empty, *lines[9:], empty, ""]) + "\r\n"


def read_by_following_the_messages(text):
    """Return the log, and the arguments of ``pd.read_csv`` that the errors have asked for."""
    options = {}
    for _ in range(3):
        try:
            return read(pd.read_csv(io.StringIO(text), **options)), options
        except ValueError as error:
            message = str(error)
        for name, value in re.findall(r'pass (sep|header|decimal)=(\d+|"[^"]+") to pd.read_csv', message):
            options[name] = ast.literal_eval(value)
    raise AssertionError(f"the advice {options} has not helped: {message}")


@pytest.mark.parametrize(
    ("text", "needed"),
    [
        (exported(), {}),
        (exported("\ufeff", header=[" Day", "SHOP ", "Price", "Stock", "Order", "Profit"]), {}),
        (exported(sep=";"), {"sep": ";"}),
        (exported(sep=";", quoting=1), {"sep": ";"}),
        (exported(sep="\t"), {"sep": "\t"}),
        (exported(sep="|"), {"sep": "|"}),
        (exported("Our shops,,,,,\n"), {"header": 1}),
        (exported("Our price list,,,,,\n,,,,,\n\n"), {"header": 2}),
        (exported("Our price list\n\n"), {"header": 1}),
        (exported("Our shops,,,,,\n", sep=";"), {"sep": ";", "header": 1}),
        (exported("Our shops\n", sep="\t"), {"sep": "\t", "header": 1}),
    ],
    ids=range(11),
)
def test_an_export_gives_the_clean_result_or_advice_that_does(text, needed):
    log, options = read_by_following_the_messages(text)
    assert options == needed
    assert_same_log(log, read(shops()))


def test_semicolons_and_decimal_commas():
    text = shops().to_csv(index=False, sep=";", decimal=",")
    log, options = read_by_following_the_messages(text)
    assert options == {"sep": ";", "decimal": ","}
    assert_same_log(log, read(shops()))


def test_a_header_that_the_file_has_twice_is_refused():
    table = pd.read_csv(io.StringIO(pd.concat([shops(), shops()["price"] * 2], axis=1).to_csv(index=False)))
    with pytest.raises(ValueError, match=r"'price' and 'price\.1'.* Drop or rename"):
        read(table)
    assert read(table, observations=["price", "price.1"]).observation_space.shape == (2,)


def test_a_label_that_pandas_takes_for_a_gap():
    text = shops().replace("none", "None").to_csv(index=False)
    with pytest.raises(ValueError, match=r"'order' is empty.*keep_default_na=False"):
        read(pd.read_csv(io.StringIO(text)))
    assert read(pd.read_csv(io.StringIO(text), keep_default_na=False)).action_labels == ["few", "many", "None"]


@pytest.mark.parametrize("options", [{}, {"dtype_backend": "pyarrow"}])
def test_lerobots_parquet_files(tmp_path, options):
    rng = np.random.default_rng(0)
    states, actions = rng.normal(size=(2, 30, 6)).astype(np.float32)
    grids = rng.normal(size=(30, 2, 3))
    frames = np.tile(np.arange(10), 3)
    table = {
        "observation.state": list(states),
        "observation.grid": grids.tolist(),
        "action": list(actions),
        "timestamp": np.float32(frames / 30),
        "episode_index": np.repeat([2, 10, 11], 10),
        "frame_index": frames,
        "next.reward": np.float32(frames / 10),
        "next.done": frames >= 8,  # Some datasets set it in two frames.
        "index": np.arange(30),
        "task_index": 0,
    }
    for number, rows in pd.DataFrame(table).groupby("episode_index"):
        rows.to_parquet(tmp_path / f"episode_{number}.parquet", index=False)
    log = read_log(
        pd.read_parquet(tmp_path, **options),
        observations={"state": "observation.state", "grid": "observation.grid"},
        actions="action",
        rewards="next.reward",
        episode="episode_index",
        time="timestamp",
        terminated="next.done",
    )
    played = frames <= 8
    np.testing.assert_equal(log["observations"], {"state": states[played], "grid": grids[played].astype(np.float32)})
    np.testing.assert_array_equal(log["actions"], actions[played])
    assert log.action_space == spaces.Box(actions.min(axis=0), actions.max(axis=0))
    assert buffer_with(log).size() == 27
    assert [len(part["rewards"]) for part in log.split(0.3)] == [18, 9]


def test_robomimics_hdf5_groups(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    positions = rng.normal(size=(9, 3))
    images = rng.integers(256, size=(9, 8, 8, 3), dtype=np.uint8)
    actions = np.column_stack([rng.uniform(-1, 1, (8, 6)), np.full(8, -1.0)])
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        demo = file.create_group("data/demo_0")
        for group, rows in (("obs", slice(None, -1)), ("next_obs", slice(1, None))):
            demo[f"{group}/robot0_eef_pos"] = positions[rows]
            demo[f"{group}/agentview_image"] = images[rows]
        demo.update(actions=actions, rewards=np.arange(8) // 7 * 1.0, dones=np.arange(8) // 7, states=np.zeros((8, 32)))
        demo["grip"] = ["open", "Open", "open", "shut"] * 2
        file["mask/train"] = np.array([b"demo_0"])

    monkeypatch.setitem(sys.modules, "pandas", None)
    names = {
        "observations": {"hand": "obs/robot0_eef_pos", "camera": "obs/agentview_image"},
        "next_observations": {"hand": "next_obs/robot0_eef_pos", "camera": "Next_Obs/agentview_image"},
        "actions": "actions",
        "rewards": "rewards",
        "terminated": "dones",
    }
    with h5py.File(tmp_path / "demos.hdf5") as file:
        demo = file["data/demo_0"]
        log = read_log(demo, **names, action_space=spaces.Box(-1, 1, (7,)))
        assert read_log(demo, **names | {"actions": "grip"}).action_labels == ["open", "shut"]
        with pytest.raises(ValueError, match=r"'obs' is a group.*'obs/robot0_eef_pos'"):
            read_log(demo, **names | {"observations": "obs"})
        with pytest.raises(ValueError, match=r"no column 'obs/robot0_eef_pos'.* 'demo_0'"):
            read_log(file["data"], **names)
    (episode,) = buffer_with(log).episodes()
    np.testing.assert_equal(episode.observations, {"hand": positions.astype(np.float32), "camera": images})
    np.testing.assert_array_equal(episode.actions, actions.astype(np.float32))
    assert episode.rewards.tolist() == [0] * 7 + [1]
