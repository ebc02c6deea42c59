"""What works under learn() works with actors."""

import base64
import io
import json
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Every, everything, flat
from models import build
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from telltale import Levels, Tagged, assert_exact, die, model_of

from sb3_per import PrioritizedDQN, Rainbow, SumTreeReplayBuffer, learn_with_actors
from sb3_per._actors.calls import CallHistory
from sb3_per._actors.messages import EnvCall
from sb3_per._actors.processes import ProcessActor
from sb3_per._actors.seeds import ActorSeeds

BOX = spaces.Box(-1, 1, (1,))


def learn(model, make_env, steps, callback=None, **options):
    return learn_with_actors(model, make_env, steps, callback=callback, **{"n_actors": 1, "chunk_steps": 5} | options)


def plain(cls=PrioritizedDQN, env=None, **settings):
    """It stores single steps, and takes no gradient steps."""
    defaults = {"replay_buffer_class": SumTreeReplayBuffer, "replay_buffer_kwargs": {}, "n_steps": 1}
    return model_of(cls, env, **defaults | {"gradient_steps": 0} | settings)


def stored(model, field):
    return flat(getattr(everything(model.replay_buffer), field))


def at(actions):
    return Every(lambda step: actions.get(step, lambda: None)() or True)


def bare(make_env, n_envs=1):
    """With no Monitor, which would take set_attr for itself."""
    return DummyVecEnv([make_env] * n_envs)


def test_a_curriculum_reaches_every_actor_and_replacement_once(backend):
    def wrapped(actor=0):
        return VecFrameStack(bare(lambda: Levels(actor)), 2)

    model, answers = plain(env=VecNormalize(wrapped())), []

    def begin():
        model.env.set_attr("level", 10)
        answers.extend(model.env.env_method("rise", by=2) + model.env.env_method("rise"))

    def go_on(step):
        if step == 20:
            model.env.set_attr("level", 20)
            with pytest.raises(KeyError, match="the env's own"):
                model.env.env_method("refuse")
            model.env.env_method("rise", 3)
        rows = everything(model.replay_buffer) if step > 20 and step % 20 == 0 else None
        if rows is not None and len(rows.observations[rows.rewards[:, 0] == 23, 5].unique()) > 2:
            model._total_timesteps = step

    def make_env(actor):
        env = wrapped(actor)
        env.unwrapped.envs[0].fault, env.unwrapped.envs[0].at = die if actor else None, 60
        return env

    (callback := Every(go_on))._init_callback = begin
    with pytest.warns(UserWarning, match="actor 1, which died"):
        learn(model, make_env, 10**6, callback, n_actors=2, backend=backend)
    assert (answers, set(stored(model, "rewards"))) == ([12, 13], {13, 23})
    assert model.env.get_attr("level") == [23]  # for a later learn()
    assert "env_method" not in vars(model.env.unwrapped)


@pytest.mark.parametrize(("n_actors", "width"), [(1, 2), (2, 1), (1, 4)])
def test_indices_and_answers_are_those_of_envs_that_play(n_actors, width):
    model, env = plain(env=bare(Levels, 2)), lambda: model.env

    def ask():
        env().set_attr("level", 5, indices=1)
        assert env().env_method("rise", indices=[-1, 0]) == [6, 1]
        assert (env().get_attr("level"), env().get_attr("level", [])) == ([1, 6], [])
        assert max(env().get_attr("steps")) > 0 == env().envs[0].steps
        assert (env().has_attr("rise"), env().has_attr("fall")) == (True, False)
        with pytest.raises(AttributeError, match="fall"):
            env().get_attr("fall")

    learn(model, lambda actor: bare(Levels, width), 200, at({10: ask}), n_actors=n_actors)
    assert set(stored(model, "rewards")[100:]) <= {1, 6}


def test_an_index_that_no_actor_stands_for():
    model = plain(env=bare(Levels, 2))
    with pytest.raises(ValueError, match="add actors"):
        learn(model, Levels, 20, at({2: lambda: model.env.env_method("rise", indices=1)}))


