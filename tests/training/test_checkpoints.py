import os
import signal
import time

import gymnasium as gym
import pytest
from helpers import assert_same, everything, posix_only, python
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per import (
    AtomicCheckpointCallback,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    PrioritizedReplayCallback,
    load_checkpoint,
)


class Every(BaseCallback):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def _on_step(self):
        return self.action(self.num_timesteps) is not False


def dqn(env="CartPole-v1", **settings):
    return PrioritizedDQN(
        "MlpPolicy", env, learning_starts=20, exploration_fraction=1, seed=0, device="cpu", **settings
    )


def test_a_run_goes_on_with_its_steps_exploration_and_schedules(tmp_path):
    model = dqn(replay_buffer_kwargs={"alpha": lambda left: left})
    model.learn(400, [AtomicCheckpointCallback(40, tmp_path), Every(lambda step: step <= 200)])
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-000005-200-steps", "checkpoint-000006-200-steps"]
    resumed = load_checkpoint(tmp_path, gym.make("CartPole-v1"), "cpu")
    buffer = resumed.replay_buffer
    assert (resumed.num_timesteps, buffer.n_transitions, buffer.alpha) == (200, 200, 0.5)
    assert (resumed.exploration_rate, buffer.beta) == pytest.approx((0.525, 0.7))
    assert_same(
        (resumed.policy.state_dict(), buffer.sample(9)), (model.policy.state_dict(), model.replay_buffer.sample(9))
    )
    resumed.learn(400 - resumed.num_timesteps, reset_num_timesteps=False)
    assert (buffer.n_transitions, buffer.alpha, buffer.beta, resumed.exploration_rate) == pytest.approx(
        (400, 0, 1, 0.05)
    )


@pytest.mark.parametrize("wrapped", [True, False])
def test_stock_sac_with_vec_normalize_and_other_n_envs(tmp_path, wrapped):
    env = VecNormalize(make_vec_env("Pendulum-v1", 2))
    model = SAC("MlpPolicy", env, replay_buffer_class=PrioritizedReplayBuffer, batch_size=8, device="cpu")
    model.learn(110, [PrioritizedReplayCallback(), AtomicCheckpointCallback(20, tmp_path, keep=1)])
    fresh = make_vec_env("Pendulum-v1", 3)
    resumed = load_checkpoint(tmp_path, VecNormalize(fresh) if wrapped else fresh, "cpu")
    assert (type(resumed), len(os.listdir(tmp_path))) == (SAC, 1)
    assert_same(resumed.get_vec_normalize_env().obs_rms.var, env.obs_rms.var)
    assert_same(everything(resumed.replay_buffer), everything(model.replay_buffer))
    assert resumed.learn(9, PrioritizedReplayCallback(), reset_num_timesteps=False).replay_buffer.n_transitions == 119


@pytest.mark.parametrize("name", ["model.zip", "replay_buffer.sb3per"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, name):
    dqn().learn(60, AtomicCheckpointCallback(40, tmp_path))
    os.truncate(tmp_path / "checkpoint-000002-60-steps" / name, 100)
    with pytest.warns(UserWarning, match="older checkpoint"):
        assert load_checkpoint(tmp_path, gym.make("CartPole-v1")).num_timesteps == 40


def test_clear_errors(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        load_checkpoint(tmp_path, gym.make("CartPole-v1"))
    with pytest.raises(TypeError, match="replay_buffer_class"):
        DQN("MlpPolicy", "CartPole-v1").learn(4, AtomicCheckpointCallback(1, tmp_path))


@posix_only
@pytest.mark.parametrize("moment", ["env", "callback", "add", "target update", "train", "save"])
def test_ctrl_c_saves_a_matching_model_and_buffer_with_no_further_step(tmp_path, moment, monkeypatch):
    model, env_steps, handler = dqn(), [], signal.getsignal(signal.SIGINT)

    def interrupting(function, is_chosen, step):
        def wrapper(*args, **kwargs):
            if is_chosen and model.num_timesteps == step and not env_steps:
                env_steps.append(model.env.envs[0].total_steps)
                signal.raise_signal(signal.SIGINT)
            return function(*args, **kwargs)

        return wrapper

    for owner, name, label, step in (
        (model.env, "step_wait", "env", 41),
        (PrioritizedReplayBuffer, "add", "add", 41),
        (model.exploration_schedule.__class__, "__call__", "target update", 41),
        (PrioritizedReplayBuffer, "update_priorities", "train", 44),
        (PrioritizedDQN, "save", "save", 48),
    ):
        monkeypatch.setattr(owner, name, interrupting(getattr(owner, name), moment == label, step))
    callbacks = [Every(interrupting(bool, moment == "callback", 42)), AtomicCheckpointCallback(48, tmp_path)]
    with pytest.raises(KeyboardInterrupt):
        model.learn(1000, callbacks)
    assert (signal.getsignal(signal.SIGINT), [model.env.envs[0].total_steps]) == (handler, env_steps)
    resumed, steps = load_checkpoint(tmp_path, gym.make("CartPole-v1")), {"train": 44, "save": 48}.get(moment, 41)
    assert resumed.num_timesteps == resumed.replay_buffer.n_transitions == resumed._n_calls == steps
    assert resumed._n_updates == (steps - 20) // 4


@posix_only
def test_a_users_handler_still_runs_and_an_exception_leaves_no_trap(tmp_path):
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(len(os.listdir(tmp_path))))
    try:
        act = Every(lambda step: signal.raise_signal(signal.SIGTERM) if step in (10, 20) else 1 / (step - 30))
        with pytest.raises(ZeroDivisionError):
            dqn().learn(100, [AtomicCheckpointCallback(999, tmp_path, keep=9), act])
        signal.raise_signal(signal.SIGTERM)
        assert seen == [1, 2, 2]
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGTERM, previous)


RUN = """
    import sys
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv
    from sb3_per import AtomicCheckpointCallback, PrioritizedDQN

    class Announcing(AtomicCheckpointCallback):
        def _on_rollout_end(self):
            super()._on_rollout_end()
            if self.num_timesteps == 200:
                print("running", flush=True)

    env = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    PrioritizedDQN("MlpPolicy", env, device="cpu").learn(200_000, Announcing(int(sys.argv[2]), sys.argv[1]))
"""


@posix_only
@pytest.mark.parametrize(("name", "save_freq"), [("SIGTERM", 10**6), ("SIGINT", 10**6), ("SIGKILL", 4)])
def test_signalling_the_whole_process_group(tmp_path, name, save_freq):
    number, run = getattr(signal, name), python(RUN, tmp_path, save_freq, start_new_session=True)
    assert run.stdout.readline() == "running\n"
    time.sleep(0.1)
    os.killpg(run.pid, number)
    assert run.wait(60) == -number
    resumed = load_checkpoint(tmp_path, make_vec_env("CartPole-v1", 2))
    assert resumed.num_timesteps == resumed.replay_buffer.n_transitions >= 192
    resumed.learn(16, AtomicCheckpointCallback(99, tmp_path), reset_num_timesteps=False)
    assert [name[:11] for name in os.listdir(tmp_path)] == ["checkpoint-"] * 2
