"""Our loop tells callbacks and subclasses what SB3's does."""

import numpy as np
import pytest
from models import exploring
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per import DQfD, PrioritizedDQN, SumTreeReplayBuffer


class Diary(BaseCallback):
    def __init__(self, stop_at):
        super().__init__()
        self.entries = []
        self.stop_at = stop_at

    def write(self, event):
        model = self.model
        objects = {"self": model, "env": model.env, "callback": self, "replay_buffer": model.replay_buffer}
        seen = {name: value is objects[name] if name in objects else value for name, value in self.locals.items()}
        seen["infos"] = [sorted(info) for info in seen.get("infos", ())]  # they hold the time
        counts = model.num_timesteps, model._n_updates, model._n_calls, model._episode_num, model.exploration_rate
        self.entries.append((event, seen, counts, model.policy.training, self.globals["__name__"]))
        return model.num_timesteps != self.stop_at

    def _on_training_start(self):
        self.write("training start")

    def _on_rollout_start(self):
        self.write("rollout start")

    def _on_step(self):
        self.locals["rewards"] += 1  # which must reach the buffer
        return self.write("step")

    def _on_rollout_end(self):
        self.write("rollout end")

    def _on_training_end(self):
        self.write("training end")


@pytest.mark.parametrize(
    ("n_envs", "settings", "stop_at"),
    [(1, {}, None), (3, {"gradient_steps": -1}, None), (1, {"train_freq": (2, "episode")}, None), (2, {}, 46)],
)
def test_callbacks_see_what_they_see_under_sb3(n_envs, settings, stop_at):
    def diary(cls):
        env = make_vec_env("CartPole-v1", n_envs)
        model = exploring(env, cls, replay_buffer_class=SumTreeReplayBuffer, exploration_fraction=0.5, **settings)
        callback = Diary(stop_at)
        model.learn(90, callback, log_interval=2)
        return callback.entries, model.replay_buffer.rewards[:40]

    np.testing.assert_equal(diary(PrioritizedDQN), diary(DQN))


METHODS = ["learn", "collect_rollouts", "_sample_action", "_store_transition", "_on_step", "predict"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("place", ["subclass", "mixin of DQN", "mixin of its base", "patch"])
def test_an_override_is_heard_wherever_it_stands(method, place, monkeypatch):
    calls = []
    owner = {"subclass": PrioritizedDQN, "mixin of DQN": DQN}.get(place, OffPolicyAlgorithm)
    if method in ("_on_step", "predict") and owner is OffPolicyAlgorithm:
        owner = DQN  # whose own do not call their base's
    original = getattr(owner, method)

    def override(self, *args, **kwargs):
        calls.append(method)
        return original(self, *args, **kwargs)

    if place == "patch":
        monkeypatch.setattr(owner, method, override)
        cls = PrioritizedDQN
    else:
        cls = type("Own", (owner,), {method: override})
        cls = cls if place == "subclass" else type("Both", (PrioritizedDQN, cls), {})
    exploring(cls=cls).learn(40)
    assert len(calls) == {"learn": 1, "collect_rollouts": 10, "predict": 20}.get(method, 40)


@pytest.mark.parametrize(("n_envs", "train_freq"), [(1, 0), (2, (1, "episode"))])
def test_a_rollout_that_makes_no_sense_is_refused_as_in_sb3(n_envs, train_freq):
    with pytest.raises(AssertionError, match="one"):
        exploring(make_vec_env("CartPole-v1", n_envs), train_freq=train_freq).learn(8)


@pytest.mark.parametrize(
    ("name", "value"), [("double_q", False), ("margin", 0), ("n_step_weight", 0), ("l2_weight", 1)]
)
def test_an_assigned_option_has_its_effect_at_once(name, value):
    def trained(**settings):
        model = exploring(cls=DQfD, learning_rate=0.01, **settings)
        model.replay_buffer.add_from(exploring().learn(20).replay_buffer, stream="demonstrations")
        return model

    given = trained(**{name: value})
    assigned = trained()
    unchanged = trained()
    setattr(assigned, name, value)
    first, second, third = (model.pretrain(30).policy.parameters_to_vector() for model in (given, assigned, unchanged))
    assert np.array_equal(first, second)
    assert not np.array_equal(first, third)
