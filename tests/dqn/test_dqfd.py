import copy

import gymnasium as gym
import pytest
import torch as th
from helpers import assert_same, everything, record_batches
from models import taught
from stable_baselines3.common.buffers import ReplayBuffer
from torch.nn.functional import huber_loss

from sb3_per import AtomicCheckpointCallback, DQfD, PrioritizedDQN, load_checkpoint


def test_loss_and_priorities_against_a_calculation_by_hand():
    weights = {"margin": 0.5, "n_step_weight": 0.3, "margin_weight": 2, "l2_weight": 0.01}
    model = taught(learning_rate=1e-2, max_grad_norm=1e9, **weights).learn(100)
    online, target, batches = copy.deepcopy(model.q_net), model.q_net_target, record_batches(model.replay_buffer)
    online.zero_grad()
    model.train(1, 32)

    def goal(view, discounts):
        values = target(view.next_observations)[range(32), online(view.next_observations).argmax(1)]
        return (view.rewards + discounts * (1 - view.dones) * values[:, None]).detach()[:, 0]

    (batch,) = batches
    q, actions = online(batch.observations), batch.actions[:, 0]
    taken, one_step = q[range(32), actions], goal(batch.one_step, 0.99)
    is_demo = th.tensor([model.replay_buffer.stream_names[number] == "demonstrations" for number in batch.streams])
    margin = (q + 0.5 * (th.arange(3) != actions[:, None])).max(1).values - taken
    n_step = huber_loss(taken, goal(batch, batch.discounts), reduction="none")
    rows = huber_loss(taken, one_step, reduction="none") + 0.3 * n_step + 2 * margin * is_demo
    ((rows * batch.weights[:, 0]).mean() + 0.01 * sum((p**2).sum() for p in online.parameters())).backward()

    assert (is_demo.sum(), batch.discounts.min().item()) == (8, pytest.approx(0.99**10))
    for ours, expected in zip(model.q_net.parameters(), online.parameters(), strict=True):
        th.testing.assert_close(ours.grad, expected.grad)
    assert model.replay_buffer.get_priorities(batch.indices) == pytest.approx(
        (one_step - taken).abs().tolist(), abs=1e-5
    )


def test_pretraining_imitates_the_expert_without_the_env():
    model = taught(learning_rate=5e-3, batch_size=64).pretrain(1000)
    demonstrations = everything(model.replay_buffer, "demonstrations")
    assert (model.q_net(demonstrations.observations).argmax(1) == demonstrations.actions[:, 0]).float().mean() > 0.8
    assert (model.num_timesteps, model.replay_buffer.alpha, model.replay_buffer.beta) == (0, 0.4, 0.6)


def test_demonstrations_outlast_training_and_resuming(tmp_path):
    model = taught(margin=0.3).pretrain(5)
    demonstrations = everything(model.replay_buffer, "demonstrations")
    model.learn(300).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    resumed = DQfD.load(tmp_path / "model", gym.make("MountainCar-v0"), "cpu")
    resumed.load_replay_buffer(tmp_path / "buffer")
    resumed.pretrain(2).learn(200, reset_num_timesteps=False)
    assert (resumed.margin, resumed.num_timesteps, len(resumed.replay_buffer.stored_indices("agent"))) == (
        0.3,
        500,
        100,
    )
    assert_same(everything(resumed.replay_buffer, "demonstrations"), demonstrations)


def test_what_it_refuses(tmp_path):
    model = DQfD("MlpPolicy", "MountainCar-v0")
    with pytest.raises(ValueError, match="needs demonstrations"):
        model.pretrain(1)
    with pytest.warns(UserWarning, match="without demonstrations"):
        model.learn(4)
    PrioritizedDQN("MlpPolicy", "MountainCar-v0").save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="add_from"):
        model.load_replay_buffer(tmp_path / "buffer")
    with pytest.raises(TypeError, match="streams"):
        taught(replay_buffer_class=ReplayBuffer)
    with pytest.raises(ValueError, match="demo_share"):
        taught(demo_share=2)


def test_an_assigned_demo_share_has_its_effect_and_is_saved(tmp_path):
    model = taught().learn(40)
    model.demo_share = 0.75
    with pytest.raises(ValueError, match="demo_share"):
        model.demo_share = 2
    model.learn(4, AtomicCheckpointCallback(99, tmp_path), reset_num_timesteps=False)
    for one in (model, load_checkpoint(tmp_path, gym.make("MountainCar-v0")).learn(4, reset_num_timesteps=False)):
        assert (one.demo_share, one.replay_buffer.sample(32).streams.sum()) == (0.75, 24)


def test_a_demo_share_that_leaves_no_room_for_other_shares_changes_nothing():
    model = taught(replay={"streams": {"agent": {"share": 0.75}}}).learn(40)
    with pytest.raises(ValueError, match="add up to 1"):
        model.demo_share = 0.5
    assert (model.demo_share, model.replay_buffer.sample(32).streams.sum()) == (0.25, 8)
