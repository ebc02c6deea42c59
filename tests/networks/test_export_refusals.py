"""``export_onnx`` writes a right file or none, and leaves the model as it was."""

import functools
import random
import sys
import threading

import numpy as np
import onnx
import pytest
import torch as th
from exporting import assert_gives, exported, lively, needs_exporter, observations
from gymnasium import spaces
from helpers import Noise, assert_same
from models import build
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_per import MlpLstmPolicy, PrioritizedDQN, Rainbow, export_onnx
from sb3_per._export import checking

pytestmark = needs_exporter
VECTOR = spaces.Box(-1, 1, (5,))


def assert_refused(model, folder, message, error=ValueError):
    """An earlier file stays whole, and nothing else is left in its folder."""
    path = folder / "agent.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises(error, match=message):
        export_onnx(model, path)
    assert [(one.name, one.read_bytes()) for one in folder.iterdir()] == [("agent.onnx", b"earlier")]


class RareShield(PrioritizedDQN):
    def predict(self, observation, *args, **kwargs):
        actions, state = super().predict(observation, *args, **kwargs)
        return np.where(observation[..., 0] > 1e6, 0, actions), state


class AvoidsOneAction(DQN):
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        action, state = super().predict(observation, state, episode_start, deterministic)
        return (0 if action == 99 else action), state


class SeldomRepeats(DQN):
    calls = 0

    def predict(self, *args, **kwargs):
        self.calls += 1
        if self.calls % 500:
            self.last = super().predict(*args, **kwargs)
            return self.last
        return np.zeros(1, int), None


class AlwaysExplores(DQN):
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        return super().predict(observation, state, episode_start, deterministic=False)


class ClipsOneKey(DQN):
    def predict(self, observation, *args, **kwargs):
        observation["x"] = np.zeros((1, 5))
        return super().predict(observation, *args, **kwargs)


class Rounding(DQNPolicy):
    def predict(self, observation, *args, **kwargs):
        return super().predict(np.round(observation, 5), *args, **kwargs)


class Converting(DQNPolicy):
    def obs_to_tensor(self, observation):
        return super().obs_to_tensor(np.clip(observation, -1e6, 1e6))


class Forgetting(MlpLstmPolicy):
    def step(self, obs, state, episode_start, deterministic):
        return super().step(obs, None, None, deterministic)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cls": RareShield}, r"RareShield has its own predict\(\)"),
        ({"cls": AvoidsOneAction}, "its own predict"),
        ({"cls": SeldomRepeats}, "its own predict"),
        ({"cls": AlwaysExplores}, "its own predict"),
        ({"cls": ClipsOneKey, "env": Noise(spaces.Dict(x=VECTOR))}, "its own predict"),
        ({"policy": Rounding}, "Rounding has its own predict"),
        ({"policy": Converting}, "its own obs_to_tensor"),
        ({"policy": Forgetting}, "its own step"),
    ],
)
def test_a_rule_in_numpy_is_refused_however_seldom_it_applies(settings, message, tmp_path):
    model = build(**settings)
    known_predicts = [DQN.predict, PrioritizedDQN.predict, DQNPolicy.predict]
    assert_refused(model, tmp_path, message)
    assert known_predicts == [DQN.predict, PrioritizedDQN.predict, DQNPolicy.predict]
    assert "calls" not in vars(model)


def test_a_predict_that_was_replaced_on_the_model_is_refused(tmp_path):
    model = build()
    original = model.predict
    model.predict = functools.wraps(original)(lambda obs, **keywords: original(obs * 1.0001, **keywords))
    assert_refused(model, tmp_path, "its own predict")


class ExploresItsOwnWay(PrioritizedDQN):
    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        if not deterministic:
            return np.random.randint(3, size=len(observation)), state
        action, state = PrioritizedDQN.predict(self, observation, deterministic=True)
        self.played.append(action)
        return action, state


class ShieldedInTorch(DQNPolicy):
    def _predict(self, obs, deterministic=True):
        return th.where(obs[:, 0] > 0.5, 0, super()._predict(obs, deterministic))


class Ordinary(FlattenExtractor):
    """Has habits of everyday code that an exporter finds hard."""

    def __init__(self, space):
        super().__init__(space)
        self.register_buffer("calls", th.zeros(()))
        self.layers = th.nn.Sequential(th.nn.BatchNorm1d(5), th.nn.Dropout(0.5))
        self.lock = threading.Lock()

    def forward(self, obs):
        self.calls += 1
        return self.layers(obs.view(len(obs), -1))


@pytest.mark.slow
def test_overrides_that_a_file_can_follow_are_exported(tmp_path):
    network = {"features_extractor_class": Ordinary}
    model = lively(build(Noise(VECTOR), ExploresItsOwnWay, ShieldedInTorch, policy_kwargs=network))
    model.played = []
    session = exported(model, tmp_path)
    assert model.played == []
    assert model.q_net.features_extractor.calls == 0
    obs = observations(VECTOR)
    assert_gives(session, {"obs": obs}, model.predict(obs, deterministic=True)[0])


class ThroughNumPy(FlattenExtractor):
    def forward(self, obs):
        return th.as_tensor(np.array([sorted(row) for row in obs.numpy()]))


