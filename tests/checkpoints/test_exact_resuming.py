"""With Resumable, a run that is stopped and resumed ends with the same bits as one that never was."""

import contextlib
import copy
import functools
import inspect
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import IN_PROCESSES, START_METHOD, Every, Noise, assert_same, everything, signal_after
from models import PICTURE, all_bits, build
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common import callbacks
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecMonitor, VecNormalize
from strict_env import strict

from sb3_per import (
    AtomicCheckpointCallback,
    DQfD,
    HindsightReplayBuffer,
    MaskedEvalCallback,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    Rainbow,
    Resumable,
    load_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("ignore:DQfD is learning without", "ignore:.*targets lie outside")
TOTAL = 70  # which the last rollout passes


def cart_pole():
    return gym.make("CartPole-v1", max_episode_steps=15)


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=13)


class SeededBits(BitFlippingEnv):
    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return super().reset(seed=seed)


def envs(make=cart_pole, n_envs=2, **more):
    return make_vec_env(make, n_envs, seed=0, wrapper_class=Resumable, **more)


def monitored_outside(make=cart_pole, cls=DummyVecEnv, **more):
    env = cls([lambda: Monitor(Resumable(make()))] * 2, **more)
    env.seed(0)
    return env


def wrapped():
    env = DummyVecEnv([lambda: Resumable(cart_pole())] * 2)
    env.seed(0)
    return VecNormalize(VecFrameStack(VecMonitor(env), 3))


control = functools.partial(envs, pendulum)
NOISE = {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))}
SETUPS = {
    "ours": (PrioritizedDQN, envs, {"n_steps": 3, "gradient_steps": -1}),
    "a Monitor outside": (Rainbow, monitored_outside, {}),
    "wrappers": (DQfD, wrapped, {}),
    "by episodes": (PrioritizedDQN, functools.partial(envs, n_envs=1), {"train_freq": (2, "episode")}),
    "images": (Rainbow, lambda: envs(lambda: Noise(copy.deepcopy(PICTURE))), {"augment_images": True, "n_atoms": 1}),
    **{
        f"masks by {source}": (
            PrioritizedDQN,
            lambda source=source: envs(lambda: strict(source)),
            {"action_masking": True},
        )
        for source in ("method", "observation", "info")
    },
    "hindsight": (DQN, lambda: envs(lambda: SeededBits(4)), {"replay_buffer_class": HindsightReplayBuffer}),
    "DQN": (DQN, wrapped, {"replay": {"prioritization": "rank", "n_steps": 2}}),
    "QRDQN": (QRDQN, envs, {}),
    "gSDE": (SAC, control, {"use_sde": True, "use_sde_at_warmup": True, "sde_sample_freq": 3}),
    "gSDE by rollouts": (TQC, control, {"use_sde": True, "gradient_steps": -1}),
    "TD3": (TD3, control, NOISE),
    "DDPG": (DDPG, functools.partial(control, n_envs=1), NOISE),
    "CrossQ": (CrossQ, lambda: VecNormalize(control()), {}),
}


class Tally(BaseCallback):
    def __init__(self):
        super().__init__()
        self.heard = []

    def _on_rollout_start(self):
        self.heard.append("start")

    def _on_step(self):
        self.heard.append((self.num_timesteps, np.random.random()))
        return True

    def _on_rollout_end(self):
        self.heard.append(("end", self.num_timesteps))

    def state_dict(self):
        return {"heard": self.heard}

    def load_state_dict(self, state):
        self.heard = state["heard"]


