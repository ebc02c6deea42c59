import pickle

import numpy as np
import pytest

from sb3_per import SumTree


@pytest.mark.parametrize("capacity", [1, 2, 7, 8, 9, 64, 65, 1000, 5000])
def test_matches_a_cumulative_sum(capacity):
    rng = np.random.default_rng(capacity)
    tree = SumTree(capacity)
    values = np.zeros(capacity)
    for _ in range(10):
        indices = rng.integers(capacity, size=700)
        new = rng.integers(4, size=700)
        new[-1] = 1
        tree[indices] = values[indices] = new
        assert tree.total == values.sum()
        assert (tree[np.arange(capacity)] == values).all()
        sums = np.arange(0, tree.total, 0.5)
        assert (tree.find(sums) == np.searchsorted(values.cumsum(), sums, side="right")).all()


def test_rounding_never_reaches_an_empty_leaf():
    tree = SumTree(1000)
    tree[[3, 400, 800]] = [1e-8, 1, 1e8]
    assert tree.find([0, 1e-8, np.nextafter(tree.total, 0), tree.total]).tolist() == [3, 400, 800, 800]


def test_scalars_slices_and_pickle():
    tree = SumTree(5)
    tree[1:4] = 2
    tree[0] = 0.5
    assert (tree[0], tree.find(0.5), len(tree)) == (0.5, 1, 5)
    assert pickle.loads(pickle.dumps(tree))[:].tolist() == [0.5, 2, 2, 2, 0]


@pytest.mark.parametrize(
    ("indices", "values", "error"),
    [
        ([0, 4], [1, 1], IndexError),
        ([0, -1], [1, 1], IndexError),
        ([0, 1], [5, -1], ValueError),
        ([0, 1], [5, np.nan], ValueError),
        ([0, 1], [5, 1e308], ValueError),
        ([0, 1], [1, 2, 3], ValueError),
        ([0.5], [1], TypeError),
        ([0], ["a"], TypeError),
    ],
)
def test_a_bad_write_changes_nothing(indices, values, error):
    tree = SumTree(4)
    tree[0] = 2
    with pytest.raises(error):
        tree[indices] = values
    assert tree.total == 2


def test_bad_searches_and_capacities():
    tree = SumTree(4)
    with pytest.raises(ValueError, match="total is 0"):
        tree.find([0])
    tree[0] = 1
    for bad in (-1, 2, np.nan):
        with pytest.raises(ValueError, match="prefix_sums"):
            tree.find([bad])
    for bad in (0, 2**40):
        with pytest.raises(ValueError, match="capacity"):
            SumTree(bad)
