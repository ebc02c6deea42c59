import copy
import signal
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import IN_PROCESSES, Every, atari, everything, flat, make, rollout
from sb3_contrib import TQC
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecNormalize
from telltale import Tagged, assert_exact, model_of, wait_for

from sb3_per import (
    AtomicCheckpointCallback,
    DQfD,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    Rainbow,
    learn_with_actors,
    load_checkpoint,
)
from sb3_per._actors.orders import OrderWriter
from sb3_per._cli.main import main

BOX = spaces.Box(-2, 2, (1,))


def test_pieces_continue_their_own_actors():
    buffer = make(n_steps=9, gamma=1)
    for start, actor in ((0, 0), (2, 9999), (2, 0), (4, 9999), (6, 1)):
        buffer.add_rollout(*rollout(2, start, 1), actor=actor)
    assert flat(everything(copy.deepcopy(buffer)).rewards) == [4, 3, 4, 3, 2, 1, 2, 1, 2, 1]
    for actor in (-1, 10_000, 1.5):
        with pytest.raises((ValueError, TypeError), match="actor"):
            buffer.add_rollout(*rollout(2), actor=actor)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_updates_and_callbacks_are_those_of_learn(n_envs, tmp_path):
    def trained(learn):
        events = []
        model = model_of(env=make_vec_env(Tagged, n_envs), train_freq=5, gradient_steps=2, tensorboard_log=tmp_path)
        watching = Every(lambda step: events.append((step, model._n_updates, model._n_calls, model.exploration_rate)))
        for name in ("training_start", "rollout_start", "rollout_end", "training_end"):
            setattr(watching, f"_on_{name}", lambda name=name: events.append(name))
        learn(model, 300, callback=watching, progress_bar=True)
        assert {"infos", "dones", "rewards", "total_timesteps", "log_interval", "callback"} <= watching.locals.keys()
        return model, events

    def wide_or_plain(actor):
        return make_vec_env(lambda: Tagged(actor), 2, **IN_PROCESSES) if actor else Tagged()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rich is experimental")
        model, events = trained(
            lambda model, *args, **more: learn_with_actors(
                model, wide_or_plain, *args, n_actors=2, chunk_steps=4, **more
            )
        )
        assert events == trained(PrioritizedDQN.learn)[1]
    assert_exact(model)
    assert (len(model.ep_info_buffer) > 30, model.env.envs[0].total_steps) == (True, 0)
    (log,) = tmp_path.glob("DQN_1/events*")
    assert all(
        name in log.read_bytes() for name in (b"steps_per_second", b"weight_age", b"learner_waiting", b"restarts")
    )


def test_first_errors_new_weights_and_the_ladder():
    model = model_of(
        env=gym.make("CartPole-v1"),
        learning_starts=0,
        gradient_steps=0,
        n_steps=1,
        replay_buffer_kwargs={"streams": ["a", "b"]},
    )

    def make_env(actor):
        class Routed(gym.Wrapper):
            def step(self, action):
                return *self.env.step(action)[:4], {"replay_stream": "ab"[actor]}

        return Routed(gym.make("CartPole-v1"))

    def until_both_have_played(step):
        if min(model.replay_buffer.stats().get(f"stored/{name}", 0) for name in "ab") >= 300:
            model._total_timesteps = step

    learn_with_actors(model, make_env, 10**6, n_actors=2, epsilon_ladder=True, callback=Every(until_both_have_played))
    for name, rate in (("a", 0.4), ("b", 0.4**8)):
        batch = everything(model.replay_buffer, name)
        assert model.replay_buffer.get_priorities(batch.indices) == pytest.approx(
            np.abs(model._first_errors(batch)), abs=1e-4
        )
        explored = model.q_net(batch.observations).argmax(1) != batch.actions[:, 0]
        assert explored.float().mean() == pytest.approx(rate / 2, abs=0.07 if name == "a" else 0.01)


def test_actors_follow_the_weights_which_travel_only_when_changed(monkeypatch):
    sent, weights = [], OrderWriter.weights

    def prefer(step):
        model.q_net.q_net[-1].bias.data[:] = th.eye(3)[int(step > 100)] * 1e14

    monkeypatch.setattr(OrderWriter, "weights", lambda self: sent.append(model.num_timesteps) or weights(self))
    model = model_of(learning_starts=50, exploration_initial_eps=0, exploration_final_eps=0, learning_rate=0)
    learn_with_actors(model, Tagged, 200, n_actors=1, chunk_steps=10, callback=Every(prefer))
    actions = flat(everything(model.replay_buffer).actions)
    assert (len(set(actions[:50])), set(actions[90:100]), set(actions[140:])) == (3, {0}, {1})
    assert sum(step < 50 for step in sent) == 1


def test_without_the_ratio_the_learner_does_not_wait(tmp_path):
    """The env stands still until the learner has taken more gradient steps than the ratio would allow."""
    model, callback = model_of(target_update_interval=8, train_freq=4, gradient_steps=2), Every(lambda step: True)
    callback._on_rollout_end = lambda: model._n_updates > 100 and (tmp_path / "go").touch()

    def make_env(actor):
        return Tagged(fault=lambda env: wait_for(tmp_path / "go"), at=70)

    learn_with_actors(model, make_env, 100, n_actors=1, chunk_steps=10, keep_update_ratio=False, callback=callback)
    assert_exact(model)
    assert model._n_updates > 100 * 2 // 4
    assert model._n_calls == 30 + model._n_updates * 2