class Run:
    def __init__(self, folder, cls, make_env, settings):
        self.folder = folder
        self.cls = cls
        self.make_env = make_env
        self.settings = settings

    def start(self):
        defaults = {"batch_size": 4, "train_freq": 4, "policy_kwargs": {"net_arch": [4]}}
        defaults |= {"replay_buffer_class": PrioritizedReplayBuffer, "learning_rate": lambda left: 0.01 * (1 + left)}
        with contextlib.suppress(FileNotFoundError):
            return load_checkpoint(self.folder, self.make_env(), "cpu")
        return build(self.make_env(), self.cls, **defaults | self.settings)

    def learn(self, model, *more, save_freq=10**6):
        np.random.random(bool(model.num_timesteps) * 3)  # a script may draw numbers before it goes on
        self.eval_env = self.make_env()
        self.evaluation = MaskedEvalCallback(
            self.eval_env, eval_freq=11, n_eval_episodes=1, verbose=0, log_path=self.folder
        )
        self.tally = Tally()
        saving = AtomicCheckpointCallback(save_freq, self.folder)
        listed = [self.tally, saving, self.evaluation, *more]
        model.learn(TOTAL - model.num_timesteps, listed, reset_num_timesteps=False)
        return {**all_bits(model), "heard": repr(self.tally.heard), "scores": repr(self.evaluation.evaluations_results)}


def unbroken(folder, *setup):
    run = Run(folder / "unbroken", *setup)
    return run.learn(run.start())


def stand_ins_of(model):
    """Return the names of the methods that have been replaced on the model itself."""
    return {name for name in vars(model) if inspect.isfunction(getattr(DQN, name, None))}


def crash_at(step):
    return Every(lambda now: 1 / (now != step))


@pytest.mark.parametrize("name", SETUPS)
def test_every_way_to_stop_in_turn(name, tmp_path):
    run = Run(tmp_path, *SETUPS[name])
    rng = np.random.default_rng(list(SETUPS).index(name))
    run.learn(run.start(), Every(lambda step: False))  # with nothing stored yet
    run.learn(run.start(), Every(lambda step: step != 10))
    with pytest.raises(ZeroDivisionError):  # as a kill would, this loses all since the last periodic checkpoint
        run.learn(run.start(), crash_at(38), save_freq=7)
    for step in (22, 40, 48):
        model = run.start()
        with pytest.raises(KeyboardInterrupt), signal_after(rng.integers(300), lambda: model.num_timesteps >= step):  # noqa: B023
            run.learn(model)
    run.learn(run.start(), Every(lambda step: step != 64))
    run.learn(run.start(), Every(lambda step: step < TOTAL))  # what is left is then zero steps, or fewer
    run.learn(run.start(), Every(lambda step: False))
    assert_same(run.learn(run.start()), unbroken(tmp_path, *SETUPS[name]))


