"""A small table of shops, and what the tests of ``read_log`` do with it."""

import numpy as np
import pandas as pd

from sb3_per import SumTreeReplayBuffer, read_log

COLUMNS = {
    "observations": ["price", "stock"],
    "actions": "order",
    "rewards": "profit",
    "episode": "shop",
    "time": "day",
}


def shops(n_shops=4):
    """Twelve days of each shop, sorted by day."""
    rng = np.random.default_rng(0)
    count = 12 * n_shops
    return pd.DataFrame(
        {
            "day": np.repeat(np.arange(12), n_shops),
            "shop": list("abcdefghij"[:n_shops]) * 12,
            "price": rng.uniform(1, 3, count).round(2),
            "stock": rng.integers(10, size=count),
            "order": rng.choice(["none", "few", "many"], count),
            "profit": rng.normal(5, 1, count).round(2),
        }
    )


def read(table, **changes):
    return read_log(table, **COLUMNS | changes)


def buffer_with(log):
    buffer = SumTreeReplayBuffer(200, log.observation_space, log.action_space, "cpu")
    buffer.add_from(log)
    return buffer


def assert_same_log(log, expected):
    np.testing.assert_equal(dict(log), dict(expected))
    assert log.observation_space == expected.observation_space
    assert log.action_space == expected.action_space
    assert log.action_labels == expected.action_labels
