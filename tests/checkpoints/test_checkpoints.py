import contextlib
import functools
import gc
import os
import shutil
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
from helpers import KILLED, ROOT, START_METHOD, WINDOWS, Every, assert_same, everything, python, succeeds
from models import exploring
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.callbacks import CallbackList, EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per import (
    AtomicCheckpointCallback,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    load_checkpoint,
)
from sb3_per._util import atomic


def test_a_run_goes_on_with_its_steps_exploration_and_schedules(tmp_path):
    model = exploring(replay_buffer_kwargs={"alpha": lambda left: left})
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
    model.learn(110, [AtomicCheckpointCallback(20, tmp_path, keep=1)])
    fresh = make_vec_env("Pendulum-v1", 3)
    resumed = load_checkpoint(tmp_path, VecNormalize(fresh) if wrapped else fresh, "cpu")
    assert (type(resumed), len(os.listdir(tmp_path))) == (SAC, 1)
    assert_same(resumed.get_vec_normalize_env().obs_rms.var, env.obs_rms.var)
    assert_same(everything(resumed.replay_buffer), everything(model.replay_buffer))
    assert resumed.learn(9, reset_num_timesteps=False).replay_buffer.n_transitions == 119


FILES = ["model.zip", "replay_buffer.sb3per", "algorithm.pkl", "vecnormalize.pkl", "state.pkl", "manifest.json"]


def normalized():
    return VecNormalize(make_vec_env("CartPole-v1"))


def flip_a_bit(path, at=0.5):
    data = bytearray(path.read_bytes())
    data[int(at * (len(data) - 1))] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", FILES)
def test_any_damaged_or_missing_file_gives_way_to_the_checkpoint_before(tmp_path, name):
    exploring(normalized()).learn(60, AtomicCheckpointCallback(40, tmp_path))
    path = tmp_path / "checkpoint-000002-60-steps" / name
    whole = path.read_bytes()
    assert sorted(os.listdir(path.parent)) == sorted(FILES)
    flips = [functools.partial(flip_a_bit, at=at) for at in (*np.linspace(0, 1, 7), 0.0001, 0.999)]
    for damage in (*flips, lambda path: os.truncate(path, 20), os.remove):
        path.write_bytes(whole)
        damage(path)
        with pytest.warns(UserWarning, match=f"older checkpoint.*{name}"):
            resumed = load_checkpoint(tmp_path, normalized())
        assert resumed.num_timesteps == 40
    resumed.learn(4, AtomicCheckpointCallback(99, tmp_path), reset_num_timesteps=False)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-000001-40-steps", "checkpoint-000003-44-steps"]


def test_without_a_whole_checkpoint_the_manuals_script_stops_and_deletes_nothing(tmp_path):
    exploring().learn(60, AtomicCheckpointCallback(40, tmp_path))
    for path in tmp_path.glob("*/replay_buffer.sb3per"):
        path.unlink()
    with pytest.raises(ValueError, match=r"no checkpoint is whole.*replay_buffer"):
        load_checkpoint(tmp_path, gym.make("CartPole-v1"))


@pytest.mark.parametrize("env", ["Acrobot-v1", "CartPole-v1"])
@pytest.mark.parametrize("released", [False, True])
def test_another_runs_directory_is_refused_at_the_start(tmp_path, env, released):
    if released:
        shutil.copytree(ROOT / "tests/data/version-1/dqn-checkpoints", tmp_path, dirs_exist_ok=True)
    else:
        exploring().learn(60, AtomicCheckpointCallback(40, tmp_path))
    before = os.listdir(tmp_path)
    other = exploring(env)
    if env == "Acrobot-v1":
        other.learn(8, AtomicCheckpointCallback(99, tmp_path.with_name(f"{tmp_path.name}-other")))
    with pytest.raises(ValueError, match="another run"):
        other.learn(60, AtomicCheckpointCallback(4, tmp_path))
    assert (os.listdir(tmp_path), other.num_timesteps) == (before, 0)