def test_a_long_curriculum_is_bounded_and_keeps_its_rare_calls():
    history = CallHistory()
    for step in range(20_000):
        call = EnvCall("set_attr" if step % 5_000 else "env_method", "rise" * (step % 5_000 == 0), (step,), {}, (0,), 1)
        history.add(call, pickle.dumps(call))
    steps = [pickle.loads(one).args[0] for one in history.to_repeat()]
    assert (steps[:4], steps[-1], len(steps) < 2_000) == ([0, 5_000, 10_000, 15_000], 19_999, True)
    for _ in range(2_000):
        history.add(call._replace(kind="env_method", name="tick"), pickle.dumps(call))
    with pytest.warns(UserWarning, match="only the latest.*'tick'"):
        history.to_repeat()


@pytest.mark.parametrize("n_envs", [1, 2])
def test_action_noise_follows_the_learners(n_envs, backend):
    def make_env(actor=0):
        return bare(lambda: Tagged(actions=BOX), n_envs)

    def shift():
        for noise in getattr(model.action_noise, "noises", [model.action_noise]):
            noise._mu = np.full(1, -9.0)

    model = plain(TD3, make_env(), learning_starts=0)
    model.actor.mu[-2].weight.data[:] = model.actor.mu[-2].bias.data[:] = 0
    changes = {50: lambda: setattr(model, "action_noise", NormalActionNoise(np.full(1, 9.0), np.zeros(1))), 100: shift}
    changes[150] = lambda: setattr(model, "action_noise", None)
    actions = stored(learn(model, make_env, 200, at(changes), backend=backend), "actions")
    assert [set(actions[end - 10 : end]) for end in (50, 100, 150, 200)] == [{0}, {1}, {-1}, {0}]


def test_a_noise_keeps_its_state_across_chunks_and_changes():
    noise = OrnsteinUhlenbeckActionNoise(np.ones(1), np.zeros(1), theta=0.5, dt=1)
    model = plain(TD3, Tagged(actions=BOX), learning_starts=0, action_noise=noise)
    model.actor.mu[-2].weight.data[:] = model.actor.mu[-2].bias.data[:] = 0
    learn(model, lambda _: Tagged(actions=BOX), 14, Every(lambda step: setattr(noise, "tag", step)), chunk_steps=2)
    assert stored(model, "actions") == [1 - 0.5**t for t in range(1, 8)] * 2


def test_gsde_draws_noise_as_often_as_in_learn():
    class Still(Tagged):
        def observe(self):
            return np.ones(4)

    model = plain(SAC, Still(actions=BOX), use_sde=True, learning_starts=0, train_freq=2, policy_kwargs={})
    assert len(set(stored(learn(model, lambda _: Still(actions=BOX), 20, chunk_steps=10), "actions"))) == 10


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
def test_weights_and_exploration_follow_callbacks_without_gradient_steps(cls):
    model = plain(cls, learning_starts=0, exploration_initial_eps=0, exploration_final_eps=0)

    def prefer(action):
        weights = {key: one.clone() for key, one in model.policy.state_dict().items()}
        weights["q_net.q_net.2.bias"] = th.eye(3)[action] * 1e14
        model.set_parameters({"policy": weights}, exact_match=False)

    prefer(0)
    changes = {50: lambda: prefer(1), 100: lambda: setattr(model, "exploration_schedule", lambda _: 1)}
    actions = stored(learn(model, Tagged, 150, at(changes)), "actions")
    assert [set(actions[end - 20 : end]) for end in (50, 100, 150)] == [{0}, {1}, {0, 1, 2}]


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_a_callback_changes_rewards_and_streams_as_in_learn(wrap):
    def trained(learn):
        model = plain(env=wrap(make_vec_env(Tagged, 2)), replay_buffer_kwargs={"streams": ["a", "b"]})

        def edit(step):
            callback.locals["rewards"] += [100, 200]
            for info in callback.locals["infos"]:
                info["replay_stream"] = "b"

        learn(model, callback := Every(edit))
        return flat(everything(model.replay_buffer, "b").rewards)

    with_actors = trained(lambda model, callback: learn(model, lambda _: make_vec_env(Tagged, 2), 24, callback))
    assert with_actors == trained(lambda model, callback: model.learn(24, callback))


def test_a_loaded_models_seed_counts():
    model = learn(plain(), Tagged, 5)
    model.save(file := io.BytesIO())
    seeds = [assert_exact(model)[0, 1]]
    for seed in (0, 1, 2, 2, None, None):
        seeds.append(ActorSeeds(PrioritizedDQN.load(io.BytesIO(file.getvalue()), seed=seed)).take(4_096))
    assert (len(set(seeds)), seeds[3]) == (6, seeds[4])


