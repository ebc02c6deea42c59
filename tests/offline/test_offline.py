"""Learning from the buffer alone: the loop, the placeholder, VecNormalize, resuming and cloning."""

import copy
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Every, Noise, assert_same, everything, record_batches, signal_after
from models import all_bits, build, exploring, priorities
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_per import (
    AtomicCheckpointCallback,
    CloningCallback,
    DQfD,
    PlaceholderEnv,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    Rainbow,
    Resumable,
    learn_offline,
    learn_with_actors,
    load_checkpoint,
)

PRICES, TORQUES = spaces.Box(900, 1100, (4,)), spaces.Box(-2, 2, (2,))
ACTOR_CRITICS = (SAC, TD3, DDPG, TQC, CrossQ)
pytestmark = pytest.mark.filterwarnings("ignore:.*targets lie outside")


def log_for(action_space, count=60, seed=0):
    rng = np.random.default_rng(seed)
    action_space = copy.deepcopy(action_space)
    action_space.seed(seed)
    return {
        "observations": rng.normal(1_000, [0.01, 1, 5, 20], (count, 4)).astype(np.float32),
        "actions": np.array([action_space.sample() for _ in range(count)]),
        "rewards": rng.normal(size=count).astype(np.float32),
        "terminals": np.arange(count) % 20 == 19,
    }


def placeholder(cls=PrioritizedDQN, n_envs=1, normalize=True):
    actions = TORQUES if cls in ACTOR_CRITICS else spaces.Discrete(3)
    env = make_vec_env(lambda: PlaceholderEnv(PRICES, actions), n_envs)
    return VecNormalize(env, gamma=0.9) if normalize else env


def with_log(cls=PrioritizedDQN, n_envs=1, normalize=True, **settings):
    defaults = {"replay_buffer_class": PrioritizedReplayBuffer, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
    model = exploring(placeholder(cls, n_envs, normalize), cls, **defaults | settings)
    model.replay_buffer.add_from(log_for(model.action_space), stream=model.replay_buffer.stream_names[-1])
    return model


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow, DQfD, DQN, QRDQN, *ACTOR_CRITICS])
def test_each_gradient_step_is_one_step_whatever_the_models_settings(cls):
    model, heard = with_log(cls, n_envs=3, learning_starts=10**6, train_freq=7, gradient_steps=0), []
    before, listener = model.policy.parameters_to_vector(), Every(lambda step: heard.append((step, model._n_updates)))
    assert learn_offline(model, 6, [listener]) is model
    assert heard == [(step, step) for step in range(1, 7)]
    assert (model.replay_buffer.n_transitions, model.replay_buffer.beta > 0.55, model.n_envs) == (60, True, 3)
    assert (priorities(model) != 1).sum() > 10
    assert 0 < np.abs(model.policy.parameters_to_vector() - before).max() < np.inf


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
def test_the_target_network_and_the_schedules_count_gradient_steps(cls):
    model, seen = with_log(cls, n_envs=2, target_update_interval=4, learning_rate=lambda left: 0.01 * left), []

    def note(step):
        is_copied = (model.q_net.parameters_to_vector() == model.q_net_target.parameters_to_vector()).all()
        seen.append((is_copied, round(model.policy.optimizer.param_groups[0]["lr"], 6)))

    learn_offline(model, 10, [Every(note)])
    assert seen == [(step % 4 == 3, round(0.01 * (1 - step / 10), 6)) for step in range(10)]


@pytest.mark.parametrize(("cls", "policy"), [(PrioritizedDQN, "MlpLstmPolicy"), (PrioritizedDQN, None), (SAC, None)])
def test_a_stream_is_the_only_one_learned_from(cls, policy):
    model = with_log(cls, policy=policy, replay={"streams": ["other", "log"]})
    buffer, sampled_by_callback = model.replay_buffer, set()
    buffer.add_from(log_for(model.action_space, seed=1), stream="other")
    sampling = Every(lambda _: sampled_by_callback.update(buffer.sample(8).streams))
    learn_offline(model, 5, [sampling], stream="log")
    assert [(buffer.get_priorities(buffer.stored_indices(name)) != 1).any() for name in ("other", "log")] == [0, 1]
    assert sampled_by_callback == {0, 1}