class Branching(FlattenExtractor):
    def forward(self, obs):
        return obs / 10 if obs.max() > 1e6 else obs


class InDoublePrecision(FlattenExtractor):
    def forward(self, obs):
        return obs.double().atan().float()  # which ONNX Runtime has only for float32


class Counting(FlattenExtractor):
    calls = 0

    def forward(self, obs):
        self.calls += 1
        return obs.roll(self.calls, dims=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extractor", "message"),
    [
        (ThroughNumPy, "torch cannot export"),
        (Branching, "torch.where"),
        (Counting, "is not what predict"),
        (InDoublePrecision, "ONNX Runtime cannot run.*Atan"),
    ],
)
def test_a_network_that_no_graph_can_follow_is_refused(extractor, message, tmp_path, capfd):
    model = lively(build(Noise(VECTOR), policy_kwargs={"features_extractor_class": extractor}))
    assert_refused(model, tmp_path, message)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_near_ties_do_not_make_the_check_refuse_a_right_file(tmp_path, monkeypatch):
    model = build(Noise(VECTOR, spaces.Discrete(7)), policy_kwargs={"net_arch": [300, 300]})
    last = model.q_net.q_net[-1]
    with th.no_grad():
        last.weight.copy_(last.weight[:1] * (1 + 1e-7 * th.randn(7, 300)))
        last.bias.zero_()
    session = exported(model, tmp_path)
    obs = observations(VECTOR)
    assert (session.run(["action"], {"obs": obs})[0] != model.predict(obs, deterministic=True)[0]).any()

    monkeypatch.setattr(checking, "_SHAKE_SIZE", 0)  # which shows that the check met those ties too
    assert_refused(model, tmp_path, "is not what predict")


@pytest.mark.slow
def test_observations_without_real_bounds_do_not_overflow_the_check(tmp_path):
    largest = np.finfo(np.float32).max
    space = spaces.Dict(far=spaces.Box(-largest, largest, (3,)), count=spaces.Box(0, 2**62, (2,), np.int64))
    session = exported(build(Noise(space, spaces.Box(-1, 1, (1,))), SAC), tmp_path)
    assert {one.name: one.type for one in session.get_inputs()} == {"count": "tensor(int64)", "far": "tensor(float)"}


def generators(model):
    spaces_states = [space.np_random.bit_generator.state for space in (model.action_space, model.observation_space)]
    return repr([random.getstate(), np.random.get_state()[1].tolist(), th.get_rng_state().tolist(), spaces_states])


@pytest.mark.slow
def test_the_model_is_left_as_it_was(tmp_path, capfd):
    def playing():
        env = Noise(VECTOR, spaces.MultiDiscrete([2, 5, 3]))
        model = build(env, Rainbow, "MlpLstmPolicy", n_atoms=1, batch_size=2, policy_kwargs={"lstm_hidden_size": 4})
        model.learn(28).predict(np.ones((1, 5)), episode_start=np.array([True]))
        model.policy.set_training_mode(True)
        return model

    def going_on(model):
        _, state = model.predict(np.ones((1, 5)), episode_start=np.array([False]))  # from the state that it last gave
        return state, model.learn(12, reset_num_timesteps=False).policy.parameters_to_vector()

    expected = going_on(playing())
    model = playing()
    modes = [layer.training for layer in model.policy.modules()]
    before = generators(model)
    exported(model, tmp_path)
    assert generators(model) == before
    assert [layer.training for layer in model.policy.modules()] == modes
    assert_same(going_on(model), expected)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_the_file_holds_the_actor_alone_and_no_paths(tmp_path):
    model = build("Pendulum-v1", SAC)
    export_onnx(model, str(tmp_path / "new" / "agent"))
    contents = (tmp_path / "new" / "agent").read_bytes()
    onnx.checker.check_model(contents, full_check=True)
    assert len(contents) < 1.05 * 4 * sum(weight.numel() for weight in model.actor.parameters())
    assert b".py" not in contents


def test_a_wrapper_that_reshapes_normalised_observations_is_refused(tmp_path):
    env = VecFrameStack(VecNormalize(DummyVecEnv([lambda: Noise(VECTOR)])), 2)
    assert_refused(build(env, DQN), tmp_path, "outermost wrapper")


def test_a_diverged_model_is_refused(tmp_path):
    model = build()
    next(model.q_net.parameters()).detach()[0, 0] = th.nan
    assert_refused(model, tmp_path, "NaN")


def test_what_is_no_off_policy_model_is_refused(tmp_path):
    assert_refused(PPO("MlpPolicy", "CartPole-v1", device="cpu"), tmp_path, "off-policy.*got PPO", TypeError)
    assert_refused(build().policy, tmp_path, "off-policy", TypeError)


def test_a_folder_is_refused_as_the_path(tmp_path):
    with pytest.raises(ValueError, match="regular file"):
        export_onnx(build(), tmp_path)


@pytest.mark.parametrize("package", ["onnx", "onnxscript", "onnxruntime"])
def test_without_the_extra_the_message_gives_the_command(package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert_refused(build(), tmp_path, r'pip install "\.\[onnx\]"', ModuleNotFoundError)
