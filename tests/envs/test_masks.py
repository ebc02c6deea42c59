import functools
import pickle

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import IN_PROCESSES, Every, Noise, assert_same, everything
from models import build
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy as evaluate_without_masks
from stable_baselines3.common.vec_env import VecEnvWrapper, VecFrameStack, VecMonitor, VecNormalize
from strict_env import N_ACTIONS, Strict, mask_of, strict

from sb3_per import (
    AtomicCheckpointCallback,
    DQfD,
    MaskedEvalCallback,
    PrioritizedDQN,
    Rainbow,
    SumTreeReplayBuffer,
    learn_offline,
    learn_with_actors,
    load_checkpoint,
)
from sb3_per._cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:DQfD is learning without")
SOURCES = ["method", "observation", "info"]


def envs(source, n_envs=3, **more):
    return make_vec_env(functools.partial(strict, source), n_envs, **more)


model_of = functools.partial(
    build, action_masking=True, learning_starts=60, batch_size=8, n_steps=3, exploration_final_eps=0.3
)


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQfD, Rainbow])
@pytest.mark.parametrize("source", SOURCES)
def test_no_forbidden_action_is_taken_and_each_window_has_its_last_states_mask(source, cls):
    in_processes = IN_PROCESSES if cls is Rainbow else {}
    env = VecNormalize(VecFrameStack(envs(source, **in_processes), 2))
    buffer = model_of(env, cls).learn(240).learn(60, reset_num_timesteps=False).replay_buffer
    env.close()
    batch = everything(buffer)
    states = (batch.next_observations["state"] if source == "observation" else batch.next_observations)[:, -1].round()
    expected = np.array([mask_of(state or 15) for state in states])
    found = batch.extras["next_action_mask"].numpy()
    differs = (found != expected).any(axis=1)
    is_terminal = batch.dones[:, 0].numpy() == 1
    assert not differs[~is_terminal if source == "method" else slice(None)].any()


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow])
@pytest.mark.parametrize("double_q", [True, False])
def test_targets_bootstrap_from_allowed_actions_only(cls, double_q):
    model = model_of(envs("info"), cls, double_q=double_q, learning_rate=0.01).learn(120)
    batch = model.replay_buffer.sample(99)
    batch.extras["next_action_mask"][:5] = 0
    with th.no_grad():
        targets = model.compute_target(batch)
        values = model.q_net_target(batch.next_observations)
        choosing = model.q_net(batch.next_observations) if double_q else values
        for row, mask in enumerate(batch.extras["next_action_mask"]):
            best = max(np.flatnonzero(mask) if mask.any() else range(N_ACTIONS), key=choosing[row].__getitem__)
            only_best = batch._replace(extras={"next_action_mask": th.eye(N_ACTIONS)[best].expand(99, -1)})
            assert_same(targets[row], model.compute_target(only_best)[row])
            if cls is PrioritizedDQN:
                expected = batch.rewards[row] + (1 - batch.dones[row]) * batch.discounts[row] * values[row, best]
                th.testing.assert_close(targets[row], expected)
    assert not choosing.argmax(1).equal((choosing + batch.extras["next_action_mask"].log()).argmax(1))


@pytest.mark.parametrize("source", SOURCES)
def test_evaluating_stopping_and_resuming(source, tmp_path):
    evaluation = MaskedEvalCallback(VecNormalize(envs(source, 2)), eval_freq=20, verbose=0)
    model = model_of(VecNormalize(envs(source)))
    model.learn(999, [evaluation, AtomicCheckpointCallback(99, tmp_path), Every(lambda step: step < 90)])
    assert evaluation.last_mean_reward > 0
    for _ in range(9):
        model.learn(99, Every(lambda step: step % 2), reset_num_timesteps=False)
    assert load_checkpoint(tmp_path, envs(source, 2)).learn(40, reset_num_timesteps=False).num_timesteps > 120