@pytest.mark.filterwarnings("ignore:rich is experimental")
def test_sb3s_callbacks_and_logs_work(tmp_path, capsys):
    env = gym.make("CartPole-v1")
    model = build(make_vec_env(lambda: PlaceholderEnv(env.observation_space, env.action_space), 2), batch_size=4)
    model.replay_buffer.add_from(build().learn(20).replay_buffer)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    evaluation = callbacks.EvalCallback(make_vec_env("CartPole-v1"), eval_freq=5, log_path=tmp_path, verbose=0)
    listed = [evaluation, callbacks.CheckpointCallback(4, tmp_path), callbacks.StopTrainingOnMaxEpisodes(1)]
    learn_offline(model, 1e1, listed, log_interval=4, progress_bar=True)
    assert evaluation.evaluations_timesteps == [5, 10]
    assert PrioritizedDQN.load(tmp_path / "rl_model_8_steps.zip").num_timesteps == 8
    logged = np.genfromtxt(tmp_path / "progress.csv", delimiter=",", names=True)
    assert logged["timetotal_timesteps"][np.isfinite(logged["replaybeta"])][-1] == 10
    assert {4, 8} <= set(logged["timetotal_timesteps"])
    assert "10/10" in capsys.readouterr().out


@pytest.mark.parametrize("way", ["offline", "pretrain"])
def test_tensorboard_gets_the_loss(way, tmp_path):
    model = with_log(DQfD, tensorboard_log=str(tmp_path))
    learn_offline(model, 5) if way == "offline" else model.pretrain(5)
    assert [event.step for event in EventAccumulator(str(tmp_path / f"{way}_1")).Reload().Scalars("train/loss")] == [5]
    assert model.num_timesteps == (5 if way == "offline" else 0)


@pytest.mark.parametrize("way", [learn_offline, DQfD.pretrain])
def test_a_blank_normalizer_gets_the_statistics_of_the_data(way):
    model, log = with_log(DQfD), log_for(spaces.Discrete(3))
    (normalizer := model.get_vec_normalize_env()).reset()  # the placeholder's observation must not count
    batches, returns = record_batches(model.replay_buffer), []
    way(model, 3)
    for step, reward in enumerate(log["rewards"]):
        returns.append(reward + (0.9 * returns[-1] if step % 20 else 0))
    for moments, data in ((normalizer.obs_rms, log["observations"].astype(float)), (normalizer.ret_rms, returns)):
        np.testing.assert_allclose([moments.mean, moments.var], [np.mean(data, 0), np.var(data, 0)], rtol=1e-5)
        assert moments.count == 60
    assert 0.5 < th.cat([batch.observations for batch in batches]).std(0).min() < 2

    kept = copy.deepcopy(vars(normalizer.obs_rms))
    model.replay_buffer.add_from(log_for(model.action_space, seed=1), stream="demonstrations")
    way(model, 1)
    assert_same(vars(normalizer.obs_rms), kept)


def test_a_frozen_normalizer_stays_and_a_nan_is_refused():
    frozen, spoilt, log = with_log(), with_log(), log_for(spaces.Discrete(3))
    frozen.get_vec_normalize_env().training, log["observations"][3, 0] = False, np.nan
    with pytest.warns(UserWarning, match="NaN"):
        spoilt.replay_buffer.add_from(log)
    learn_offline(frozen, 1)
    with pytest.raises(ValueError, match="NaN"):
        learn_offline(spoilt, 1)
    assert not any(model.get_vec_normalize_env().obs_rms.mean.any() for model in (frozen, spoilt))


def test_a_placeholder_gives_a_valid_observation_and_takes_no_step():
    parts = {"a": PRICES, "b": spaces.Discrete(2, start=5), "c": spaces.MultiDiscrete([2, 2], start=[-3, 1])}
    space = spaces.Dict(parts | {"d": spaces.Tuple([spaces.MultiBinary(2), spaces.Box(1, 9, (2,), np.uint8)])})
    assert PlaceholderEnv(space, TORQUES).reset()[0] in space
    with pytest.raises(TypeError, match="action_space must be a Gymnasium space"):
        PlaceholderEnv(PRICES, 3)
    for model in (with_log(SAC, normalize=False), ours := with_log()):
        with pytest.raises(RuntimeError, match=r"learn_offline.*set_env"):
            model.learn(5)
    assert ours.get_vec_normalize_env().obs_rms.count < 1


