"""``read_log``: a table's named columns as the mapping of arrays that ``add_from`` takes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_per._datasets import masks
from sb3_per._datasets.blocks import for_each_key
from sb3_per._datasets.cells import Column
from sb3_per._datasets.columns import read_columns
from sb3_per._datasets.decisions import read_decisions, read_masks
from sb3_per._datasets.headers import Table
from sb3_per._datasets.row_order import arrange, check_dates_rise
from sb3_per._datasets.table_log import Origin, TableLog
from sb3_per._datasets.times import dates_in

Names = Hashable | Sequence[Hashable]  # a column's name, or a list of them
ObservationNames = Names | Mapping[str, Names]


def read_log(
    table: Table,
    *,
    observations: ObservationNames,
    actions: Names,
    rewards: Hashable,
    episode: Names | None = None,
    time: Hashable | None = None,
    terminated: Hashable | bool | None = None,
    next_observations: ObservationNames | None = None,
    action_mask: Names | None = None,
    action_space: spaces.Space | None = None,
) -> TableLog:
    """Turn a table with a row for each step into a log that ``add_from`` and ``estimate_return`` take.

    At least one of ``episode``, ``time`` and ``terminated`` must be given. Letter case and surrounding spaces do not
    matter in names or labels, and empty rows are passed over. An empty cell, text among numbers, and dates in another
    spelling than ISO's are refused, by column and row.

    ```python
    import pandas as pd

    from sb3_per import PlaceholderEnv, PrioritizedDQN, read_log

    table = pd.DataFrame({"day": [1, 1, 2, 2], "shop": ["a", "b", "a", "b"], "stock": [3, 1, 2, 5]})
    table = table.assign(order=["no", "yes", "yes", "no"], profit=[2.0, 1.0, 1.5, 2.0])
    log = read_log(table, observations="stock", actions="order", rewards="profit", episode="shop", time="day")
    model = PrioritizedDQN("MlpPolicy", PlaceholderEnv(log.observation_space, log.action_space))
    model.replay_buffer.add_from(log)
    ```

    :param table: a DataFrame, or a mapping of arrays such as an opened HDF5 file. A name may also be that of a level
        of the index, or a path such as ``"obs/camera"``.
    :param observations: a column, a list of them side by side, or a dict of those for a ``Dict`` space. A cell may
        hold an array.
    :param actions: a column, or a list for several decisions. Text and whole numbers become ``Discrete`` or
        ``MultiDiscrete``, numbered by their sorted ``action_labels``. Other numbers become a ``Box`` with the log's
        bounds.
    :param rewards: the column with the reward for each row's action
    :param episode: the column or columns that identify an episode. Rows may come in any order if ``time`` is given.
    :param time: the column with the order within an episode: numbers, dates, or ISO dates as text. Without it the rows
        keep the table's order, and are refused if a DataFrame's dates show that to be wrong.
    :param terminated: a column of flags that are true where nothing follows a row's action, or True for independent
        decisions. Any other episode ends as a timeout. If the table's flags stay set to each episode's last row, the
        rows after the first flag are left out.
    :param next_observations: what each action led to, named like ``observations``. Without them, the last row of an
        episode that does not terminate serves only as the next observation of the row before.
    :param action_mask: flags for the actions that were allowed, in the order of their numbers: a column of arrays, or
        a list with a column for each action
    :param action_space: the actions' space, in which the table's values are then taken as they are. If that space
        comes from another log, or from a model that was built for one, the values are its labels.
    """
    ending: Column | bool = False
    if isinstance(terminated, (bool, np.bool_)):
        ending = bool(terminated)
        terminated = None
    if episode is None and time is None and terminated is None and not ending:
        raise ValueError(
            "read_log must know how the rows hang together. Pass episode= with the column that identifies an episode, "
            "time= with the one that orders the rows, or terminated= with a column of flags, or with True if each row "
            "is an independent decision"
        )
    observed = {"observations": _names_by_key("observations", observations)}
    if next_observations is not None:
        observed["next_observations"] = _names_by_key("next_observations", next_observations)
    action_names = _names("actions", actions)
    episode_names = [] if episode is None else _names("episode", episode)
    mask_names = [] if action_mask is None else _names("action_mask", action_mask)
    rewards = _name("rewards", rewards)
    time = None if time is None else _name("time", time)
    terminated = None if terminated is None else _name("terminated", terminated)

    wanted = [name for by_key in observed.values() for names in by_key.values() for name in names]
    wanted += [*action_names, rewards, *episode_names, *mask_names]
    wanted += [name for name in (time, terminated) if name is not None]
    columns = read_columns(table, wanted)

    # Everything is read in the table's order, so that an error names the first row at fault.
    arrays: dict[str, Any] = {argument: _observations(by_key, columns) for argument, by_key in observed.items()}
    observation_space = _space_of(arrays["observations"])
    if next_observations is not None:
        _check_same_space(_space_of(arrays["next_observations"]), observation_space)
    decisions = read_decisions([columns[name] for name in action_names], action_space)
    arrays["actions"] = decisions.actions
    arrays["rewards"] = columns[rewards].single().floats()

    rows = columns[rewards].rows
    arrangement = arrange(
        count=len(rows),
        episode=[columns[name] for name in episode_names],
        time=None if time is None else columns[time],
        terminated=ending if terminated is None else columns[terminated],
    )
    if time is None and not ending:
        check_dates_rise(dates_in(table, rows), arrangement, rows)
    order, terminals, timeouts, ends_group = arrangement
    arrays = {key: for_each_key(lambda array: array.take(order, axis=0), value) for key, value in arrays.items()}
    if mask_names:
        step_rows = order[~timeouts] if next_observations is None else order
        allowed = read_masks([columns[name] for name in mask_names], decisions, step_rows)
        arrays[masks.KEY] = allowed.take(order, axis=0)
    arrays["terminals"] = terminals
    arrays["timeouts"] = timeouts
    origin = Origin(rows.take(order), rewards, ends_group)
    return TableLog(arrays, observation_space, decisions.space, origin)


def _names(argument: str, value: object) -> list[Hashable]:
    """Read an argument that names one column or several."""
    is_several = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    names = list(value) if is_several else [value]  # type: ignore[call-overload]
    is_data = hasattr(value, "iloc") or not all(isinstance(name, Hashable) for name in names)
    if value is None or is_data or isinstance(value, (set, frozenset, Mapping)):
        raise TypeError(f"{argument} must be a column's name, or a list of names, got {type(value).__name__}")
    if not names:
        raise ValueError(f"{argument} must name at least one column")
    return names


def _name(argument: str, value: object) -> Hashable:
    """Read an argument that names one column."""
    names = _names(argument, value)
    if len(names) > 1:
        raise ValueError(f"{argument} must name one column, got {value!r:.100}. Combine them in a new column")
    return names[0]


def _names_by_key(argument: str, value: object) -> dict[str | None, list[Hashable]]:
    """Read an argument that names observations. Those that are no Dict get the key None."""
    if not isinstance(value, Mapping):
        return {None: _names(argument, value)}
    if not value or not all(isinstance(key, str) for key in value):
        raise ValueError(f"a dict of {argument} needs at least one key, and strings as keys, got {list(value)}")
    return {key: _names(f"{argument}[{key!r}]", names) for key, names in value.items()}


def _observations(
    names_by_key: Mapping[str | None, list[Hashable]], columns: Mapping[Hashable, Column]
) -> np.ndarray | dict[Any, np.ndarray]:
    arrays = {key: _side_by_side([columns[name] for name in names]) for key, names in names_by_key.items()}
    return arrays.get(None, arrays)


def _side_by_side(columns: Sequence[Column]) -> np.ndarray:
    """Join columns into rows of floats. One column of arrays keeps their shape, and images stay bytes."""
    for column in columns:
        is_image = column.cells.dtype == np.uint8 and column.cells.ndim > 2
        if is_image and len(columns) > 1:
            raise ValueError(
                f"the column {column.name!r} holds images, which cannot stand beside other columns. Name the "
                f"observations in a dict, such as {{'image': {column.name!r}, 'state': [...]}}"
            )
        if is_image:
            return column.cells
    if len(columns) == 1 and columns[0].cells.ndim > 1:
        return columns[0].floats()
    return np.hstack([column.floats().reshape(len(column.cells), -1) for column in columns])


def _space_of(observations: np.ndarray | dict[str, np.ndarray]) -> spaces.Space:
    """Floats get no bounds, since a deployed agent will meet values beyond the log's."""
    if isinstance(observations, dict):
        return spaces.Dict({key: _space_of(array) for key, array in observations.items()})
    if observations.dtype == np.uint8:
        return spaces.Box(0, 255, observations.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, observations.shape[1:], np.float32)


def _check_same_space(next_space: spaces.Space, space: spaces.Space) -> None:
    if next_space != space:
        raise ValueError(
            f"next_observations must match observations column for column, but they give {next_space} for {space}"
        )