@pytest.mark.parametrize(
    ("cls", "part"), [(PrioritizedDQN, "policy"), (DQN, "policy"), (DQN, "q_net"), (SAC, "actor"), (TD3, "policy")]
)
def test_a_compiled_network(cls, part):
    def make_env(actor=0):
        return Tagged(actions=None if issubclass(cls, DQN) else BOX)

    model = plain(cls, make_env(), gradient_steps=1)
    owner = model if part == "policy" else model.policy
    setattr(owner, part, th.compile(getattr(owner, part), backend="eager"))
    assert learn(model, make_env, 40)._n_updates


@pytest.mark.filterwarnings("ignore:Training resumes")
@pytest.mark.parametrize("n_envs", [1, 8])
def test_without_the_ratio_an_empty_buffer_is_waited_for(n_envs):
    model = model_of(env=make_vec_env(Tagged, n_envs))
    model.num_timesteps = 1_000
    assert learn(model, Tagged, 40, keep_update_ratio=False, reset_num_timesteps=False)._n_updates


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow, QRDQN])
def test_the_learners_env_is_left_alone_until_learn_needs_it(cls):
    class Masked(Tagged):
        is_locked = False

        def action_masks(self):
            return np.arange(3) != self.t % 3

        def reset(self, **options):
            assert not self.is_locked
            return super().reset(**options)

    (env := Masked()).is_locked = True
    masking = {} if cls is QRDQN else {"action_masking": True}
    model = plain(cls, VecNormalize(bare(lambda: env)), gradient_steps=1, **masking)
    learn(model, Masked, 30)
    assert (env.steps, model.env.obs_rms.count) == (0, pytest.approx(30, abs=0.01))
    env.is_locked = False
    assert len(assert_exact(model.learn(model.train_freq.frequency, reset_num_timesteps=False))) > 30


class Normalizing(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.flatten = th.nn.BatchNorm1d(4)


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN, QRDQN, SAC, TD3, TQC, CrossQ])
def test_actors_never_touch_the_learners_device(cls, device, monkeypatch):
    def make_env(actor=0):
        return Tagged(actions=BOX if cls in (SAC, TD3, TQC, CrossQ) else None)

    play = ProcessActor.play

    def checked(actor, briefing, *rest):
        if briefing is not None:
            data = json.loads(zipfile.ZipFile(io.BytesIO(pickle.loads(briefing).model)).read("data"))
            blobs = [one[":serialized:"] for one in data.values() if isinstance(one, dict) and ":serialized:" in one]
            assert not any(b"_rebuild_tensor" in base64.b64decode(blob) for blob in blobs)
        return play(actor, briefing, *rest)

    monkeypatch.setattr(ProcessActor, "play", checked)
    network = {"net_arch": [4], "features_extractor_class": Normalizing}
    assert learn(
        plain(cls, make_env(), device=device, gradient_steps=1, policy_kwargs=network), make_env, 40
    )._n_updates


class Counting(gym.Wrapper):
    def __init__(self, path):
        super().__init__(gym.make("CartPole-v1"))
        self.path = path

    def step(self, action):
        with self.path.open("a") as file:
            file.write(".")
        return super().step(action)


@pytest.mark.parametrize(("n_actors", "width", "total"), [(1, 1, 250), (2, 1, 130), (2, 3, 200), (3, 2, 7)])
def test_the_envs_play_no_further_than_was_asked(n_actors, width, total, tmp_path, quick_actors):
    def make_env(actor):
        return make_vec_env(lambda: Counting(tmp_path / f"{actor}.steps"), width)

    model = learn_with_actors(build(), make_env, total, n_actors=n_actors)
    played = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert model.num_timesteps == total <= played <= total + n_actors * (width - 1)


def test_an_override_of_add_is_refused_before_any_actor_starts():
    class Clipping(SumTreeReplayBuffer):
        def add(self, obs, next_obs, action, reward, *rest):
            super().add(obs, next_obs, action, np.clip(reward, -1, 1), *rest)

    with pytest.raises(TypeError, match="overrides add"):
        learn_with_actors(build(replay_buffer_class=Clipping), lambda _: 1 / 0, 10, n_actors=1)
