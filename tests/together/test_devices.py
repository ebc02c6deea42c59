"""On a second device each algorithm learns what it does on the CPU, repeats itself, and moves between the two.

The device is CUDA where there is one, or with --standin that of standin.py. Every option of the learner has a case.
"""

import functools
import inspect
import io
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Noise, assert_same, everything
from models import PICTURE, build, build_with_defaults, priorities
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_per import (
    AtomicCheckpointCallback,
    CloningCallback,
    DQfD,
    HindsightReplayBuffer,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    Rainbow,
    load_checkpoint,
)
from sb3_per._dqn.watching import LOOK_INTERVAL

pytestmark = [
    pytest.mark.usefixtures("early_recordings"),
    pytest.mark.filterwarnings("ignore:.*targets lie outside"),
]
VECTOR = spaces.Box(-1, 1, (3,))


class Masked(Noise):
    def action_masks(self):
        return np.array([True, False, True])


vectors, pictures = functools.partial(Noise, VECTOR), functools.partial(Noise, PICTURE)
both = functools.partial(Noise, spaces.Dict(a=PICTURE, b=VECTOR))
masked = functools.partial(Masked, VECTOR)
decisions = functools.partial(Noise, VECTOR, spaces.MultiDiscrete([2, 3], start=[1, 1]))
SOFT = {"munchausen_weight": 0.9, "munchausen_temperature": 0.1, "conservative_weight": 1, "value_rescaling": True}
control = functools.partial(gym.make, "Pendulum-v1")
DEMONSTRATIONS = {
    "demo_size": 50,
    "demo_share": 0.5,
    "margin": 1,
    "n_step_weight": 2,
    "margin_weight": 2,
    "l2_weight": 0.1,
}

# These draw nothing from torch's generator, which differs between devices.
WITHOUT_NOISE = {
    "dueling": (PrioritizedDQN, "CnnPolicy", pictures, {"n_steps": 3, "policy_kwargs": {"dueling": True}}),
    "reducible": (PrioritizedDQN, "MultiInputPolicy", both, {"priority_signal": "reducible"}),
    "masks": (PrioritizedDQN, "MlpPolicy", masked, {"action_masking": True}),
    "hindsight": (PrioritizedDQN, "MultiInputPolicy", BitFlippingEnv, {"replay_buffer_class": HindsightReplayBuffer}),
    "atoms": (Rainbow, "MlpPolicy", vectors, {"noisy": False, "n_atoms": 9, "v_min": -4, "v_max": 4}),
    "max": (Rainbow, "MlpPolicy", masked, {"noisy": False, "double_q": False, "action_masking": True}),
    "branches": (PrioritizedDQN, "MlpPolicy", decisions, SOFT | {"policy_kwargs": {"dueling": True}}),
    "quantiles": (
        Rainbow,
        "MlpPolicy",
        masked,
        SOFT | {"noisy": False, "distribution": "quantile", "action_masking": True},
    ),
    "LSTM": (PrioritizedDQN, "MultiInputLstmPolicy", both, {"sequence_length": 3, "burn_in": 2, "n_steps": 2}),
    "mixed": (PrioritizedDQN, "MlpPolicy", vectors, {"mixed_precision": True}),
    "default network": (PrioritizedDQN, "MlpPolicy", vectors, {"policy_kwargs": {"dueling": True}}),
    "default network and range": (Rainbow, "MlpPolicy", vectors, {"noisy": False, "n_atoms": 9}),
    "DQfD": (DQfD, "MlpPolicy", vectors, DEMONSTRATIONS),
    "DQN": (DQN, "MlpPolicy", vectors, {"replay_buffer_kwargs": {"prioritization": "lap"}}),
    "QRDQN": (QRDQN, "MlpPolicy", vectors, {}),
    "DDPG": (DDPG, "MlpPolicy", control, {}),
}
SETUPS = WITHOUT_NOISE | {
    "Rainbow": (Rainbow, "CnnPolicy", pictures, {"augment_images": True, "batch_size": 64, "noise_std": 0.1}),
    "implicit": (
        Rainbow,
        "CnnLstmPolicy",
        pictures,
        {"distribution": "implicit", "n_atoms": 4, "augment_images": True, "sequence_length": 2, "burn_in": 1},
    ),
    **{cls.__name__: (cls, "MlpPolicy", control, {}) for cls in (SAC, TD3, TQC, CrossQ)},
}


