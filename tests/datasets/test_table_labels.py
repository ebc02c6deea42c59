"""A table's actions keep their meaning beside another table's."""

import pickle

import numpy as np
import pytest
from shop_tables import buffer_with, read, shops
from stable_baselines3 import DQN

from sb3_per import PlaceholderEnv, PrioritizedDQN, PrioritizedReplayBuffer, SumTreeReplayBuffer, estimate_return


def model_for(log, cls=PrioritizedDQN):
    env = PlaceholderEnv(log.observation_space, log.action_space)
    return cls("MlpPolicy", env, buffer_size=200, replay_buffer_class=PrioritizedReplayBuffer)


def with_orders(*orders):
    return shops().assign(order=np.resize(np.repeat(orders, 4), 48))


def newest_actions(buffer):
    """Those of the last shop, whose last row is no step."""
    return list(buffer.episodes())[-1].actions


def saved_buffer(log, folder):
    buffer_with(log).save(folder / "buffer.sb3per")
    return SumTreeReplayBuffer.load(folder / "buffer.sb3per")


def saved_model(log, folder, cls=PrioritizedDQN):
    model_for(log, cls).save(folder / "model")
    return cls.load(folder / "model").replay_buffer


BUFFERS = {
    "new": lambda log, folder: buffer_with(log),
    "pickled": lambda log, folder: pickle.loads(pickle.dumps(buffer_with(log))),
    "saved": saved_buffer,
    "of our model": saved_model,
    "of a stock model": lambda log, folder: saved_model(log, folder, DQN),
}


@pytest.mark.parametrize("make_buffer", BUFFERS.values(), ids=BUFFERS)
def test_a_later_table_may_lack_actions_but_not_add_any(make_buffer, tmp_path):
    buffer = make_buffer(read(shops()), tmp_path)
    size = buffer.size()
    with pytest.raises(ValueError, match=r"\['all', 'few', 'many'\].*knows only \['few', 'many', 'none'\]"):
        buffer.add_from(read(with_orders("few", "many", "all")))
    assert buffer.size() == size
    buffer.add_from(read(with_orders(" NONE", "Many")))
    assert newest_actions(buffer).ravel().tolist() == np.resize([2, 1], 11).tolist()


@pytest.mark.parametrize("known", [[0, 1, 2], [10, 20, 30]])
def test_whole_numbers_are_labels_too(known):
    buffer = buffer_with(read(with_orders(*known)))
    buffer.add_from(read(with_orders(known[2], known[0])))
    assert newest_actions(buffer).ravel().tolist() == np.resize([2, 0], 11).tolist()
    with pytest.raises(ValueError, match="knows only"):
        buffer.add_from(read(with_orders(*known[:2], 7)))


def test_each_of_several_decisions_has_its_own_labels():
    buffer = buffer_with(read(shops().assign(door=["open", "shut"] * 24), actions=["order", "door"]))
    buffer.add_from(read(with_orders("none", "few").assign(door="shut"), actions=["order", "door"]))
    assert newest_actions(buffer).tolist() == np.resize([2, 1, 0, 1], (11, 2)).tolist()
    with pytest.raises(ValueError, match="knows only"):
        buffer.add_from(read(shops()))


def test_with_a_given_space_the_values_are_taken_as_they_are():
    log = read(with_orders(1, 2, 3))
    buffer = buffer_with(log)
    buffer.add_from(read(with_orders(2, 1), action_space=log.action_space))
    assert newest_actions(buffer).ravel().tolist() == np.resize([2, 1], 11).tolist()


def test_a_buffer_of_other_labels_is_refused(tmp_path):
    model = model_for(read(shops()))
    other = buffer_with(read(with_orders("few", "many", "all")))
    other.save(tmp_path / "other.sb3per")
    with pytest.raises(ValueError, match=r"stand for \['all', 'few', 'many'\]"):
        model.replay_buffer.add_from(other)
    with pytest.raises(ValueError, match=r"stand for \['all', 'few', 'many'\]"):
        model.load_replay_buffer(tmp_path / "other.sb3per")
    model.replay_buffer.add_from(buffer_with(read(with_orders("FEW", "many", "none"))))
    assert model.replay_buffer.size() == 44


def test_a_model_is_not_judged_on_a_table_of_other_labels():
    with pytest.raises(ValueError, match="knows only"):
        estimate_return(model_for(read(shops())), read(with_orders("few", "many", "all")))