@pytest.mark.parametrize("name", ["ours", "TD3"])
def test_a_signal_at_any_call_of_a_step(name, tmp_path):
    expected = unbroken(tmp_path, *SETUPS[name])
    for calls in range(0, 400, 37):
        run = Run(tmp_path / str(calls), *SETUPS[name])
        model = run.start()
        with pytest.raises(KeyboardInterrupt), signal_after(calls, lambda: model.num_timesteps >= 46):  # noqa: B023
            run.learn(model)
        assert_same(run.learn(run.start()), expected)


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
@pytest.mark.parametrize("step", [26, 32, 72])
@pytest.mark.parametrize("event", ["every", "new best"])
def test_as_the_child_of_an_event(event, step, cls, tmp_path):
    def trained(folder, stops):
        model = Run(folder, cls, envs, {}).start()
        saving = AtomicCheckpointCallback(1, folder)
        tally = Tally()
        best = EvalCallback(envs(), saving, eval_freq=step // 2, n_eval_episodes=1, verbose=0)
        listed = [EveryNTimesteps(step, saving) if event == "every" else best, tally, *stops]
        return all_bits(model.learn(TOTAL - model.num_timesteps, listed, reset_num_timesteps=False)), repr(tally.heard)

    with contextlib.suppress(ZeroDivisionError):
        trained(tmp_path, [crash_at(step + 4)])
    assert load_checkpoint(tmp_path, envs()).num_timesteps == step
    assert_same(trained(tmp_path, []), trained(tmp_path / "unbroken", []))


@pytest.mark.parametrize(
    ("make_env", "without_workers"),
    [
        (lambda: envs(**IN_PROCESSES), envs),
        (lambda: monitored_outside(cart_pole, SubprocVecEnv, start_method=START_METHOD), monitored_outside),
    ],
    ids=["Monitor inside", "Monitor outside"],
)
@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
@pytest.mark.parametrize("moment", ["step_async", "step_wait", "_store_transition", "train"])
def test_a_signal_that_kills_the_workers_too(moment, cls, make_env, without_workers, tmp_path, monkeypatch):
    run = Run(tmp_path, cls, make_env, {})
    model = run.start()
    owner = SubprocVecEnv if moment.startswith("step") else cls
    method = getattr(owner, "_update_learning_rate" if moment == "train" else moment)

    def killing(self, *args):
        if model.num_timesteps == 48 and self in (model, model.env) and model.env.processes[0].is_alive():
            for process in (*model.env.processes, *run.eval_env.processes):
                process.kill()
                process.join()
            signal.raise_signal(signal.SIGINT)
        return method(self, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(owner, method.__name__, killing)
        run.learn(model)
    run.make_env = make_env if moment == "step_wait" else without_workers  # which is quicker to start
    resumed = run.start()
    assert resumed.num_timesteps == 48
    assert_same(run.learn(resumed), unbroken(tmp_path, cls, without_workers, {}))
    assert not any("sb3_per" in key for info in resumed.env.step(np.zeros(2, int))[3] for key in info)


def test_the_previous_checkpoint_stands_if_the_step_cannot_be_finished(tmp_path):
    def make_env():
        return envs(lambda: strict("method"), **IN_PROCESSES)

    def kill(step):
        if step == 50:
            model.env.processes[0].kill()
            model.env.processes[0].join()
            signal.raise_signal(signal.SIGINT)

    setup = PrioritizedDQN, make_env, {"action_masking": True}
    run = Run(tmp_path, *setup)
    model = run.start()
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="previous checkpoint stands"):
        run.learn(model, Every(kill), save_freq=16)
    resumed = run.start()
    assert resumed.num_timesteps == 32
    assert_same(run.learn(resumed), unbroken(tmp_path, *setup))


ASSIGNMENTS = {
    "replay_buffer.n_steps": 5,
    "replay_buffer.gamma": 0.5,
    "replay_buffer.beta": 0.1,
    "gamma": 0.5,
    "env.training": False,
    "lr_schedule": lambda left: 0.1 * left**2,
    "exploration_schedule": lambda left: 0.5,
    "train_freq": TrainFreq(3, TrainFrequencyUnit.STEP),
}


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
@pytest.mark.parametrize("name", ASSIGNMENTS)
@pytest.mark.filterwarnings("ignore:The loaded replay buffer keeps its own options")
def test_what_a_callback_has_assigned_stays(name, cls, tmp_path):
    def trained(run, stop):
        model = run.start()
        *path, attribute = name.split(".")
        assign = functools.partial(setattr, functools.reduce(getattr, path, model), attribute, ASSIGNMENTS[name])
        return run.learn(model, Every(lambda step: assign() if step == 26 else step != stop))

    settings = {"replay": {"beta": lambda left: 1 - left / 2, "n_steps": 3}}
    run, other = (Run(tmp_path / folder, cls, wrapped, settings) for folder in ("run", "unbroken"))
    trained(run, 28)
    assert_same(trained(run, None), trained(other, None))


@pytest.mark.parametrize("wrapper", [None, Resumable])
def test_a_save_asks_no_worker_of_an_evaluations_env(wrapper, tmp_path):
    evaluation_env = make_vec_env(cart_pole, 2, **IN_PROCESSES)

    def kill(step):
        if step == 30:
            for process in evaluation_env.processes:
                process.kill()
                process.join()
            signal.raise_signal(signal.SIGINT)

    listed = [EvalCallback(evaluation_env, eval_freq=999), AtomicCheckpointCallback(999, tmp_path), Every(kill)]
    model = build(make_vec_env(cart_pole, wrapper_class=wrapper, **IN_PROCESSES))
    with pytest.raises(KeyboardInterrupt):
        model.learn(99, listed)
    assert load_checkpoint(tmp_path, make_vec_env(cart_pole, wrapper_class=wrapper)).num_timesteps in (29, 30)


def test_a_save_that_fails_at_a_signal_says_so(tmp_path):
    tally = Tally()
    interrupt = Every(lambda step: signal.raise_signal(signal.SIGINT))
    tally.state_dict = lambda: 1 / 0
    with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="could not be saved.*ZeroDivisionError"):
        build().learn(4, [tally, AtomicCheckpointCallback(99, tmp_path), interrupt])