def test_a_placeholder_serves_a_learner_with_actors(quick_actors):
    env = gym.make("CartPole-v1")
    env = VecNormalize(VecFrameStack(make_vec_env(lambda: PlaceholderEnv(env.observation_space, env.action_space)), 2))
    model = learn_with_actors(build(env), lambda _: VecFrameStack(make_vec_env("CartPole-v1"), 2), 50, n_actors=1)
    assert (model.replay_buffer.n_transitions, round(env.obs_rms.count)) == (50, 50)


def test_it_goes_on_online_in_sb3s_way(tmp_path):
    real = make_vec_env("CartPole-v1")
    model = build(VecNormalize(make_vec_env(lambda: PlaceholderEnv(real.observation_space, real.action_space))))
    model.replay_buffer.add_from(build().learn(20).replay_buffer)
    learn_offline(model, 30).get_vec_normalize_env().save(tmp_path / "statistics")
    model.set_env(VecNormalize.load(tmp_path / "statistics", real))
    model.learn(8, reset_num_timesteps=False)
    assert (model.num_timesteps, model._n_updates, model.replay_buffer.n_transitions) == (38, 32, 28)


def test_an_order_of_wrappers_that_would_fail_online_is_named_offline():
    space = spaces.Dict(camera=spaces.Box(0, 255, (36, 36, 3), np.uint8), prices=PRICES)
    log = {"observations": {key: np.stack([part.sample()] * 3) for key, part in space.items()}}
    log |= {"actions": [0, 1, 0], "rewards": [0, 0, 1], "terminals": [0, 0, 1]}

    def learn(wrap):
        env = wrap(make_vec_env(lambda: PlaceholderEnv(space, spaces.Discrete(2))))
        model = PrioritizedDQN("MultiInputPolicy", VecNormalize(env, norm_obs_keys=["prices"]), buffer_size=9)
        model.replay_buffer.add_from(log)
        return learn_offline(model, 1)._n_updates

    with pytest.warns(UserWarning, match=r"VecNormalize\(VecTransposeImage\(env\)\)"):
        assert learn(lambda env: env) == 1
    assert learn(VecTransposeImage) == 1