def checkpointed(name, device, folder):
    cls, policy, make_env, settings = SETUPS[name]
    defaults = {"learning_starts": 24, "batch_size": 8, "train_freq": 4, "replay_buffer_class": PrioritizedReplayBuffer}
    builder = build_with_defaults if name.startswith("default") else build
    model = builder(make_env(), cls, policy, device=device, **defaults | settings)
    if cls is DQfD:
        model.replay_buffer.add_from(
            checkpointed("DQN", "cpu", folder / "teacher").replay_buffer, stream="demonstrations"
        )
        model.pretrain(2)
    cloning = [CloningCallback(stream=model.replay_buffer.stream_names[0])] * (cls in (TD3, TQC))
    return model.learn(48, [*cloning, AtomicCheckpointCallback(999, folder)])


def loaded(name, device, folder):
    return load_checkpoint(folder, SETUPS[name][2](), device)


def go_on(model, steps):
    return model.learn(steps, reset_num_timesteps=False)


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow, DQfD])
def test_every_option_has_a_case(cls):
    options = {one.name for one in inspect.signature(cls).parameters.values() if one.kind is one.KEYWORD_ONLY}
    assert options
    assert options <= {name for *_, settings in SETUPS.values() for name in settings}


def test_the_device_refuses_what_a_gpu_refuses(device):
    with pytest.raises(RuntimeError, match="same device"):
        th.ones(2, device=device) + th.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        th.ones(2, device=device).numpy()


