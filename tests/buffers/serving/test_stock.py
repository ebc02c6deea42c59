"""SB3's and sb3-contrib's own algorithms, with nothing changed but replay_buffer_class."""

import copy
import gc
import json
import pickle
import sys
import weakref
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3
import torch as th
from gymnasium import spaces
from helpers import Noise, Shielded, assert_same, atari, everything, flat, record_batches, stuck
from models import all_bits, build, priorities
from rl_zoo3.callbacks import ParallelTrainCallback
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecFrameStack
from torch.nn import functional

from sb3_per import (
    AtomicCheckpointCallback,
    FrameStackReplayBuffer,
    MultiStepReplayBuffer,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    PrioritizedReplayCallback,
    SumTreeReplayBuffer,
    learn_with_actors,
    load_checkpoint,
)

ALGORITHMS = [DQN, QRDQN, SAC, TD3, DDPG, TQC, CrossQ]
BATCH = 12  # no power of two, so that a change in rounding shows


def model_of(cls, replay=None, is_dict=False, n_envs=1, env=None, **settings):
    vector = spaces.Box(-1, 1, (3,))
    actions = spaces.Discrete(3) if issubclass(cls, (DQN, QRDQN)) else spaces.Box(-1, 1, (2,))
    env = env or make_vec_env(lambda: Noise(spaces.Dict(a=vector) if is_dict else vector, actions), n_envs)
    defaults = {"train_freq": 2, "batch_size": BATCH, "policy_kwargs": {"net_arch": [8]}}
    return build(env, cls, replay=replay, **defaults | {"replay_buffer_class": PrioritizedReplayBuffer} | settings)


class Rewarding(PrioritizedReplayBuffer):
    def sample(self, batch_size, env=None):
        return super().sample(batch_size, env)._replace(rewards=th.ones(batch_size, 1))


class Hook(BaseCallback):
    def __init__(self, event, action):
        super().__init__()
        setattr(self, f"_on_{event}", lambda: self.model.num_timesteps <= 30 or action() or True)

    def _on_step(self):
        return True


@pytest.mark.parametrize("cls", ALGORITHMS)
def test_weights_of_one_are_bit_identical_to_stock(cls):
    class TakesErrors(SumTreeReplayBuffer):
        def update_priorities(self, indices, errors):
            given.append(errors)

    def trained(buffer_class):
        settings = {"is_dict": cls is not CrossQ, "n_envs": 2, "gradient_steps": 3, "n_steps": 3}
        model = model_of(cls, replay_buffer_class=buffer_class, **settings).learn(60)
        return model.policy.state_dict(), model._n_updates

    given = []
    assert_same(trained(TakesErrors), trained(SumTreeReplayBuffer))
    assert [(type(errors), errors.shape) for errors in given] == [(th.Tensor, (BATCH,))] * 30


def quantile_loss_by_row(current, target, sum_over_quantiles):
    errors = target[..., None, :] - current[..., None]
    levels = (th.arange(current.shape[-1])[:, None] + 0.5) / current.shape[-1]
    losses = (levels - (errors < 0).float()).abs() * functional.huber_loss(errors, errors * 0, reduction="none")
    return (losses.sum(-2) if sum_over_quantiles else losses).flatten(1).mean(1)


@pytest.mark.parametrize(
    ("cls", "prioritization"),
    [(cls, "proportional") for cls in ALGORITHMS] + [(cls, "lap") for cls in (DQN, SAC, TD3, CrossQ)],
)
def test_against_a_weighted_mean_written_by_hand(cls, prioritization, monkeypatch):
    """The reference patches the stock module's loss, and weights each row's value, not its gradient."""
    replay = {"prioritization": prioritization, "epsilon": 0.3, "alpha": 1, "beta": 1, "n_steps": 2, "gamma": 0.99}
    ours = model_of(cls, replay, n_envs=2, gradient_steps=3).learn(60)
    reference = model_of(cls, replay, n_envs=2, gradient_steps=3)
    buffer = reference.replay_buffer
    errors = {}
    batches = record_batches(buffer)

    def weighted(current, target, sum_over_quantiles=None):
        if sum_over_quantiles is not None:
            rows = quantile_loss_by_row(current, target, sum_over_quantiles)
            error = current.mean(-1) - target.mean(-1)
        else:
            error = current - target
            threshold = 0.3 if prioritization == "lap" else 1
            is_huber = cls is DQN or prioritization == "lap"
            rows = functional.huber_loss(current, target, reduction="none", delta=threshold) if is_huber else error**2
        errors.setdefault(len(batches), []).append(error.detach().reshape(BATCH, -1))
        buffer.update_priorities(batches[-1].indices, th.cat(errors[len(batches)], 1).abs().max(1).values)
        return (rows.flatten() * batches[-1].weights.flatten()).mean()

    if cls in (QRDQN, TQC):
        monkeypatch.setattr(sys.modules[cls.__module__], "quantile_huber_loss", weighted)
    else:
        monkeypatch.setattr(functional, "smooth_l1_loss" if cls is DQN else "mse_loss", weighted)
    reference.learn(60)

    assert len(batches) == 30
    assert min(batch.weights.min() for batch in batches) < 0.5
    for one, other in zip(ours.policy.parameters(), reference.policy.parameters(), strict=True):
        th.testing.assert_close(one, other, rtol=1e-3, atol=1e-4)
        th.testing.assert_close(one.grad, other.grad, rtol=1e-3, atol=1e-4)
    priorities = ours.replay_buffer.get_priorities(np.arange(60))
    assert priorities == pytest.approx(buffer.get_priorities(np.arange(60)), abs=1e-3)
    assert priorities.max() > 1.5  # beyond where a Huber loss's gradient is clipped
    if cls not in (QRDQN, TQC):
        name = "train/loss" if cls is DQN else "train/critic_loss"
        assert ours.logger.name_to_value[name] == pytest.approx(reference.logger.name_to_value[name], rel=1e-3)