def test_a_loaded_model_needs_no_env(tmp_path):
    with_log(normalize=False).save(tmp_path / "model")
    (model := PrioritizedDQN.load(tmp_path / "model")).replay_buffer.add_from(log_for(model.action_space))
    assert (learn_offline(model, 3)._n_updates, model.env) == (3, None)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: learn_offline(build(), 1), ValueError, "the buffer is empty"),
        (lambda: learn_offline(with_log(DQfD), 1, stream="agent"), ValueError, "'agent' is empty"),
        (lambda: learn_offline(with_log(DQfD), 1, stream="demos"), ValueError, "'demonstrations'"),
        (lambda: learn_offline(build(cls=DQN), 1), TypeError, "one of sb3-per's buffers"),
        (lambda: learn_offline(with_log(), -1), ValueError, "gradient_steps"),
        (lambda: learn_offline(with_log(), 1, log_interval=0), ValueError, "log_interval"),
        (lambda: learn_offline(with_log(), 1, CloningCallback()), TypeError, "conservative_weight"),
        (lambda: learn_offline(with_log(TD3), 1, CloningCallback(stream="log")), ValueError, "'log'"),
        (lambda: CloningCallback(-1), ValueError, "weight"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("stop", ["callback", "killed", "killed under an event", *range(0, 900, 300)])
@pytest.mark.parametrize("cls", [Rainbow, SAC])
def test_a_resume_is_exact(cls, stop, tmp_path):
    """A number is that of the Python calls after which Ctrl-C comes."""

    def learn(model, folder, *more):
        saving = AtomicCheckpointCallback(1 if stop == "killed under an event" else 5, tmp_path / folder)
        saving = callbacks.EveryNTimesteps(5, saving) if stop == "killed under an event" else saving
        listed = [saving, Every(lambda step: heard.append((step, th.rand(1).item())))]
        listed += [CloningCallback((1, 0, 9))] * (cls is SAC)
        return learn_offline(model, 12 - model.num_timesteps, [*listed, *more], reset_num_timesteps=False)

    heard, settings = [], {"target_update_interval": 3} if cls is Rainbow else {}
    expected, all_heard, heard = all_bits(learn(with_log(cls, **settings), "unbroken")), heard, []
    model = with_log(cls, **settings)
    if stop == "callback":
        learn(model, "run", Every(lambda step: step < 6))
    elif isinstance(stop, str):
        with pytest.raises(ZeroDivisionError):
            learn(model, "run", Every(lambda step: 1 / (step - 7)))
        del heard[5:]
    else:
        with pytest.raises(KeyboardInterrupt), signal_after(stop, lambda: model.num_timesteps >= 6, signal.SIGINT):
            learn(model, "run")
    resumed = load_checkpoint(tmp_path / "run", placeholder(cls))
    assert 5 <= resumed.num_timesteps < 12
    th.rand(1)
    assert_same(all_bits(learn(resumed, "run")), expected)
    assert heard == all_heard


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("cls", ACTOR_CRITICS)
def test_cloning_adds_its_term_to_the_actors_gradient_and_changes_nothing_else(cls, is_weighted):
    found = []
    for weight in (0, 0.7):
        replay = {"streams": ["other", "log"], "prioritization": "proportional" if is_weighted else "uniform"}
        model = with_log(cls, replay=replay, policy_kwargs={"net_arch": [8], "optimizer_class": th.optim.SGD})
        model.replay_buffer.add_from(log_for(TORQUES, seed=1), stream="other")
        model.policy_delay, batches, seen = 1, record_batches(model.replay_buffer), []
        model.actor.optimizer.register_step_pre_hook(
            lambda *_, model=model, seen=seen: seen.extend(copy.deepcopy(one.state_dict()) for one in (model.policy,))
        )
        learn_offline(model, 1, [CloningCallback(weight, "log")])
        found.append(([one.grad.clone() for one in model.actor.parameters()], copy.deepcopy([*model.policy.buffers()])))

    (batch,), policy = batches, model.policy
    policy.load_state_dict(seen[0])
    policy.set_training_mode(False)
    actions, rows = policy._predict(batch.observations, deterministic=True), th.tensor(batch.streams == 1)
    values = policy.critic(batch.observations, actions)
    size = (values[:, 0].mean(1) if cls is TQC else values[0]).abs().mean().item()
    term = 0.7 * size * th.nn.functional.mse_loss(actions[rows], batch.actions[rows])
    added = th.autograd.grad(term, list(policy.actor.parameters()), materialize_grads=True)
    assert 0 < rows.sum() < 8
    assert max(one.abs().max() for one in added) > 1e-3
    for without, cloned, expected in zip(found[0][0], found[1][0], added, strict=True):
        th.testing.assert_close(cloned - without, expected, atol=1e-6, rtol=1e-3)
    assert_same(tuple(found[0][1]), tuple(found[1][1]))


def test_cloning_works_online_and_leaves_nothing_behind_after_an_exception():
    def trained(*listed):
        model = build("Pendulum-v1", TD3, batch_size=8, policy_kwargs={"net_arch": [8]}, learning_starts=10)
        with pytest.raises(ZeroDivisionError):
            model.learn(30, [*listed, Every(lambda step: 1 / (step - 20))])
        assert not model.actor.optimizer._optimizer_step_pre_hooks
        assert not {"train", "sample"} & {*vars(model), *vars(model.replay_buffer)}
        return model.actor.parameters_to_vector()

    assert (trained() == trained(CloningCallback(lambda _: 0))).all()
    assert (trained() != trained(CloningCallback())).any()


@pytest.mark.filterwarnings("ignore:The stream .* is empty")
def test_cloning_adds_nothing_without_rows_from_its_stream():
    models = [with_log(TD3, replay={"streams": ["empty", "log"], "prioritization": "uniform"}) for _ in range(2)]
    for model, listed in zip(models, ([], [CloningCallback(stream="empty")]), strict=True):
        model.set_random_seed(0)
        learn_offline(model, 4, listed)
    assert_same(*map(all_bits, models))


@pytest.mark.parametrize("way", ["action_mask", "current_action_mask", "with a gap", "rollout"])
def test_a_logs_masks_reach_both_of_a_steps_states(way):
    model, log = build(placeholder(), action_masking=True, conservative_weight=1), log_for(spaces.Discrete(3))
    masks, is_unknown, obs = np.eye(3, dtype=bool)[log["actions"]], log["terminals"].copy(), log["observations"]
    next_obs = np.roll(obs, -1, axis=0)
    if way == "with a gap":
        next_obs[4], log["next_observations"] = 950, next_obs
        with pytest.raises(ValueError, match=r"row 4 .* 'next_action_mask'"):
            model.replay_buffer.add_from(log | {"action_mask": masks})
        log["next_action_mask"] = np.roll(masks, -1, axis=0) | is_unknown[:, None]
    if way == "rollout":
        steps = obs, next_obs, log["actions"], log["rewards"], log["terminals"], np.zeros(60)
        model.replay_buffer.add_rollout(*steps, extras={"action_mask": masks})
    else:
        model.replay_buffer.add_from(log | {way if "mask" in way else "action_mask": masks})
    extras = everything(model.replay_buffer).extras
    assert extras["current_action_mask"].tolist() == masks.tolist()
    assert extras["next_action_mask"].tolist() == (np.roll(masks, -1, axis=0) | is_unknown[:, None]).tolist()
    masks[7] = ~masks[7]
    with pytest.warns(UserWarning, match="row 7 is forbidden"):
        model.replay_buffer.add_from(log | {"action_mask": masks})


def test_kept_copies_do_not_count_in_the_statistics():
    model = with_log(replay={"streams": {"best": {"size": 20, "keep": "best"}, "log": {}}})
    assert learn_offline(model, 1).get_vec_normalize_env().obs_rms.count == 60 < model.replay_buffer.n_transitions


@pytest.mark.parametrize("online_first", [0, 8])
def test_a_resumable_env_waits_through_a_resumed_offline_phase(online_first, tmp_path):
    def env():
        return make_vec_env("CartPole-v1", seed=0, wrapper_class=Resumable)

    def run(folder, stop):
        saving, teacher = AtomicCheckpointCallback(100, tmp_path / folder), build().learn(20)
        (model := build(env(), learning_starts=0, batch_size=4)).replay_buffer.add_from(teacher.replay_buffer)
        if online_first:
            model.learn(online_first)
        learn_offline(model, 8, [saving, Every(lambda step: step != stop)], reset_num_timesteps=False)
        if stop:
            model = load_checkpoint(tmp_path / folder, env())
            learn_offline(model, online_first + 8 - model.num_timesteps, reset_num_timesteps=False)
        return all_bits(model.learn(24, reset_num_timesteps=False))

    assert_same(run("stopped", online_first + 4), run("unbroken", None))


@pytest.mark.parametrize("how", ["offline", "cloning"])
def test_a_stock_models_buffer_gets_its_gamma_and_n_steps(how):
    model = build("Pendulum-v1", TD3, replay_buffer_class=PrioritizedReplayBuffer, gamma=0.5, n_steps=2, batch_size=4)
    model.learn(8, CloningCallback()) if how == "cloning" else learn_offline(model.learn(8), 1)
    assert set(model.replay_buffer.get([0, 1]).discounts[:, 0].tolist()) == {0.25}


def test_cloning_an_empty_stream_warns_once():
    replay = {"streams": {"agent": {}, "shown": {"size": 9}}}
    model = build("Pendulum-v1", SAC, replay=replay, replay_buffer_class=PrioritizedReplayBuffer, batch_size=4)
    with pytest.warns(UserWarning, match="'shown' is empty") as heard:
        model.learn(24, CloningCallback(stream="shown"))
    assert len(heard) == 1


@pytest.mark.parametrize("make_env", [lambda: None, placeholder, lambda: placeholder(normalize=False)])
def test_a_loaded_model_goes_on_with_its_statistics(make_env, tmp_path):
    trained = learn_offline(with_log(), 1)
    trained.save(tmp_path / "model")
    model, seen = PrioritizedDQN.load(tmp_path / "model", make_env()), []
    model.replay_buffer.add_from(log_for(model.action_space, seed=1))
    learn_offline(model, 1, Every(lambda _: seen.append(model.get_vec_normalize_env())))
    assert_same(vars(seen[0].obs_rms), vars(trained.get_vec_normalize_env().obs_rms))


def test_a_stock_model_that_has_lost_its_statistics_is_refused(tmp_path):
    model = learn_offline(with_log(TD3), 1)
    model.set_env(placeholder(TD3))
    with pytest.raises(ValueError, match=r"VecNormalize\.load"):
        learn_offline(model, 1)
    model.set_env(Noise(PRICES, TORQUES))
    with pytest.raises(ValueError, match=r"VecNormalize\.load"):
        model.learn(4)
    assert (model._n_updates, model.replay_buffer.n_transitions) == (1, 60)


@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow, DQN, QRDQN])
@pytest.mark.parametrize("resets", [True, False])
def test_exploration_does_not_start_again_online(cls, resets, tmp_path):
    def assert_goes_on(model):
        rates = []
        model.replay_buffer.add_from(build().learn(20).replay_buffer)
        noting = Every(lambda _: rates.append(model.exploration_rate) or len(rates) < 9)
        model.learn(999, noting, reset_num_timesteps=resets)
        assert (set(rates), model._n_updates > 2) == ({model.exploration_final_eps}, True)

    settings = {"noisy": False} if cls is Rainbow else {}
    model = cls("MlpPolicy", "CartPole-v1", replay_buffer_class=PrioritizedReplayBuffer, buffer_size=99, **settings)
    model.replay_buffer.add_from(build().learn(20).replay_buffer)
    learn_offline(model, 2).save(tmp_path / "model")
    assert_goes_on(model)
    assert_goes_on(cls.load(tmp_path / "model", gym.make("CartPole-v1")))