def test_the_same_run_may_start_again_or_go_back(tmp_path):
    exploring().learn(40, AtomicCheckpointCallback(99, tmp_path)).learn(8, AtomicCheckpointCallback(99, tmp_path))
    assert load_checkpoint(tmp_path, gym.make("CartPole-v1")).num_timesteps == 8
    older = load_checkpoint(tmp_path / "checkpoint-000001-40-steps", gym.make("CartPole-v1"))
    older.learn(4, AtomicCheckpointCallback(99, tmp_path), reset_num_timesteps=False)
    assert load_checkpoint(tmp_path, gym.make("CartPole-v1")).num_timesteps == 44


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_a_model_that_is_not_finite_is_never_saved_over_good_ones(tmp_path, wrap):
    def spoiled():
        env = gym.make("CartPole-v1")
        return gym.wrappers.TransformObservation(
            env, lambda obs: obs * (np.nan if model.num_timesteps > 44 else 1), None
        )

    def spoil_weights(step):
        next(model.q_net.parameters()).data[0] *= np.nan if step > 44 and wrap is not VecNormalize else 1

    model = exploring(wrap(make_vec_env(spoiled)), learning_starts=999)
    with pytest.warns(UserWarning, match="no longer finite"):
        model.learn(200, [Every(spoil_weights), AtomicCheckpointCallback(20, tmp_path)])
    assert load_checkpoint(tmp_path, wrap(make_vec_env("CartPole-v1"))).num_timesteps == 40


@pytest.mark.parametrize(
    "nest",
    [
        lambda saving: EveryNTimesteps(30, saving),
        lambda saving: EveryNTimesteps(30, CallbackList([saving])),
        lambda saving: EvalCallback(make_vec_env("CartPole-v1"), CallbackList([saving]), eval_freq=30, verbose=0),
    ],
)
def test_it_saves_as_the_child_of_an_event(tmp_path, nest):
    exploring().learn(40, nest(AtomicCheckpointCallback(1, tmp_path)))
    resumed = load_checkpoint(tmp_path, gym.make("CartPole-v1"))
    assert resumed.num_timesteps == resumed.replay_buffer.n_transitions == 29


def test_a_directory_that_takes_no_files_is_found_at_the_start():
    model = exploring()
    directory = {"linux": "/sys/kernel", "darwin": "/System", "win32": "what?"}[sys.platform]  # even for root
    with pytest.raises(OSError, match="cannot write checkpoints"):
        model.learn(40, AtomicCheckpointCallback(20, directory))
    assert model.num_timesteps == 0


def test_what_killed_saves_left_goes_and_the_users_folders_stay(tmp_path):
    with atomic.workbench(tmp_path, "checkpoint") as bench:
        pass
    (bench / "new").mkdir(parents=True)  # with no process behind it
    (tmp_path / ".checkpoint.mine.partial").mkdir()
    exploring().learn(4, AtomicCheckpointCallback(99, tmp_path))
    assert sorted(os.listdir(tmp_path)) == [".checkpoint.mine.partial", "checkpoint-000001-4-steps"]


def test_a_failed_pruning_only_warns(tmp_path, monkeypatch):
    def replace(source, target, replace=os.replace):
        if source.name.startswith("checkpoint-"):
            raise PermissionError("in use")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr("sb3_per._util.atomic._WAITS", ())
    with pytest.warns(UserWarning, match="could not be deleted"):
        exploring().learn(8, AtomicCheckpointCallback(4, tmp_path, keep=1))
    assert len(os.listdir(tmp_path)) == 2


class Decorated(PrioritizedDQN):
    def decorate(store):
        def wrapper(self, *args):
            store(self, *args)
            if self.num_timesteps == 10:
                signal.raise_signal(signal.SIGINT)

        def before(self, *args):
            if self.num_timesteps == 10 and self.is_early:
                signal.raise_signal(signal.SIGINT)
                return store(self, *args)
            return wrapper(self, *args)

        return before

    _store_transition = decorate(PrioritizedDQN._store_transition)


@pytest.mark.parametrize("is_early", [True, False])
def test_a_signal_at_an_unknown_moment_waits_for_a_known_one(tmp_path, is_early):
    model = exploring(cls=Decorated)
    model.is_early = is_early
    with pytest.raises(KeyboardInterrupt):
        model.learn(99, AtomicCheckpointCallback(999, tmp_path))
    resumed = load_checkpoint(tmp_path, gym.make("CartPole-v1"))
    assert resumed.num_timesteps == resumed.replay_buffer.n_transitions == 10