@pytest.mark.parametrize("cls", [SAC, TD3, TQC, DQN])
def test_stock_algorithms_with_vec_normalize(cls):
    def make_env(actor=0):
        return make_vec_env(lambda: Tagged(actor, actions=None if cls is DQN else BOX), 2)

    more = {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))} if cls is TD3 else {}
    more |= {"replay_buffer_class": PrioritizedReplayBuffer, "replay_buffer_kwargs": {"n_steps": 2}}
    model = model_of(cls, VecNormalize(make_env(), gamma=0.5), **more)
    evaluation = EvalCallback(VecNormalize(make_env()), eval_freq=50, verbose=0)
    learn_with_actors(model, make_env, 140, n_actors=1, chunk_steps=7, callback=[evaluation])
    assert_exact(model)
    assert (model.env.obs_rms.mean[3], evaluation.last_mean_reward > 0) == (pytest.approx(3, abs=0.1), True)
    assert model.env.ret_rms.mean == pytest.approx(np.mean([0, 1, 2.5, 4.25, 6.125, 8.0625, 10.03125]), abs=0.01)
    assert len(set(model.replay_buffer.get_priorities(np.arange(140)))) > 10


@pytest.mark.filterwarnings("ignore:DQfD is learning without")
@pytest.mark.parametrize("cls", [Rainbow, DQfD])
def test_masks_and_hindsight(cls):
    def make_env(actor=0):
        class Masked(BitFlippingEnv):
            def action_masks(self):
                return np.arange(4) != self.current_step % 4

            def step(self, action):
                assert self.action_masks()[action]
                return *super().step(action)[:4], {"cost": 7}

            def compute_reward(self, achieved, desired, infos):
                return super().compute_reward(achieved, desired, infos) - (
                    0 if infos is None else [one["cost"] for one in infos]
                )

        return Masked(4)

    replay = {
        "replay_buffer_class": "hindsight",
        "replay_buffer_kwargs": {"copy_info_dict": True, "prioritization": "rank"},
    }
    model = cls(
        "MultiInputPolicy",
        make_env(),
        action_masking=True,
        n_steps=2,
        learning_starts=20,
        device="cpu",
        **replay,
        **({"v_min": -99} if cls is Rainbow else {}),
    )
    batch = learn_with_actors(model, make_env, 100, n_actors=1, chunk_steps=10).replay_buffer.sample(99)
    assert (batch.rewards[batch.extras["is_relabelled"]] <= -7).all()
    assert not batch.extras["next_action_mask"].all()


def test_atari_frames_travel_packed_and_arrive_whole():
    model = PrioritizedDQN("CnnPolicy", atari(), buffer_size=999, learning_starts=999, device="cpu")
    batch = everything(learn_with_actors(model, lambda actor: atari(), 200, n_actors=1).replay_buffer)
    assert batch.observations[1:].equal(batch.next_observations[:-1])
    assert batch.observations[:, 1:].equal(batch.next_observations[:, :-1])
    assert model.logger.name_to_value["actors/bytes_per_step"] < 1000


def test_ctrl_c_saves_and_the_run_resumes_with_other_actors_and_seeds(tmp_path):
    interrupt = Every(lambda step: signal.raise_signal(signal.SIGINT) if step == 33 else None)
    with pytest.raises(KeyboardInterrupt):
        learn_with_actors(
            model_of(), Tagged, 999, n_actors=1, callback=[AtomicCheckpointCallback(999, tmp_path), interrupt]
        )
    model = load_checkpoint(tmp_path, Tagged())
    assert model.num_timesteps == 32
    for _ in range(2):
        learn_with_actors(model, Tagged, 60, n_actors=2, chunk_steps=6, reset_num_timesteps=False)
    assert len(set(assert_exact(model)[:, 1])) >= 3
    assert model.learn(8, reset_num_timesteps=False).replay_buffer.n_transitions == 160


@pytest.mark.slow
def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = ["train", "--run-dir", "run", "--eval-freq", "50", "--hyperparams", "normalize:True", "frame_stack:1"]
    assert main([*flags, "--actors", "2", "-n", "100"]) == main([*flags, "--actors", "1", "-n", "150"]) == 0
    assert "Resuming at step 100 with 100 transitions" in capsys.readouterr().out
    assert np.load("run/evaluations.npz")["timesteps"].tolist() == [50, 100, 150]
    assert main(["train", "--ray", "auto"]) == main(["train", "--actors", "1", "--ray-options", "num_cpus:1"]) == 1
    assert "--ray-options needs --ray" in capsys.readouterr().err
    episodes, model = load_results("run"), PrioritizedDQN.load(next(tmp_path.glob("run/CartPole*.zip")))
    assert episodes["l"].tolist() == [one["l"] for one in model.ep_info_buffer] != []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_actors": 0}, "n_actors"),
        ({"chunk_steps": 0}, "chunk_steps"),
        ({"backend": "threads"}, "backend"),
        ({"ray_options": {}}, "backend='ray'"),
        ({"backend": "ray"}, r"call ray\.init"),
        ({"make_env": Tagged()}, "make_env must be a function"),
        ({"make_env": lambda actor: VecNormalize(make_vec_env(Tagged))}, "no VecNormalize"),
        ({"model": lambda: DQN("MlpPolicy", Tagged(), buffer_size=9)}, "one of sb3-per's buffers"),
        (
            {
                "model": lambda: model_of(SAC, Tagged(actions=BOX), replay_buffer_class=PrioritizedReplayBuffer),
                "epsilon_ladder": True,
            },
            "epsilon-greedy",
        ),
    ],
)
def test_bad_arguments(options, message):
    arguments = {
        "make_env": Tagged,
        "total_timesteps": 9,
        "n_actors": 1,
        **options,
        "model": options.get("model", model_of)(),
    }
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        learn_with_actors(**arguments)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r'pip install ".\[ray\]"'):
        learn_with_actors(model_of(), Tagged, 9, n_actors=1, backend="ray")
