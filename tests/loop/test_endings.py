"""However learn() ends, it leaves nothing behind, and a resume is exact."""

import contextlib
import signal
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Every, assert_same, everything
from models import all_bits, build
from stable_baselines3 import DQN, TD3
from stable_baselines3.common.callbacks import EvalCallback, EveryNTimesteps, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_per import (
    AtomicCheckpointCallback,
    CloningCallback,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    Resumable,
    learn_offline,
    load_checkpoint,
)

SIGNALS = (signal.SIGINT, signal.SIGTERM)


def model_of(cls=PrioritizedDQN, env="CartPole-v1", **settings):
    return build(env, cls, replay_buffer_class=PrioritizedReplayBuffer, batch_size=4, **settings)


class Counting(AtomicCheckpointCallback):
    n_saves = 0

    def _on_saved(self, folder, steps):
        self.n_saves += 1


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
@pytest.mark.parametrize("way", ["raises", "under an event", "no steps"])
def test_no_handler_or_stand_in_outlives_a_call(cls, way, tmp_path):
    model = model_of(cls)
    saving = Counting(999, tmp_path)
    handlers = [signal.getsignal(number) for number in SIGNALS]
    for _ in range(3):
        if way == "raises":
            with pytest.raises(ZeroDivisionError):
                model.learn(8, [saving, Every(lambda step: 1 / (step - 3))])
        else:
            model.learn(8 * (way != "no steps"), saving if way == "no steps" else EveryNTimesteps(2, saving))
        assert [signal.getsignal(number) for number in SIGNALS] == handlers
        assert not any(map(callable, (value for name, value in vars(model).items() if hasattr(DQN, name))))
    assert saving.n_saves == 3 * (way == "no steps")

    saving.n_saves = 0
    with pytest.raises(KeyboardInterrupt):
        model.learn(8, [saving, Every(lambda step: step != 3 or signal.raise_signal(signal.SIGINT))])
    assert saving.n_saves == 1


def test_a_call_that_fails_at_its_start_leaves_later_ones_alone(tmp_path):
    class Failing(Every):
        def _on_training_start(self):
            raise ZeroDivisionError

    model = model_of(DQN)
    with pytest.raises(ZeroDivisionError):
        model.learn(8, [AtomicCheckpointCallback(2, tmp_path / "run"), Failing(None)])
    model.save(tmp_path / "model")
    assert "collect_rollouts" not in vars(DQN.load(tmp_path / "model"))
    assert model.learn(8).num_timesteps == 8
    assert not list((tmp_path / "run").iterdir())


@pytest.mark.parametrize("uses_rollouts", [True, False])
@pytest.mark.parametrize(
    "make_callback", [lambda folder: AtomicCheckpointCallback(2, folder), lambda _: CloningCallback()]
)
def test_a_loop_of_a_subclasss_own_is_refused(make_callback, uses_rollouts, tmp_path):
    class OwnLoop(TD3):
        def learn(self, total_timesteps, callback):
            _, callback = self._setup_learn(total_timesteps, callback)
            callback.on_training_start(locals(), globals())
            if uses_rollouts:
                self.collect_rollouts(self.env, callback, self.train_freq, self.replay_buffer)
            callback.on_step()

    model = model_of(OwnLoop, "Pendulum-v1")
    with pytest.raises(TypeError, match=r"super\(\)\.learn\(\)"):
        model.learn(8, make_callback(tmp_path))
    assert model.num_timesteps == 0