def test_clear_errors(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        load_checkpoint(tmp_path, gym.make("CartPole-v1"))
    with pytest.raises(TypeError, match="replay_buffer_class"):
        DQN("MlpPolicy", "CartPole-v1").learn(4, AtomicCheckpointCallback(1, tmp_path))


@pytest.mark.parametrize("moment", ["env", "callback", "add", "target update", "train", "save"])
def test_ctrl_c_saves_a_matching_model_and_buffer_with_no_further_step(tmp_path, moment, monkeypatch):
    model = exploring()
    env_steps = []
    handler = signal.getsignal(signal.SIGINT)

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
    resumed = load_checkpoint(tmp_path, gym.make("CartPole-v1"))
    steps = {"train": 44, "save": 48}.get(moment, 41)
    assert resumed.num_timesteps == resumed.replay_buffer.n_transitions == resumed._n_calls == steps
    assert resumed._n_updates == (steps - 20) // 4


def test_a_users_handler_still_runs_and_an_exception_leaves_no_trap(tmp_path):
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(len(os.listdir(tmp_path))))
    try:
        act = Every(lambda step: signal.raise_signal(signal.SIGTERM) if step in (10, 20) else 1 / (step - 30))
        with pytest.raises(ZeroDivisionError):
            exploring().learn(100, [AtomicCheckpointCallback(999, tmp_path, keep=9), act])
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

    env = make_vec_env("CartPole-v1", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": sys.argv[3]})
    PrioritizedDQN("MlpPolicy", env, device="cpu").learn(200_000, Announcing(int(sys.argv[2]), sys.argv[1]))
"""


PRESS_CTRL_C = """
    import ctypes, sys
    kernel = ctypes.windll.kernel32
    kernel.FreeConsole()
    assert kernel.AttachConsole(int(sys.argv[1])) and kernel.SetConsoleCtrlHandler(None, True)
    assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def signal_all_of(run, name):
    """Returns the exit code that is due. On Windows, a console is what a process group is elsewhere."""
    if not WINDOWS:
        os.killpg(run.pid, getattr(signal, name))
        return -getattr(signal, name)
    if name == "SIGINT":
        succeeds(python(PRESS_CTRL_C, run.pid))
        return 0xC000013A
    for process in [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return KILLED


@pytest.mark.slow
@pytest.mark.parametrize(("name", "save_freq"), [("SIGTERM", 10**6), ("SIGINT", 10**6), ("SIGKILL", 4)])
def test_signalling_the_whole_process_group(tmp_path, name, save_freq):
    if WINDOWS and name == "SIGTERM":
        pytest.skip("on Windows, no process can send SIGTERM to another")
    apart = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"start_new_session": True}
    run = python(RUN, tmp_path, save_freq, START_METHOD, **apart)
    assert run.stdout.readline() == "running\n"
    time.sleep(0.1)
    assert signal_all_of(run, name) == run.wait(60)
    resumed = load_checkpoint(tmp_path, make_vec_env("CartPole-v1", 2))
    assert resumed.num_timesteps == resumed.replay_buffer.n_transitions >= 192
    resumed.learn(16, AtomicCheckpointCallback(99, tmp_path), reset_num_timesteps=False)
    assert [name[:11] for name in os.listdir(tmp_path)] == ["checkpoint-"] * 2


def test_a_model_from_its_file_alone_deletes_no_checkpoint(tmp_path):
    model = exploring().learn(40, AtomicCheckpointCallback(20, tmp_path / "run"))
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    before = sorted(os.listdir(tmp_path / "run"))
    for path in (tmp_path / "model", tmp_path / "run" / before[-1] / "model.zip"):
        loaded = PrioritizedDQN.load(path, gym.make("CartPole-v1"))
        loaded.replay_buffer.add_from(exploring().learn(4).replay_buffer)
        with pytest.raises(ValueError, match="load_checkpoint"):
            loaded.learn(40, AtomicCheckpointCallback(4, tmp_path / "run"), reset_num_timesteps=False)
    assert sorted(os.listdir(tmp_path / "run")) == before
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.learn(8, AtomicCheckpointCallback(4, tmp_path / "run"), reset_num_timesteps=False)
    assert load_checkpoint(tmp_path / "run", gym.make("CartPole-v1")).replay_buffer.n_transitions == 48


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
def test_a_normalizer_that_the_run_did_not_have_is_refused(cls, tmp_path):
    exploring(cls=cls, replay_buffer_class=PrioritizedReplayBuffer).learn(8, AtomicCheckpointCallback(20, tmp_path))
    with pytest.raises(ValueError, match="had no VecNormalize"):
        load_checkpoint(tmp_path, VecNormalize(make_vec_env("CartPole-v1")))


def test_the_directory_of_the_models_settings_is_made_again(tmp_path):
    model = exploring(replay={"directory": tmp_path / "frames"}).learn(
        8, AtomicCheckpointCallback(20, tmp_path / "run")
    )
    del model
    gc.collect()
    shutil.rmtree(tmp_path / "frames")
    assert "disk_bytes" in load_checkpoint(tmp_path / "run", gym.make("CartPole-v1")).replay_buffer.stats()