def test_predict():
    model = model_of(envs("method"), Rainbow).learn(90)
    assert evaluate_policy(model, envs("method"), 5)[0] > 0
    for deterministic in (True, False):
        action, _ = model.predict(np.float32([3]), deterministic=deterministic, action_masks=[0, 0, 1, 0])
        actions, _ = model.predict(np.ones((4, 1)), deterministic=deterministic, action_masks=np.eye(4, dtype=bool))
        assert (action.shape, action, actions.tolist()) == ((), 2, [0, 1, 2, 3])
    for mask, message in (([1, 1], "each of 4 actions"), ([0] * 4, "allows nothing")):
        with pytest.raises(ValueError, match=message):
            model.predict(np.float32([3]), action_masks=mask)
    for predictor in (model, model.policy, model.q_net):
        with pytest.raises(ValueError, match="action_masks="):
            predictor.predict(np.float32([3]))
    with pytest.raises(ValueError, match="action_masks="):
        evaluate_without_masks(model, envs("method"))
    assert model.predict(np.float32([3]), action_masks=np.ones(4))[0] in range(4)
    obs = {"state": np.float32([2]), "action_mask": np.float32(mask_of(2))}
    assert model_of(envs("observation")).predict(obs)[0] == 1


def test_data_without_masks_allows_all_actions(tmp_path):
    unmasked = PrioritizedDQN("MlpPolicy", "CartPole-v1").learn(8)
    unmasked.save_replay_buffer(tmp_path / "buffer")
    stock = ReplayBuffer(9, unmasked.observation_space, unmasked.action_space)
    stock.add(*np.zeros((2, 1, 4)), np.zeros(1), 0, 0, [{}])
    model = PrioritizedDQN("MlpPolicy", "CartPole-v1", action_masking=True)
    model.load_replay_buffer(tmp_path / "buffer")
    model.replay_buffer.add_from(stock)
    model.replay_buffer.add_rollout(*np.zeros((2, 3, 4)), *np.zeros((4, 3)))
    assert everything(model.replay_buffer).extras["next_action_mask"].tolist() == [[1, 1]] * 12


