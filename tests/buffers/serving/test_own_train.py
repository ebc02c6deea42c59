"""Subclasses of SB3's DQN with a train() of their own: served, left alone, or refused."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Noise, assert_same
from models import all_bits, build, priorities
from stable_baselines3 import DQN
from torch import nn
from torch.nn import functional

from sb3_per import PrioritizedDQN, PrioritizedReplayBuffer, SumTreeReplayBuffer

BATCH = 12
REPLAY = {"alpha": 1, "beta": 1}


class Own(DQN):
    """``loss`` gets the batch, its values, and the discounted values of its next states."""

    def train(self, gradient_steps, batch_size=100):
        for _ in range(gradient_steps):
            self.learn_from(self.replay_buffer.sample(batch_size))
            self._n_updates += 1

    def terms(self, batch):
        values = self.q_net(batch.observations).gather(1, batch.actions)
        with th.no_grad():
            later = self.gamma * (1 - batch.dones) * self.q_net_target(batch.next_observations).amax(1, keepdim=True)
        return values, later

    def descend(self, loss):
        self.policy.optimizer.zero_grad()
        loss.backward()
        self.policy.optimizer.step()

    def learn_from(self, batch):
        self.descend(self.loss(batch, *self.terms(batch)))


def with_loss(loss, base=Own):
    return type("Custom", (base,), {"loss": staticmethod(loss)})


def untrained(cls, replay=REPLAY, **settings):
    """Its first batch already has unequal weights."""
    settings = {"replay_buffer_class": PrioritizedReplayBuffer, "gradient_steps": 2, "learning_rate": 0.01} | settings
    network = {"net_arch": [4], "optimizer_class": th.optim.SGD}
    model = build(
        Noise(spaces.Box(-1, 1, (3,))), cls, replay=dict(replay), batch_size=BATCH, policy_kwargs=network, **settings
    )
    model.learn(20)
    model.replay_buffer.update_priorities(np.arange(20), np.arange(20) + 1)
    return model


def trained(cls, replay=REPLAY, **settings):
    return untrained(cls, replay, **settings).learn(24, reset_num_timesteps=False)


def by_hand(loss_by_row, error=lambda batch, values, later: batch.rewards + later - values, uses_weights=True):
    """The reference, which the buffer cannot have served: it calls update_priorities itself."""

    class Reference(Own):
        def train(self, gradient_steps, batch_size):
            buffer = self.replay_buffer
            for _ in range(gradient_steps):
                batch = buffer.sample(batch_size)
                assert type(batch.rewards) is th.Tensor
                errors = error(batch, *self.terms(batch))
                self.descend((loss_by_row(errors) * (batch.weights if uses_weights else 1)).mean())
                buffer.update_priorities(batch.indices, errors)

    return Reference


def assert_alike(model, reference):
    assert model.policy.parameters_to_vector() == pytest.approx(reference.policy.parameters_to_vector(), abs=1e-6)
    assert priorities(model) == pytest.approx(priorities(reference), abs=1e-5)


def huber(errors):
    return functional.huber_loss(errors, th.zeros_like(errors), reduction="none")


def in_place(batch, values, later):
    later += batch.rewards
    return functional.mse_loss(values, later)


def by_assignment(batch, values, later):
    target = batch.rewards.clone()
    goes_on = batch.dones[:, 0] == 0
    target[goes_on] += later[goes_on]
    guess = th.zeros(BATCH, 1, requires_grad=True)
    return functional.mse_loss(values, target) + functional.mse_loss(guess + 50, batch.rewards.view_as(guess) * later)


def with_other_comparisons(batch, values, later):
    """No gradient flows through them."""
    other = (batch.rewards + later - 99 * values).abs().mean()
    return functional.mse_loss(values, batch.rewards + later) + 0 * other.detach()


SQUARED = {
    "mse_loss": lambda batch, values, later: functional.mse_loss(values, batch.rewards + later),
    "the target first": lambda batch, values, later: functional.mse_loss(batch.rewards + later, values),
    "a module": lambda batch, values, later: nn.MSELoss(reduction="sum")(values, later + batch.rewards) / BATCH,
    "by row": lambda batch, values, later: functional.mse_loss(values, batch.rewards + later, reduction="none").mean(),
    "less the target": lambda batch, values, later: ((values - (batch.rewards + later)) ** 2).mean(),
    "less the values": lambda batch, values, later: th.sub(batch.rewards + later, values).square().mean(),
    "term by term": lambda batch, values, later: (values - batch.rewards - later).square().mean(),
    "flat": lambda batch, values, later: (values[:, 0] - (batch.rewards.flatten() + later[:, 0])).square().mean(),
    "an ensemble": lambda batch, values, later: (values.expand(3, -1, -1) - (batch.rewards + later)).square().mean(),
    "the least of two targets": lambda batch, values, later: functional.mse_loss(
        values, th.stack([batch.rewards + later, batch.rewards + later + 1]).min(dim=0).values
    ),
    "detached late": lambda batch, values, later: functional.mse_loss(
        values, (batch.rewards + later - 0 * values + 0 * values).detach()
    ),
    "weighted already": lambda batch, values, later: (batch.weights * (batch.rewards + later - values) ** 2).mean(),
    "in place": in_place,
    "by assignment, beside a loss on rewards": by_assignment,
    "reshaped between terms": lambda batch, values, later: (
        ((batch.rewards - values).flatten() + later[:, 0]).square().mean()
    ),
    "as many critics as rows": lambda batch, values, later: functional.mse_loss(
        values.repeat(BATCH, 1, 1), (batch.rewards + later).repeat(BATCH, 1, 1)
    ),
    "other comparisons": with_other_comparisons,
}


@pytest.mark.parametrize("way", SQUARED)
def test_ways_to_write_a_squared_error(way):
    assert_alike(trained(with_loss(SQUARED[way])), trained(by_hand(th.square)))


@pytest.mark.parametrize(
    ("loss", "by_row"), [(functional.smooth_l1_loss, huber), (functional.huber_loss, huber), (functional.l1_loss, abs)]
)
def test_the_other_losses(loss, by_row):
    model = trained(with_loss(lambda batch, values, later: loss(values, batch.rewards + later)))
    assert_alike(model, trained(by_hand(by_row)))


def test_the_rewards_alone_may_be_the_target():
    model = trained(with_loss(lambda batch, values, _: functional.mse_loss(values, batch.rewards)))
    assert_alike(model, trained(by_hand(th.square, lambda batch, values, _: batch.rewards - values)))


def predict_rewards(batch):
    guess = th.full((len(batch.rewards), 1), 50.0, requires_grad=True)
    functional.mse_loss(guess, batch.rewards).backward()
    return guess.grad


@pytest.mark.parametrize("same_batch", [True, False])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_network_that_predicts_rewards_sets_no_priorities(is_first, same_batch):
    class Predicting(with_loss(SQUARED["mse_loss"])):
        def learn_from(self, batch):
            state = self.replay_buffer._store.random.bit_generator.state
            other = batch if same_batch else self.replay_buffer.sample(BATCH)
            self.replay_buffer._store.random.bit_generator.state = state
            if is_first and self._n_updates:
                predict_rewards(other)
            super().learn_from(batch)
            predict_rewards(other)

    assert_alike(trained(Predicting), trained(by_hand(th.square)))


@pytest.mark.parametrize("base", [DQN, PrioritizedDQN])
def test_a_subclass_that_calls_super_may_draw_batches_of_its_own(base):
    class Adding(base):
        def train(self, gradient_steps, batch_size=100):
            state = self.replay_buffer._store.random.bit_generator.state
            for _ in range(3):
                batch = self.replay_buffer.sample(BATCH)
                assert_same(predict_rewards(batch), (2 / BATCH * (50 - batch.rewards)).as_subclass(th.Tensor))
            self.replay_buffer._store.random.bit_generator.state = state
            self.replay_buffer.update_priorities(np.arange(self.num_timesteps), priorities(self))
            super().train(gradient_steps, batch_size)

    replay = REPLAY | {"epsilon": 0}
    assert_same(all_bits(trained(Adding, replay)), all_bits(trained(base, replay)))


def test_critics_that_step_one_after_the_other_are_both_weighted():
    class Twins(Own):
        def learn_from(self, batch):
            for shift in (0, 3):
                values = th.full((BATCH, 1), float(shift), requires_grad=True)
                target = batch.rewards + 0 * batch.dones
                functional.mse_loss(values, target).backward()
                assert th.allclose(values.grad, 2 / BATCH * (shift - target) * batch.weights.detach())
            baseline = th.full((BATCH, 1), 99.0, requires_grad=True)
            (target - baseline).sum().backward()  # as in an actor's loss
            assert (baseline.grad == -1).all()
            largest = th.maximum(batch.rewards.abs(), (batch.rewards - 3).abs())
            assert self.replay_buffer.get_priorities(batch.indices) == pytest.approx(largest[:, 0].tolist(), abs=1e-5)

    assert trained(Twins)._n_updates == 12


def test_one_backward_pass_may_serve_several_batches():
    class Accumulating(Own):
        def train(self, gradient_steps, batch_size=100):
            loss = 0
            self.drawn = []
            for _ in range(3):
                batch = self.replay_buffer.sample(batch_size)
                self.drawn.append(batch)
                loss = loss + functional.mse_loss(th.zeros(BATCH, 1, requires_grad=True), batch.rewards)
            loss.backward()

    model = trained(Accumulating)
    for batch in model.drawn:
        expected = batch.rewards.abs()[:, 0].tolist()
        assert model.replay_buffer.get_priorities(batch.indices) == pytest.approx(expected, abs=1e-5)
        assert type(pickle.loads(pickle.dumps(batch.rewards))) is type(copy.deepcopy(batch.rewards)) is th.Tensor


def test_a_running_mean_of_rewards_does_no_harm():
    class Centring(Own):
        mean = 0

        def loss(self, batch, values, later):
            self.mean = 0.9 * self.mean + 0.1 * batch.rewards.mean()
            return functional.mse_loss(values, batch.rewards - 0 * self.mean + later)

    assert_alike(trained(Centring), trained(by_hand(th.square)))


def test_a_subclass_of_ours_with_its_own_train_is_served_too():
    custom = type("Custom", (with_loss(SQUARED["mse_loss"]), PrioritizedDQN), {})
    assert_alike(trained(custom), trained(by_hand(th.square)))


class FeedsInTrain(Own):
    uses_weights = True

    def train(self, gradient_steps, batch_size=100):
        for _ in range(gradient_steps):
            batch = self.replay_buffer.sample(batch_size)
            values, later = self.terms(batch)
            losses = functional.mse_loss(values, batch.rewards + later, reduction="none")
            self.descend((losses * (batch.weights if self.uses_weights else 1)).mean())
            self.replay_buffer.update_priorities(batch.indices, batch.rewards + later - values)


class IgnoresWeights(FeedsInTrain):
    uses_weights = False


class FeedsInAHelper(Own):
    def learn_from(self, batch):
        values, later = self.terms(batch)
        errors = batch.rewards + later - values
        self.replay_buffer.update_priorities(th.as_tensor(batch.indices), 2 * errors)
        self.descend((errors.square() * batch.weights).mean())
        self.replay_buffer.update_priorities(batch.indices, self.replay_buffer.get_priorities(batch.indices) / 2)


@pytest.mark.parametrize("prioritization", ["proportional", "lap"])
@pytest.mark.parametrize("cls", [FeedsInTrain, IgnoresWeights])
def test_a_train_that_gives_its_errors_itself_is_left_alone(cls, prioritization):
    replay = REPLAY | {"prioritization": prioritization}
    assert_alike(trained(cls, replay), trained(by_hand(th.square, uses_weights=cls.uses_weights), replay))


def test_it_may_give_them_in_a_helper_and_stays_alone_after_loading(tmp_path):
    model = trained(FeedsInAHelper)
    assert_alike(model, trained(by_hand(th.square)))
    model.save(tmp_path / "model")
    for cls, kind in ((FeedsInAHelper, "Tensor"), (DQN, "Marked")):
        loaded = cls.load(tmp_path / "model", model.env)
        loaded.replay_buffer.add_from(model.replay_buffer)
        sample = loaded.replay_buffer.sample
        kinds = []

        def noting(*args, sample=sample, kinds=kinds, **kwargs):
            batch = sample(*args, **kwargs)
            kinds.append(type(batch.rewards).__name__)
            return batch

        loaded.replay_buffer.sample = noting
        loaded.learn(4, reset_num_timesteps=False)
        assert kinds == [kind] * 2


def test_its_own_progress_is_kept():
    class Halfway(FeedsInTrain):
        def train(self, *args, **kwargs):
            self.replay_buffer.set_progress(0.5)
            super().train(*args, **kwargs)

    assert trained(Halfway, {"beta": (0, 1)}).replay_buffer.beta == 0.5


def test_first_priorities_from_elsewhere_do_not_count():
    class Resetting(with_loss(SQUARED["mse_loss"])):
        def _store_transition(self, *args):
            super()._store_transition(*args)
            self.replay_buffer.update_priorities(np.arange(self.num_timesteps), priorities(self))

    replay = REPLAY | {"epsilon": 0}
    assert_alike(trained(Resetting, replay), trained(by_hand(th.square), replay))


def test_weights_are_applied_where_no_errors_are_needed():
    replay = {"prioritization": "uniform", "rewarded_share": 0.5, "reward_threshold": 1, "beta": 1}
    for way in ("mse_loss", "weighted already"):
        model = trained(with_loss(SQUARED[way]), replay)
        expected = trained(by_hand(th.square), replay).policy.parameters_to_vector()
        assert model.policy.parameters_to_vector() == pytest.approx(expected, abs=1e-6)


ORDER = th.arange(BATCH).roll(1)
UNSERVABLE = {
    "through NumPy": lambda batch, values, later: functional.mse_loss(values, th.tensor(batch.rewards.numpy()) + later),
    "another loss": lambda batch, values, later: -(values * (batch.rewards + later)).mean(),
    "shuffled": lambda batch, values, later: functional.mse_loss(values[ORDER], (batch.rewards + later)[ORDER]),
    "rolled": lambda batch, values, later: functional.mse_loss(values.roll(1), (batch.rewards + later).roll(1)),
    "gathered": lambda batch, values, later: functional.mse_loss(
        values[ORDER], (batch.rewards + later).gather(0, ORDER[:, None])
    ),
    "some rows": lambda batch, values, later: functional.mse_loss(values[:4], (batch.rewards + later)[:4]),
    "twice the rows": lambda batch, values, _: (th.cat([values] * 2) - th.cat([batch.rewards] * 2)).square().mean(),
    "every row with every other": lambda batch, values, _: (values - batch.rewards.flatten()).square().mean(),
}


@pytest.mark.parametrize("way", UNSERVABLE)
def test_any_other_train_is_refused_by_its_second_batch(way):
    model = untrained(with_loss(UNSERVABLE[way]))
    before = priorities(model)
    with pytest.raises(TypeError, match="update_priorities"):
        model.learn(24, reset_num_timesteps=False)
    assert model._n_updates == 1
    assert_same(priorities(model)[:20], before)
    assert trained(with_loss(UNSERVABLE[way]), {}, replay_buffer_class=SumTreeReplayBuffer)._n_updates == 12


def test_sequences_that_give_no_errors_are_refused():
    class Sequences(DQN):
        def train(self, gradient_steps, batch_size=100):
            self.replay_buffer.sample_sequences(batch_size, 3)

    with pytest.raises(TypeError, match="update_priorities"):
        trained(Sequences)


def test_lap_exchanges_the_loss_and_refuses_a_subtraction():
    replay = {"prioritization": "lap"}
    assert_alike(trained(with_loss(SQUARED["mse_loss"]), replay), trained(by_hand(huber), replay))
    with pytest.raises(ValueError, match=r"'lap'.*update_priorities"):
        trained(with_loss(SQUARED["less the target"]), replay)


def test_a_train_of_another_name_is_served():
    def steps(model, gradient_steps, batch_size):
        for _ in range(gradient_steps):
            model.learn_from(model.replay_buffer.sample(batch_size))

    assert_alike(
        trained(type("Alias", (with_loss(SQUARED["mse_loss"]),), {"train": steps})), trained(by_hand(th.square))
    )


def test_draws_in_another_thread_are_refused():
    class Threaded(with_loss(SQUARED["mse_loss"])):
        def train(self, gradient_steps, batch_size=100):
            with ThreadPoolExecutor(1) as pool:
                self.learn_from(pool.submit(self.replay_buffer.sample, batch_size).result())
            self._n_updates += 1

    with pytest.raises(TypeError, match=r"another thread.*update_priorities"):
        trained(Threaded)


def test_errors_may_come_back_late_through_a_helper_and_from_another_loss():
    class Late(Own):
        waiting = None

        def learn_from(self, batch):
            assert type(batch.rewards) is th.Tensor
            if self.waiting is not None:
                self.replay_buffer.update_priorities(self.waiting, np.full(BATCH, 7))
            self.waiting = batch.indices

    assert 7 in priorities(trained(Late, REPLAY | {"epsilon": 0}))


@pytest.mark.parametrize("is_expanded", [True, False])
def test_quantiles_in_any_layout_give_the_error_of_their_means(is_expanded):
    class Quantiles(Own):
        def learn_from(self, batch):
            values = th.tensor([0.0, 4.0], requires_grad=True).repeat(BATCH, 1)
            target = batch.rewards + th.tensor([0.0, 1.0, 5.0]).repeat(BATCH, 1)
            if is_expanded:
                functional.smooth_l1_loss(*th.broadcast_tensors(values[:, :, None], target[:, None])).backward()
            else:
                (target.t().unsqueeze(-1) - values).square().mean().backward()
            expected = batch.rewards.abs()[:, 0].tolist()
            assert self.replay_buffer.get_priorities(batch.indices) == pytest.approx(expected, abs=1e-4)
            self._n_updates += 1

    assert trained(Quantiles)._n_updates == 24


def test_it_works_under_autocast():
    class Mixed(DQN):
        def train(self, *args, **kwargs):
            with th.autocast("cpu", th.bfloat16):
                super().train(*args, **kwargs)

    assert len(set(priorities(trained(Mixed))[20:])) > 5


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile asks each input for it
def test_a_compiled_loss_is_served():
    loss = th.compile(SQUARED["mse_loss"], backend="aot_eager")
    assert_alike(trained(with_loss(loss)), trained(by_hand(th.square)))