def test_a_subclasss_own_rollout_is_called_and_saved_after(tmp_path):
    class OwnRollout(DQN):
        n_rollouts = 0

        def collect_rollouts(self, *args, **kwargs):
            self.n_rollouts += 1
            return super().collect_rollouts(*args, **kwargs)

    interrupt = Every(lambda step: step != 6 or signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        model_of(OwnRollout).learn(99, [AtomicCheckpointCallback(999, tmp_path), interrupt])
    model = load_checkpoint(tmp_path, gym.make("CartPole-v1"))
    assert (model.n_rollouts, model.num_timesteps, model.replay_buffer.n_transitions) == (2, 8, 8)


def cart_pole(wrapper=Resumable):
    return make_vec_env("CartPole-v1", seed=0, wrapper_class=wrapper)


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
def test_a_resume_in_the_online_phase_may_call_learn_offline_for_nothing(cls, tmp_path):
    def script(folder, stop=None):
        try:
            model = load_checkpoint(folder, cart_pole())
        except FileNotFoundError:
            model = model_of(cls, cart_pole())
            model.replay_buffer.add_from(build().learn(20).replay_buffer)
            model.set_random_seed(0)
        evaluation = EvalCallback(cart_pole(), eval_freq=8, n_eval_episodes=1, log_path=folder, verbose=0)
        callbacks = [evaluation, AtomicCheckpointCallback(99, folder), Every(lambda step: step != stop)]
        learn_offline(model, 8 - model.num_timesteps, callbacks, reset_num_timesteps=False)
        model.learn(40 - model.num_timesteps, callbacks, reset_num_timesteps=False)
        return all_bits(model), dict(np.load(folder / "evaluations.npz"))

    script(tmp_path / "stopped", 27)
    assert_same(script(tmp_path / "stopped"), script(tmp_path / "unbroken"))


@pytest.mark.parametrize("wrapper", [None, Resumable])
def test_an_offline_phase_after_an_online_one_resumes_exactly_with_a_keeping_stream(wrapper, tmp_path):
    def run(stop):
        replay = {"streams": {"agent": {}, "best": {"size": 99, "keep": "best"}}}
        model = model_of(env=cart_pole(wrapper), replay=replay).learn(40)
        callbacks = [AtomicCheckpointCallback(99, tmp_path / str(stop)), Every(lambda step: step != stop)]
        learn_offline(model, 8, callbacks, reset_num_timesteps=False)
        model = load_checkpoint(tmp_path / str(stop), cart_pole(wrapper)) if stop else model
        return all_bits(learn_offline(model, 48 - model.num_timesteps, reset_num_timesteps=False))

    assert_same(run(44), run(None))


class Numbered(gym.Env):
    """An observation is the episode's number and its step. Each has four."""

    observation_space = spaces.Box(0, 99, (2,))
    action_space = spaces.Discrete(2)
    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode = self.episode + 1
        self.age = 0
        return np.float32([self.episode, 0]), {}

    def step(self, action):
        self.age += 1
        return np.float32([self.episode, self.age]), 0.0, self.age == 4, False, {}


def assert_all_happened(model):
    batch = everything(model.replay_buffer)
    assert (batch.next_observations - batch.observations).tolist() == [[0, 1]] * len(batch.actions)
    return batch


@pytest.mark.parametrize("shortcuts", ["1", "0"])
@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_the_step_at_which_a_callback_stops_is_stored_by_the_next_call(policy, resets, shortcuts, monkeypatch):
    monkeypatch.setenv("SB3_PER_SHORTCUTS", shortcuts)
    model = model_of(env=Numbered(), policy=policy)
    for _ in range(4):
        model.learn(99, StopTrainingOnMaxEpisodes(1), reset_num_timesteps=resets)
    batch = assert_all_happened(model)
    assert [len(episode.rewards) for episode in model.replay_buffer.episodes()] == [4, 4, 4, 3]
    if policy == "MlpLstmPolicy":
        assert batch.extras["lstm_state"].flatten(1).any(1).tolist() == (batch.observations[:, 1] > 0).tolist()


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
@pytest.mark.parametrize("raises", [False, True])
def test_no_false_step_follows_a_stop(cls, raises):
    model = model_of(cls, Numbered())
    for stop in (4, 6, 7, 12, 16):
        with pytest.raises(ZeroDivisionError) if raises else contextlib.nullcontext():
            stopping = Every(lambda step, stop=stop: 1 / (step - stop) if raises else step != stop)
            model.learn(99, stopping, reset_num_timesteps=False)
    assert len(assert_all_happened(model).actions) == (15 if cls is PrioritizedDQN else 8)


def test_an_info_that_cannot_be_pickled_costs_only_exactness(tmp_path):
    class Locking(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            *step, infos = self.venv.step_wait()
            return *step, [{**info, "lock": threading.Lock()} for info in infos]

    model = model_of(env=Locking(cart_pole()))
    with pytest.warns(UserWarning, match="exact resume"):
        model.learn(99, [AtomicCheckpointCallback(999, tmp_path), Every(lambda step: step != 7)])
    resumed = load_checkpoint(tmp_path, Locking(cart_pole()))
    assert (resumed.num_timesteps, resumed.replay_buffer.n_transitions) == (6, 6)
    assert resumed.learn(8, reset_num_timesteps=False).replay_buffer.n_transitions == 14


def test_a_callback_that_never_began_may_be_ended(tmp_path):
    """RL Zoo does that after an error, which a second one would hide."""
    for callback in (AtomicCheckpointCallback(9, tmp_path), CloningCallback()):
        callback.on_training_end()
    assert not list(tmp_path.iterdir())