def test_breakout_under_sb3s_wrappers_where_a_lost_life_resets_only_them(tmp_path):
    import ale_py
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    def make_env():
        gym.register_envs(ale_py)
        env = make_vec_env("BreakoutNoFrameskip-v4", seed=0, wrapper_class=lambda env: Resumable(AtariWrapper(env)))
        return VecFrameStack(env, 4)

    def trained(folder, *more):
        model = Run(folder, PrioritizedDQN, make_env, {"learning_starts": 292, "replay": {"compress": True}}).start()
        listed = [AtomicCheckpointCallback(999, folder), *more]
        return model.learn(300 - model.num_timesteps, listed, reset_num_timesteps=False)

    stopped = trained(tmp_path, Every(lambda step: step != 90))
    assert (stopped._episode_num > 1, len(stopped.ep_info_buffer)) == (True, 0)
    assert_same(all_bits(trained(tmp_path)), all_bits(trained(tmp_path / "unbroken")))


class Ageing(gym.Wrapper):
    """Its world remembers earlier episodes."""

    age = 0

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.age += 1
        return obs, reward + self.age, *rest


def broken(env):
    return gym.wrappers.TransformReward(env, lambda _: 1 / 0)


@pytest.mark.parametrize(
    ("saved", "loaded", "reason"),
    [
        (lambda: envs(lambda: Ageing(cart_pole())), None, "gave other observations or rewards"),
        (lambda: envs(wrapper_kwargs={"max_steps": 1}), None, "longer than Resumable's max_steps"),
        (envs, lambda: make_vec_env(cart_pole, 2), "do not have Resumable"),
        (envs, lambda: envs(n_envs=1), "now there are 1"),
        (envs, lambda: VecFrameStack(envs(), 1), "wrappers differ"),
    ],
)
def test_what_cannot_be_exact_warns_and_cuts_the_open_episodes(saved, loaded, reason, tmp_path):
    model = build(saved(), n_steps=3, gamma=0.5)
    model.learn(99, [AtomicCheckpointCallback(99, tmp_path), Every(lambda step: step != 44)])
    assert not everything(model.replay_buffer).discounts[-4:].eq(0.5).all()
    with pytest.warns(UserWarning, match=f"cannot go on exactly.*{reason}"):
        resumed = load_checkpoint(tmp_path, (loaded or saved)())
    buffer = resumed.learn(8, reset_num_timesteps=False).replay_buffer
    assert (buffer.n_transitions, buffer.get([40, 41]).discounts.tolist()) == (50, [[0.5]] * 2)


def test_an_error_in_a_replay_is_a_warning(tmp_path):
    build(envs()).learn(4, AtomicCheckpointCallback(99, tmp_path))
    with pytest.warns(UserWarning, match="raised ZeroDivisionError"):
        load_checkpoint(tmp_path, envs(lambda: broken(cart_pole())))


def test_a_wrapper_outside_it_is_named(tmp_path):
    with pytest.warns(UserWarning, match="TimeLimit is outside it"):
        build(gym.wrappers.TimeLimit(Resumable(cart_pole()), 5)).learn(4, AtomicCheckpointCallback(99, tmp_path))


@pytest.mark.parametrize("how", ["set_env", "from step 0"])
def test_a_loaded_model_may_go_another_way(how, tmp_path):
    run = Run(tmp_path, DQN, envs, {})
    run.learn(run.start(), Every(lambda step: step != 26))
    model = run.start()
    model.save(tmp_path / "model")
    assert "_setup_learn" in stand_ins_of(model)
    assert not stand_ins_of(DQN.load(tmp_path / "model"))
    if how == "set_env":
        model.set_env(envs())
    model.learn(8, reset_num_timesteps=how == "from step 0")
    assert (model.replay_buffer.n_transitions, model.num_timesteps) == (32, 32 if how == "set_env" else 8)