@pytest.mark.parametrize("settings", [{"exploration_initial_eps": 1.0}, {"exploration_fraction": 0.5}])
def test_exploration_that_the_user_has_set_stays(settings):
    model = build(**settings)
    model.replay_buffer.add_from(build().learn(20).replay_buffer)
    learn_offline(model, 2).learn(999, Every(lambda step: step < 5))
    assert (model.exploration_rate > 0.9, model.learning_starts) == (True, 20)


def test_cloning_a_stream_that_is_never_drawn_is_refused():
    model = with_log(TD3, replay={"streams": ["other", "log"]})
    with pytest.raises(ValueError, match="nothing would be cloned"):
        learn_offline(model, 1, CloningCallback(stream="other"), stream="log")
    assert model._n_updates == 0


def test_cloning_runs_a_recurrent_extractor_in_training_mode_without_dropout():
    """cuDNN refuses a backward pass after any other."""

    class Recurrent(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 3)
            self.gru = th.nn.GRU(4, 3, num_layers=2, dropout=0.5)

        def forward(self, obs):
            modes.append((self.gru.training, self.gru.dropout, self.training))
            return self.gru(obs[None])[0][0]

    modes = []
    model = with_log(TD3, policy_kwargs={"net_arch": [4], "features_extractor_class": Recurrent}, policy_delay=1)
    learn_offline(model, 1, CloningCallback())
    assert modes[-2:] == [(True, 0, False)] * 2
    assert (model.actor.features_extractor.training, model.actor.features_extractor.gru.dropout) == (True, 0.5)


class Filling(FlattenExtractor):
    def forward(self, obs):
        return super().forward(obs.nan_to_num())


@pytest.mark.filterwarnings("ignore:.*NaN")
@pytest.mark.parametrize("prioritization", ["uniform", "proportional"])
@pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow, DQN, QRDQN, TD3, DDPG])
def test_a_nan_in_the_log_never_reaches_the_weights(cls, prioritization):
    def with_gap(**network):
        settings = {"replay_buffer_class": PrioritizedReplayBuffer, "policy_kwargs": {"net_arch": [4], **network}}
        model = build(placeholder(cls, normalize=False), cls, replay={"prioritization": prioritization}, **settings)
        log = log_for(model.action_space)
        log["observations"][7, 1] = np.nan
        model.replay_buffer.add_from(log)
        return model

    model = with_gap()
    with pytest.raises(ValueError, match=r"(?i)nan"):
        learn_offline(model, 50)
    assert np.isfinite(model.policy.parameters_to_vector()).all()
    assert np.isfinite(learn_offline(with_gap(features_extractor_class=Filling), 9).policy.parameters_to_vector()).all()