@pytest.mark.parametrize("name", WITHOUT_NOISE)
def test_a_gradient_step_is_that_of_the_cpu(name, device, tmp_path, monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)
    before = checkpointed(name, "cpu", tmp_path).policy.parameters_to_vector()
    ours, theirs = (go_on(loaded(name, one, tmp_path), 4) for one in (device, "cpu"))
    step, expected = (model.policy.parameters_to_vector() - before for model in (ours, theirs))
    assert np.linalg.norm(step - expected) < 0.01 * np.linalg.norm(expected)
    assert priorities(ours) == pytest.approx(priorities(theirs), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", [name for name in SETUPS if SETUPS[name][0] is not Rainbow])
def test_two_resumes_agree(name, device, tmp_path):
    """Not Rainbow's: on a GPU, the ``scatter_add_`` of its projection adds in no fixed order."""
    checkpointed(name, device, tmp_path)
    first, second = (go_on(loaded(name, device, tmp_path), 24) for _ in range(2))
    assert_same((first.policy.state_dict(), priorities(first)), (second.policy.state_dict(), priorities(second)))


@pytest.mark.parametrize("direction", [1, -1], ids=["to the CPU", "from the CPU"])
@pytest.mark.parametrize("name", SETUPS)
def test_a_checkpoint_goes_on_on_the_other_device(name, direction, device, tmp_path):
    saved_on, loaded_on = (device, "cpu")[::direction]
    model, resumed = checkpointed(name, saved_on, tmp_path), loaded(name, loaded_on, tmp_path)
    assert_same(*((one.policy.state_dict(), everything(one.replay_buffer)) for one in (model, resumed)))
    assert go_on(resumed, 8).replay_buffer.sample(1).weights.device.type == loaded_on
    assert np.abs(resumed.policy.parameters_to_vector() - model.policy.parameters_to_vector()).max() > 0


@pytest.fixture
def copies_in(device):
    """Counts those to the device and those back."""
    if device != "standin":
        pytest.skip("only the stand-in counts copies")

    def count(work):
        (transfers := sys.modules["standin"].TRANSFERS).clear()
        work()
        return [sum(n for (way, _), n in transfers.items() if way == one) for one in ("to device", "to host")]

    return count


@pytest.mark.parametrize("name", [name for name in SETUPS if issubclass(SETUPS[name][0], PrioritizedDQN)])
def test_a_batch_crosses_in_one_copy_and_a_gradient_step_reads_back_once(name, device, copies_in, tmp_path):
    model = checkpointed(name, device, tmp_path)
    assert copies_in(lambda: model.replay_buffer.sample(8)) == [1, 0]
    sends_flags = name in ("DQfD", "quantiles")  # which rows are demonstrations; the masks of their own states
    model._n_updates = LOOK_INTERVAL + 1  # a step that is looked at reads back more
    assert copies_in(lambda: model.train(3, 8)) == [3 + 3 * sends_flags, 3]


def test_the_fields_of_a_batch_are_tensors_of_their_own(device, tmp_path):
    checkpointed("DQfD", "cpu", tmp_path)
    ours, theirs = (loaded("DQfD", one, tmp_path) for one in (device, "cpu"))
    for read in (lambda one: one.sample(5), lambda one: one.sample_sequences(3, 2), lambda one: one.get([])):
        assert_same(tuple(read(ours.replay_buffer)), tuple(read(theirs.replay_buffer)))
    batch, factor = ours.replay_buffer.sample(5), th.ones(1, device=device, requires_grad=True)
    loss = (factor * batch.observations).sum()
    batch.rewards.add_(1)
    loss.backward()
    th.save(tuple(batch[:5]), io.BytesIO())
    assert batch.rewards.untyped_storage().nbytes() == 5 * 4


def test_the_devices_generator_goes_on_from_where_it_was(device, tmp_path):
    checkpointed("Rainbow", device, tmp_path)
    expected = th.rand(4, device=device)
    loaded("Rainbow", device, tmp_path)
    assert_same(th.rand(4, device=device), expected)


def test_sb3s_way_of_saving_moves_to_the_cpu_too(device, tmp_path):
    model = checkpointed("dueling", device, tmp_path / "checkpoints")
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    resumed = PrioritizedDQN.load(tmp_path / "model", pictures(), "cpu")
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert go_on(resumed, 8).replay_buffer.sample(1).weights.device.type == "cpu"


@pytest.mark.parametrize("direction", [1, -1], ids=["to the CPU", "from the CPU"])
@pytest.mark.parametrize("name", ["dueling", "masks", "atoms"])
def test_a_policy_that_was_moved_predicts_where_it_is(name, direction, device, tmp_path):
    built_on, moved_to = (device, "cpu")[::direction]
    model = checkpointed(name, built_on, tmp_path)
    obs, more = model.env.reset(), {"action_masks": [0, 1, 1]} if name == "masks" else {}
    before, _ = model.predict(obs, deterministic=True, **more)
    model.policy.to(moved_to)
    assert_same(model.predict(obs, deterministic=True, **more)[0], before)


class Curious(PrioritizedReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.parts = {"scale": th.ones(1, 1, device=self.device), "network": th.nn.Linear(1, 1).to(self.device)}
        self.on_the_host = th.zeros(2)

    def sample(self, *args, **kwargs):
        batch = super().sample(*args, **kwargs)
        return batch._replace(rewards=self.parts["network"](batch.rewards * self.parts["scale"]).detach())


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(1, 0), (0, 1), (1, 1)])
@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
@pytest.mark.parametrize("how", ["checkpoint", "files"])
def test_the_tensors_of_a_buffers_subclass_follow_it(how, cls, saved_on, loaded_on, device, tmp_path):
    model = build(vectors(), cls, device=("cpu", device)[saved_on], replay_buffer_class=Curious, batch_size=4)
    model.replay_buffer.parts["scale"] *= 3
    model.learn(24, AtomicCheckpointCallback(99, tmp_path)).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    if how == "checkpoint":
        resumed = load_checkpoint(tmp_path, vectors(), ("cpu", device)[loaded_on])
    else:
        resumed = cls.load(tmp_path / "model", vectors(), ("cpu", device)[loaded_on])
        resumed.load_replay_buffer(tmp_path / "buffer")
    buffer = go_on(resumed, 4).replay_buffer
    assert (buffer.parts["scale"].item(), buffer.on_the_host.is_cpu) == (3, bool(saved_on))


class Noisy(PrioritizedReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.noise = {"generator": th.Generator().manual_seed(1), "scale": th.ones(1, device=self.device)}


def test_a_generators_state_stays_on_the_cpu(device, tmp_path):
    model = build(replay_buffer_class=Noisy).learn(8, AtomicCheckpointCallback(99, tmp_path))
    noise = load_checkpoint(tmp_path, model.env, device).replay_buffer.noise
    assert noise["scale"].device.type == device
    assert_same(noise["generator"].get_state(), model.replay_buffer.noise["generator"].get_state())


def test_a_run_resumes_under_another_default_device(device, tmp_path):
    model = build().learn(8, AtomicCheckpointCallback(99, tmp_path))
    expected = th.rand(3)
    with th.device(device):
        load_checkpoint(tmp_path, model.env, device)
    assert_same(th.rand(3), expected)