def first_observations(seed, **options):
    env = Resumable(cart_pole())
    return [env.reset(seed=None if episode else seed, **options)[0].tobytes() for episode in range(50)]


def test_its_seeds():
    assert first_observations(0) == first_observations(0)
    assert len({obs for seed in (0, 1, 2, None, None) for obs in first_observations(seed)}) == 250
    assert set(first_observations(0, options={"low": 0, "high": 0})) == {np.zeros(4, np.float32).tobytes()}
    assert isinstance(gym.make(Resumable(cart_pole(), 7).spec), Resumable)
    with pytest.raises(ValueError, match="max_steps"):
        Resumable(cart_pole(), 0)


def test_an_env_that_changes_its_action_in_place(tmp_path):
    def make_env():
        env = Noise(spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,)))
        step = env.step
        env.step = lambda action: (step(action)[0], float(np.multiply(action, 2, out=action)[0]), False, False, {})
        return env

    build(envs(make_env), SAC, replay_buffer_class=PrioritizedReplayBuffer).learn(
        8, AtomicCheckpointCallback(9, tmp_path)
    )
    assert load_checkpoint(tmp_path, envs(make_env))._last_obs is not None


def counting_callbacks(folder):
    evaluation = EvalCallback(
        make_vec_env(cart_pole),
        callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(99),
        eval_freq=10,
        log_path=folder,
        verbose=0,
    )
    every = [EveryNTimesteps(steps, Tally()) for steps in (7, 25)]
    return [evaluation, *every, callbacks.StopTrainingOnMaxEpisodes(99), AtomicCheckpointCallback(99, folder)]


@pytest.mark.parametrize("stop", [37, 40])
def test_callbacks_are_kept_without_the_wrapper_too(stop, tmp_path):
    first = counting_callbacks(tmp_path)
    build(cart_pole()).learn(99, [*first, Every(lambda step: step != stop)])
    model = load_checkpoint(tmp_path, cart_pole())
    untouched = Tally()
    model.learn(0, untouched, reset_num_timesteps=False)  # which has no AtomicCheckpointCallback
    evaluation, sevens, others, episodes, _ = second = counting_callbacks(tmp_path)
    others.n_calls = 1000
    model.learn(20, second, reset_num_timesteps=False)
    assert (evaluation.n_calls, others.n_calls, untouched.heard) == (model.num_timesteps, 1020, [])
    assert np.load(tmp_path / "evaluations.npz")["timesteps"].tolist() == [10, 20, 30, 40, 50]
    assert evaluation.evaluations_results[:3] == first[0].evaluations_results[:3]
    assert evaluation.best_mean_reward == np.mean(evaluation.evaluations_results, axis=1).max()
    assert [[step for step, _ in one.callback.heard] for one in (sevens, others)] == [list(range(7, 57, 7)), [25, 50]]
    assert episodes.n_episodes >= model._episode_num > 2
    assert evaluation.callback.no_improvement_evals >= first[0].callback.no_improvement_evals > 0
    assert not stand_ins_of(model)


def test_a_state_that_cannot_be_kept_gets_a_warning(tmp_path):
    tally = Tally()
    tally.state_dict = lambda: (step for step in ())
    with pytest.warns(UserWarning, match=r"leave out the state_dict\(\) of Tally"):
        build().learn(4, [tally, AtomicCheckpointCallback(99, tmp_path)])
    assert os.listdir(tmp_path)


def test_a_callbacks_tensors_move_with_the_run(device, tmp_path):
    tally = Tally()
    tally.heard = [th.ones(2, device=device)]
    build(envs(), device=device).learn(4, [tally, AtomicCheckpointCallback(99, tmp_path)])
    tally = Tally()
    listed = [tally, AtomicCheckpointCallback(99, tmp_path)]
    load_checkpoint(tmp_path, envs(), "cpu").learn(0, listed, reset_num_timesteps=False)
    assert tally.heard[0].is_cpu