class Forever(gym.Env):
    """A reward of 1 at every step, so with a gamma of 0.5 each value is 2."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), 1.0, False, False, {}


def test_n_step_returns_have_the_models_gamma():
    settings = {"gamma": 0.5, "learning_rate": 0.03, "target_update_interval": 40, "train_freq": 1}
    model = build(Forever(), DQN, replay_buffer_class=MultiStepReplayBuffer, policy_kwargs={"net_arch": []}, **settings)
    assert model.learn(400).q_net(th.zeros(1, 1)).item() == pytest.approx(2, abs=0.05)


def test_the_buffer_has_the_settings_from_the_start_and_no_warning_denies_it():
    env = VecFrameStack(make_vec_env("CartPole-v1"), 3)
    buffer = build(env, DQN, replay_buffer_class=FrameStackReplayBuffer, n_steps=4, gamma=0.9).replay_buffer
    assert (buffer.n_steps, buffer.gamma, buffer._store.depths) == (4, 0.9, [3])


@pytest.mark.skipif(stable_baselines3.__version__ < "2.9", reason="older ones never warn")
def test_sb3s_warning_stays_for_other_buffers():
    with pytest.warns(UserWarning, match="`n_steps=3` is ignored") as heard:
        model_of(DQN, replay_buffer_class=ReplayBuffer, n_steps=3)
    assert heard[0].filename.endswith("off_policy_algorithm.py")


def test_a_second_buffer_of_a_subclass_keeps_its_own_settings():
    class WithSecond(DQN):
        def _setup_model(self):
            super()._setup_model()
            self.second = PrioritizedReplayBuffer(9, self.observation_space, self.action_space)

    assert model_of(WithSecond, n_steps=3).second.n_steps == 1


def test_schedules_move_and_every_log_has_the_buffers_figures(tmp_path):
    model = model_of(SAC)
    model.set_logger(configure(str(tmp_path), ["json"]))
    assert model.learn(80, log_interval=2).replay_buffer.beta == 1
    logs = [json.loads(line) for line in (tmp_path / "progress.json").read_text().splitlines()]
    assert len(logs) > 4
    assert [log["replay/n_transitions"] for log in logs] == [log["time/total_timesteps"] for log in logs]
    model.logger.close()


@pytest.mark.parametrize("event", ["training_start", "rollout_start", "step"])
@pytest.mark.parametrize("cls", [DQN, PrioritizedDQN])
def test_what_a_callback_assigns_holds_until_the_next_call(cls, event):
    model = model_of(cls, n_steps=3)
    assigning = Hook(event, None)
    setattr(assigning, f"_on_{event}", lambda: assigning.n_calls > 1 or setattr(model.replay_buffer, "n_steps", 5) or 1)
    assert model.learn(8, assigning).replay_buffer.n_steps == 5
    assert model.learn(8).replay_buffer.n_steps == 3


@pytest.mark.parametrize("resets", [True, False])
def test_a_reset_ends_open_episodes(resets):
    model = DQN("MlpPolicy", stuck(), gamma=0.5, n_steps=3, replay_buffer_class=PrioritizedReplayBuffer)
    model.learn(4).learn(4, reset_num_timesteps=resets)
    assert flat(model.replay_buffer.get([3]).discounts) == [0.5 if resets else 0.125]


def loaded(model, folder):
    model.save(folder / "model")
    model.save_replay_buffer(folder / "buffer")
    twin = type(model).load(folder / "model", model.env)
    twin.load_replay_buffer(folder / "buffer")
    return twin


def from_checkpoint(model, folder):
    model.learn(2, AtomicCheckpointCallback(99, folder), reset_num_timesteps=False)
    return load_checkpoint(folder, model.env)


def assigned(model, folder):
    model.replay_buffer = PrioritizedReplayBuffer(999, model.observation_space, model.action_space, "cpu")
    return model


def given_to_another(model, folder):
    other = model_of(type(model), n_steps=3, gamma=0.5, replay_buffer_class=None)
    other.replay_buffer = model.replay_buffer
    other.replay_buffer.gamma = 0.1
    return other


@pytest.mark.parametrize("change", [lambda model, _: model, loaded, from_checkpoint, assigned, given_to_another])
def test_it_holds_in_every_later_call(change, tmp_path):
    model = change(model_of(TD3, n_steps=3, gamma=0.5).learn(30), tmp_path)
    buffer = model.replay_buffer
    held = model.replay_buffer.n_transitions
    batches = record_batches(buffer)
    model.learn(60)
    assert (buffer.n_steps, buffer.gamma, buffer.beta) == (3, 0.5, 1)
    assert len(set(priorities(model)[held:])) > 30
    assert batches[-1].weights.min() < 0.9


def test_train_serves_a_buffer_that_has_seen_no_step():
    model = model_of(SAC, gamma=0.5).learn(20)
    model.replay_buffer = pickle.loads(pickle.dumps(model.replay_buffer))
    model.train(1, BATCH)
    assert (priorities(model) != 1).sum() > 5


def test_other_readers_batches_are_ordinary_and_change_nothing():
    def look():
        state = buffer._store.random.bit_generator.state
        batch = buffer.sample(BATCH)
        assert type(batch.rewards) is type(batch.weights) is th.Tensor
        functional.mse_loss(th.zeros(BATCH, 1, requires_grad=True), batch.rewards + batch.dones).backward()
        buffer._store.random.bit_generator.state = state

    expected = all_bits(model_of(DQN).learn(60))
    model = model_of(DQN)
    buffer = model.replay_buffer
    assert_same(all_bits(model.learn(60, Hook("step", look))), expected)


@pytest.mark.parametrize("buffer_class", [PrioritizedReplayBuffer, Rewarding])
def test_neither_keeps_the_other_alive(buffer_class):
    model = model_of(SAC, replay_buffer_class=buffer_class).learn(30)
    buffer = model.replay_buffer
    gone = weakref.ref(model)
    assert b"SAC" not in pickle.dumps(buffer)
    del model
    gc.collect()
    assert gone() is None
    assert type(buffer.sample(2).rewards) is th.Tensor
    gone = weakref.ref(buffer)
    del buffer
    assert gone() is None


def test_an_override_of_sample_may_replace_the_rewards():
    def trained(buffer_class, env):
        return model_of(DQN, replay_buffer_class=buffer_class, env=env).learn(60)

    def noise():
        return Noise(spaces.Box(-1, 1, (3,)))

    expected = trained(PrioritizedReplayBuffer, gym.wrappers.TransformReward(noise(), lambda _: 1.0))
    model = trained(Rewarding, noise())
    assert_same((model.policy.state_dict(), priorities(model)), (expected.policy.state_dict(), priorities(expected)))


def test_a_batch_without_indices_is_refused_where_it_needs_them():
    class SixFields(SumTreeReplayBuffer):
        def sample(self, *args, **kwargs):
            return ReplayBufferSamples(*super().sample(*args, **kwargs)[:6])

    assert model_of(DQN, replay_buffer_class=SixFields).learn(30)._n_updates == 5
    with pytest.raises(TypeError, match="no weights or indices"):
        model_of(DQN, {"prioritization": "rank"}, replay_buffer_class=SixFields).learn(30)


def test_an_error_of_nan_stops_training_with_the_network_intact():
    model = model_of(DQN).learn(30)
    weights = model.q_net.parameters_to_vector()
    next(model.q_net_target.parameters()).data[:] = np.nan
    with pytest.raises(ValueError, match=r"(?i)nan"):
        model.train(1, BATCH)
    assert_same(model.q_net.parameters_to_vector(), weights)


@pytest.mark.parametrize("with_actors", [False, True])
def test_a_shields_action_is_stored_in_place_of_the_models(with_actors, quick_actors):
    model = build(Shielded(), SAC, replay_buffer_class=PrioritizedReplayBuffer, policy_kwargs={"net_arch": [4]})
    if with_actors:
        learn_with_actors(model, lambda _: Shielded(), 24, n_actors=1, chunk_steps=6)
    else:
        model.learn(24)
    batch = everything(model.replay_buffer)
    assert flat(batch.actions) == pytest.approx(flat(batch.rewards / 2), abs=1e-6)
    assert batch.actions.max() == 0.25


def test_a_callback_may_set_it_for_an_actors_step(quick_actors):
    def take_over(variables, _):
        for info in variables["infos"]:
            info["replay_action"] = -2
        return True

    model = build(Shielded(), SAC, replay_buffer_class=PrioritizedReplayBuffer, policy_kwargs={"net_arch": [4]})
    learn_with_actors(model, lambda _: Shielded(), 12, n_actors=1, chunk_steps=6, callback=take_over)
    assert flat(everything(model.replay_buffer).actions) == [-1] * 12


def test_stock_dqn_on_pong_has_moving_priorities_and_stores_each_frame_once():
    settings = {"buffer_size": 600, "learning_starts": 560, "batch_size": 8, "n_steps": 3}
    model = build(atari(), DQN, replay_buffer_class=PrioritizedReplayBuffer, **settings).learn(600)
    assert len(set(priorities(model))) > 50
    assert model.replay_buffer.nbytes < 600 * 84 * 84 * 1.6


def test_other_models_and_saved_files_are_untouched(tmp_path):
    model = model_of(SAC)
    bystander = model_of(SAC, replay_buffer_class=None, learning_starts=99).learn(20)
    actions = {
        event: lambda event=event: model.save(tmp_path / event) for event in ("step", "rollout_start", "rollout_end")
    }
    hooks = [Hook(event, action) for event, action in [*actions.items(), ("step", lambda: bystander.train(1, 4))]]
    model.learn(40, hooks).save(tmp_path / "end")
    assert bystander._n_updates > 0
    for name in (*actions, "end"):
        with zipfile.ZipFile(tmp_path / f"{name}.zip") as archive:
            assert json.loads(archive.read("data")).keys() <= vars(bystander).keys()


@pytest.mark.parametrize("event", ["step", "rollout_start", "rollout_end", "train"])
def test_an_exception_leaves_nothing_behind(event):
    model = model_of(TD3).learn(4)
    names = set(vars(model))
    hook = model.critic.register_forward_hook(lambda *_: 1 / (event != "train") and None)
    with pytest.raises(ZeroDivisionError):
        model.learn(60, Hook(event, lambda: 1 / 0))
    assert set(vars(model)) == names
    hook.remove()
    held = model.replay_buffer.n_transitions
    assert len(set(priorities(model.learn(40))[held:])) > 10


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: PPO("MlpPolicy", "CartPole-v1", device="cpu"), "PPO"),
        (lambda: model_of(SAC, replay_buffer_class=None), "replay_buffer_class"),
        (lambda: model_of(SAC, {"gamma": 0.5}), "gamma"),
    ],
)
def test_the_callback_refuses_before_the_first_step(make_model, message):
    model = make_model()
    with pytest.raises((TypeError, ValueError), match=message):
        model.learn(40, PrioritizedReplayCallback())
    assert model.num_timesteps == 0


def test_another_gamma_for_the_buffer_is_refused_before_anything_is_stored():
    model = model_of(SAC, {"gamma": 0.5})
    with pytest.raises(ValueError, match="set it on the model alone"):
        model.learn(40)
    assert model.replay_buffer.n_transitions == 0


@pytest.mark.parametrize("cls", [QRDQN, TQC])
def test_lap_is_refused_for_quantiles(cls):
    model = model_of(cls, {"prioritization": "lap"})
    with pytest.raises(ValueError, match="quantiles"):
        model.learn(40)
    assert model._n_updates == 1


def test_the_callback_does_nothing_on_prioritized_dqn():
    states = [
        copy.copy(model_of(PrioritizedDQN).learn(60, one).policy.state_dict())
        for one in (PrioritizedReplayCallback(), None)
    ]
    assert_same(*states)


def test_the_zoos_parallel_training_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs").mkdir()  # where the Zoo's callback saves a model, on Windows
    model = model_of(SAC)
    with pytest.raises(TypeError, match="has been replaced"):
        model.learn(60, ParallelTrainCallback())
    assert model.replay_buffer.n_transitions == 0


@pytest.mark.parametrize(
    ("cls", "depth"), [(SumTreeReplayBuffer, 1), (SumTreeReplayBuffer, 3), (FrameStackReplayBuffer, 3)]
)
def test_it_finds_the_stack_depth(cls, depth):
    env = VecFrameStack(make_vec_env(lambda: Noise(spaces.Box(-1, 1, (400,)), spaces.Box(-1, 1, (1,)))), depth)
    model = SAC("MlpPolicy", env, buffer_size=300, learning_starts=999, replay_buffer_class=cls)
    assert model.learn(300).replay_buffer.nbytes < 300 * 1600 * 2