def test_bad_masks():
    with pytest.raises(ValueError, match=r"action_masks\(\).*Dict observation.*info"):
        model_of(gym.make("CartPole-v1")).learn(1)
    with pytest.raises(ValueError, match="each of 4 actions"):
        model_of(ActionMasker(Strict(), lambda env: [1, 1]))
    space = spaces.Dict(action_mask=spaces.MultiBinary(3))
    with pytest.raises(ValueError, match="each of 4 actions"):
        model_of(gym.wrappers.TransformObservation(Strict(), lambda obs: None, space))
    with pytest.raises(ValueError, match="allows nothing, though its episode goes on"):
        model_of(ActionMasker(Strict(), lambda env: mask_of(env.state) * (env.state != 7))).learn(999)
    with pytest.raises(TypeError, match="one of sb3-per's buffers"), pytest.warns(UserWarning, match="priorities"):
        model_of(Strict(), replay_buffer_class=ReplayBuffer, n_steps=1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("source", ["method", "info"])
def test_the_command_trains_evaluates_and_plays_with_masks(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    spec = gym.envs.registration.EnvSpec("Strict-v0", lambda **_: strict(source), disable_env_checker=True)
    monkeypatch.setitem(gym.registry, "Strict-v0", spec)
    flags = ["--env", "Strict-v0", "-n", "60", "--hyperparams", "action_masking:True", "learning_starts:20"]
    assert main(["train", "--run-dir", "run", "--eval-freq", "30", *flags]) == 0
    assert main(["enjoy", "--run-dir", "run", "--no-render", "-n", "99"]) == 0
    assert main(["train", "--optimize", "--n-trials", "1", "--no-optim-plots", *flags]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("Eval num_timesteps=60", "Mean reward", "Best trial"))


class RarelyStrict(gym.Env):
    """The best action is forbidden in one state of 1,000, and another is allowed as rarely."""

    observation_space = spaces.Dict(action_mask=spaces.Box(0, 1, (3,)))
    action_space = spaces.Discrete(3)
    t = 0

    def observe(self):
        is_rare = self.t % 1000 == 999
        return {"action_mask": np.float32([not is_rare, 1, is_rare])}

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        assert self.observe()["action_mask"][action], "a forbidden action"
        self.t += 1
        return self.observe(), 0.0, False, self.t % 2000 == 999, {}


def test_a_rare_mask_survives_vec_normalize(tmp_path):
    model = model_of(VecNormalize(make_vec_env(RarelyStrict)), n_steps=1, gradient_steps=0, buffer_size=2001)
    model.exploration_schedule = lambda _: 0.0
    model.q_net.q_net[-1].bias.data[:] = th.tensor([99, 0, 9])
    batch = everything(model.learn(2000).replay_buffer)
    assert batch.actions[999::1000, 0].tolist() == [2, 2]
    assert batch.extras["next_action_mask"][998::1000].tolist() == [[0, 1, 1]] * 2  # the first ends an episode

    rare = {"action_mask": np.float32([0, 1, 1])}
    normalized = model.env.normalize_obs(rare)
    assert [model.predict(obs, deterministic=True)[0] for obs in (rare, normalized)] == [2, 2]
    evaluation_env = VecNormalize(make_vec_env(RarelyStrict))
    model.learn(1, EvalCallback(evaluation_env, n_eval_episodes=2, eval_freq=4, verbose=0))
    assert evaluation_env.get_attr("t") == [2999]

    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"seems normalised.*action_masks="):
        PrioritizedDQN.load(tmp_path / "model").predict(normalized)
    model.env.obs_rms["action_mask"].mean[:] = 1e3
    with pytest.raises(ValueError, match="same number"):
        model.predict(model.env.normalize_obs(rare))


@pytest.mark.parametrize("source", SOURCES)
def test_a_vec_env_wrappers_own_masks_beat_those_inside_it(source):
    class Stricter(VecEnvWrapper):
        def action_masks(self):
            masks = np.array([mask_of(state) for state in self.venv.get_attr("state")])
            return np.eye(N_ACTIONS)[masks.argmax(1)]

        def reset(self):
            return self.venv.reset()

        def step_async(self, actions):
            assert (actions == self.action_masks().argmax(1)).all(), "a forbidden action"
            self.venv.step_async(actions)

        def step_wait(self):
            return self.venv.step_wait()

    evaluation = MaskedEvalCallback(VecNormalize(Stricter(envs(source))), eval_freq=40, verbose=0)
    model_of(VecNormalize(Stricter(envs(source)))).learn(120, evaluation)
    assert evaluation.last_mean_reward > -np.inf


@pytest.mark.parametrize("shape", [(1, N_ACTIONS), (N_ACTIONS, 1)])
@pytest.mark.parametrize("source", SOURCES)
def test_a_mask_may_have_an_axis_of_one(source, shape):
    class Reshaped(gym.Wrapper):
        def reshaped(self, *results):
            for part in (results[0], results[-1]):
                if isinstance(part, dict) and "action_mask" in part:
                    part["action_mask"] = part["action_mask"].reshape(shape)
            return results

        def reset(self, **options):
            return self.reshaped(*self.env.reset(**options))

        def step(self, action):
            return self.reshaped(*self.env.step(action))

    def make_env():
        env = Reshaped(strict(source))
        if source == "observation":
            env.observation_space = spaces.Dict({**env.observation_space, "action_mask": spaces.Box(0, 1, shape)})
        return ActionMasker(env, lambda env: mask_of(env.unwrapped.state).reshape(shape)) if source == "method" else env

    assert model_of(VecFrameStack(make_vec_env(make_env, 2), 3)).learn(120).replay_buffer.n_transitions == 120


@pytest.mark.filterwarnings("ignore")
def test_a_pettingzoo_game_through_supersuit():
    supersuit = pytest.importorskip("supersuit")
    from pettingzoo.classic.tictactoe import tictactoe
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    def make_env():
        game = supersuit.pettingzoo_env_to_vec_env_v1(turn_based_aec_to_parallel(tictactoe.env()))
        return VecMonitor(supersuit.concat_vec_envs_v1(game, 2, base_class="stable_baselines3"))

    evaluation = MaskedEvalCallback(make_env(), eval_freq=40, verbose=0)
    model = model_of(make_env(), seed=None).learn(240, evaluation)
    batch = everything(model.replay_buffer)
    masks = batch.observations["action_mask"]
    assert masks.any(1).float().mean() == 0.5  # the other player waits
    assert masks.gather(1, batch.actions)[masks.any(1)].all()
    assert (model._n_updates > 0, evaluation.last_mean_reward > -np.inf) == (True, True)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("way", ["add_rollout", "ours", "stock", "add"])
def test_demonstrations_get_the_masks_in_their_observations(way, depth):
    def make_env():
        return VecFrameStack(envs("observation", 1), depth)

    teacher = model_of(make_env(), n_steps=1).learn(40)
    steps = everything(teacher.replay_buffer)
    buffer = model_of(make_env(), DQfD).replay_buffer
    spaces_ = (teacher.observation_space, teacher.action_space)
    buffer.n_steps = 1
    unmasked = (DictReplayBuffer if way == "stock" else SumTreeReplayBuffer)(40, *spaces_)
    if way == "add_rollout":
        arrays = steps.observations, steps.next_observations, steps.actions, steps.rewards
        buffer.add_rollout(*arrays, np.ones(40), np.zeros(40), stream="demonstrations")
    else:
        for row in range(40):
            obs, next_obs = ({key: part[key][[row]].numpy() for key in part} for part in (steps[0], steps[2]))
            (buffer if way == "add" else unmasked).add(obs, next_obs, np.zeros(1), 0, [True], [{}])
        buffer.add_from(unmasked, stream="demonstrations")
    assert not steps.extras["next_action_mask"].all()
    assert_same(everything(buffer).extras, steps.extras)


class OwnEvaluation(EvalCallback):
    def _on_step(self):
        if self.n_calls % self.eval_freq == 0:
            self.last_mean_reward = evaluate_without_masks(self.model, self.eval_env, 20)[0]
            self.eval_env.save(self.log_path)
        return True


@pytest.mark.parametrize("kind", [EvalCallback, OwnEvaluation])
@pytest.mark.parametrize("way", ["online", "offline", "under an event"])
@pytest.mark.parametrize("source", SOURCES)
def test_any_eval_callback_gets_the_masks(source, way, kind, tmp_path):
    """The env raises for a forbidden action."""
    model = model_of(VecNormalize(envs(source))).learn(12)
    evaluation = kind(VecNormalize(envs(source)), eval_freq=2, n_eval_episodes=20, log_path=tmp_path, verbose=0)
    if way == "offline":
        learn_offline(model, 2, evaluation)
    else:
        model.learn(12, evaluation if way == "online" else EveryNTimesteps(3, evaluation))
    assert evaluation.last_mean_reward > 0


def test_sb3_contribs_callback_keeps_its_own_masks():
    evaluation = MaskableEvalCallback(envs("method"), eval_freq=2, verbose=0)
    model_of(envs("method")).learn(12, evaluation)
    assert evaluation.last_mean_reward > 0


class Costly(gym.Env):
    """Each step costs 1, so at a gamma of 0.9 each value is -10. Each of two states allows one action."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return self.state, {}

    def step(self, action):
        self.state = 1 - self.state
        return self.state, -1.0, False, False, {}

    def action_masks(self):
        return np.arange(2) == getattr(self, "state", 0)


def test_a_timeout_bootstraps_from_an_allowed_action():
    settings = {"gamma": 0.9, "learning_rate": 0.5, "target_update_interval": 8, "train_freq": 1, "batch_size": 8}
    network = {"net_arch": [], "optimizer_class": th.optim.SGD}
    model = build(gym.wrappers.TimeLimit(Costly(), 5), action_masking=True, policy_kwargs=network, **settings).learn(
        700
    )
    assert model.q_net(th.arange(2)).diagonal().tolist() == pytest.approx([-10, -10], abs=0.05)


def test_a_timeout_whose_mask_only_a_wrapper_knew_keeps_the_one_before():
    class Even(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            return self.venv.step_wait()

        def action_masks(self):
            return [[True, False]]

    model = build(Even(make_vec_env(lambda: gym.make("CartPole-v1", max_episode_steps=3))), action_masking=True).learn(
        12
    )
    assert everything(model.replay_buffer).extras["next_action_mask"].tolist() == [[1, 0]] * 12


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize(
    ("sizes", "mask"),
    [
        ([3, 3], np.array([[0, 0, 1], [0, 1, 0]])),
        ([3, 3], (np.array([0, 0, 1]), np.array([0, 1, 0]))),
        ([3, 2], (np.array([0, 0, 1]), np.array([0, 1]))),
        ([3, 2], [[False, False, True], [False, True]]),
    ],
)
def test_each_decision_may_have_a_mask_of_its_own(sizes, mask, n_envs):
    def make_env():
        return ActionMasker(Noise(spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete(sizes)), lambda _: mask)

    model = build(make_vec_env(make_env, n_envs), action_masking=True).learn(40)
    assert everything(model.replay_buffer).actions.tolist() == [[2, 1]] * 40
    assert model.predict(np.zeros(2), action_masks=mask)[0].tolist() == [2, 1]
    by_decision = tuple(np.tile(part, (2, 1)) for part in mask)
    for masks in ([mask, mask], by_decision):
        assert model.predict(np.zeros((2, 2)), action_masks=masks)[0].tolist() == [[2, 1]] * 2


@pytest.mark.parametrize("way", ["actors", "resumed"])
def test_it_goes_on_after_the_conservative_term_is_turned_off(way, tmp_path, quick_actors):
    model = learn_offline(model_of(envs("info"), conservative_weight=1).learn(12), 2)
    model.conservative_weight = 0
    if way == "actors":
        learn_with_actors(model, lambda _: strict("info"), 12, n_actors=1, reset_num_timesteps=False)
    else:
        model.learn(12, AtomicCheckpointCallback(99, tmp_path), reset_num_timesteps=False)
        model = load_checkpoint(tmp_path, envs("info")).learn(12, reset_num_timesteps=False)
    batch = everything(model.replay_buffer)
    assert batch.extras["current_action_mask"].tolist() == [mask_of(obs[0]).tolist() for obs in batch.observations]


def resumed(model, folder):
    model.learn(1, AtomicCheckpointCallback(99, folder))
    return load_checkpoint(folder, model.env)


def with_assigned_buffer(model, folder):
    model.replay_buffer = pickle.loads(pickle.dumps(model.replay_buffer))
    return model


def pickled_whole(model, folder):
    return pickle.loads(cloudpickle.dumps(model))


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize("way", [resumed, with_assigned_buffer, pickled_whole])
def test_a_log_loads_into_any_buffer_of_the_model(way, policy, tmp_path):
    model = way(build(envs("info", 1), policy=policy, action_masking=True), tmp_path)
    states = np.arange(1, 5)
    log = {"observations": states[:, None], "actions": [0, 1, 0, 2], "rewards": states, "terminals": states == 4}
    model.replay_buffer.add_from(log | {"action_mask": [mask_of(state) for state in states]})
    found = everything(model.replay_buffer).extras["next_action_mask"][-4:-1]
    assert found.tolist() == [mask_of(state).tolist() for state in states[1:]]
