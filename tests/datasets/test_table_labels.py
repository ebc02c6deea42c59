"""A table's actions keep their meaning beside another table's."""

import pickle

import numpy as np
import pytest
from gymnasium import spaces
from shop_tables import buffer_with, read, shops
from stable_baselines3 import DQN

from sb3_per import (
    PlaceholderEnv,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    SumTreeReplayBuffer,
    estimate_return,
    learn_offline,
)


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


def with_a_plain_buffer_loaded(log, folder):
    model = model_for(log)
    PrioritizedReplayBuffer(200, log.observation_space, spaces.Discrete(3), "cpu").save(folder / "plain.sb3per")
    model.load_replay_buffer(folder / "plain.sb3per")
    return model.replay_buffer


BUFFERS = {
    "new": lambda log, folder: buffer_with(log),
    "pickled": lambda log, folder: pickle.loads(pickle.dumps(buffer_with(log))),
    "saved": saved_buffer,
    "of our model": saved_model,
    "of a stock model": lambda log, folder: saved_model(log, folder, DQN),
    "loaded without labels": with_a_plain_buffer_loaded,
}


@pytest.mark.parametrize("make_buffer", BUFFERS.values(), ids=BUFFERS)
def test_a_later_table_is_numbered_by_the_buffers_space(make_buffer, tmp_path):
    buffer = make_buffer(read(shops()), tmp_path)
    size = buffer.size()
    later = with_orders(" NONE", "Many")
    for table in (later, with_orders("few", "many", "all")):
        with pytest.raises(ValueError, match=r"needed as \['few', 'many', 'none'\].*action_space=model.action_space"):
            buffer.add_from(read(table))
    assert buffer.size() == size
    buffer.add_from(read(later, action_space=buffer.action_space))
    assert newest_actions(buffer).ravel().tolist() == np.resize([2, 1], 11).tolist()


@pytest.mark.parametrize("known", [[0, 1, 2], [1, 2, 3], ["0", "10", "half", "low", "max", "none"]])
def test_labels_may_look_like_numbers(known):
    space = read(with_orders(*known)).action_space
    later = read(with_orders(int(known[1]), int(known[0])), action_space=space)
    assert later["actions"][:4].tolist() == [1, 0, 1, 0]
    assert later.action_labels == known
    with pytest.raises(ValueError, match=r"in row 4, the column 'order' has 7, but action_space= has only the labels"):
        read(with_orders(int(known[0]), 7), action_space=space)


def test_a_table_whose_numbers_agree_needs_no_space():
    buffer = buffer_with(read(shops()))
    buffer.add_from(read(with_orders("MANY", "few")))
    assert newest_actions(buffer).ravel().tolist() == np.resize([1, 0], 11).tolist()


def test_each_of_several_decisions_has_its_own_labels():
    buffer = buffer_with(read(shops().assign(door=["open", "shut"] * 24), actions=["order", "door"]))
    later = with_orders("none", "few").assign(door="shut")
    buffer.add_from(read(later, actions=["order", "door"], action_space=buffer.action_space))
    assert newest_actions(buffer).tolist() == np.resize([2, 1, 0, 1], (11, 2)).tolist()
    with pytest.raises(ValueError, match="same columns"):
        buffer.add_from(read(shops()))
    with pytest.raises(ValueError, match="has 2 numbers, but 'order' gives 1"):
        read(later, action_space=buffer.action_space)


def test_masks_may_have_actions_that_a_later_table_lacks():
    later = with_orders("none", "many").assign(few=False, many=True, none=True)
    log = read(later, action_mask=["few", "many", "none"], action_space=read(shops()).action_space)
    assert (log["actions"][0], log["action_mask"][0].tolist()) == (2, [False, True, True])


@pytest.mark.parametrize("change", [lambda log: log.copy(), lambda log: log | {"rewards": log["rewards"] / 10}])
def test_a_changed_copy_of_a_log_keeps_its_labels(change):
    log = read(with_orders("none", "many"))
    rewards = log["rewards"]
    with pytest.raises(ValueError, match="needed as"):
        buffer_with(read(shops())).add_from(change(log))
    assert log["rewards"] is rewards


def test_a_change_to_the_list_of_labels_changes_no_space():
    log = read(shops())
    log.action_labels.reverse()
    assert log.action_labels == ["few", "many", "none"]


def test_a_buffer_of_other_labels_is_refused(tmp_path):
    model = model_for(read(shops()))
    other = buffer_with(read(with_orders("few", "many", "all")))
    other.save(tmp_path / "other.sb3per")
    message = r"numbered as \['all', 'few', 'many'\]"
    with pytest.raises(ValueError, match=message):
        model.replay_buffer.add_from(other)
    with pytest.raises(ValueError, match=message):
        model.load_replay_buffer(tmp_path / "other.sb3per")
    model.replay_buffer.add_from(buffer_with(read(with_orders("FEW", "many", "none"))))
    assert model.replay_buffer.size() == 44
    model.replay_buffer = other
    with pytest.raises(ValueError, match=message):
        learn_offline(model, 1)


def test_a_model_is_not_judged_on_a_table_of_other_labels():
    with pytest.raises(ValueError, match="needed as"):
        estimate_return(model_for(read(shops())), read(with_orders("few", "many", "all")))


@pytest.mark.parametrize("space", [3, "Discrete(3)", ["few", "many", "none"]])
def test_what_is_no_space_is_refused_as_such(space):
    with pytest.raises(TypeError, match="action_space must be a Box, Discrete"):
        read(shops(), action_space=space)
