"""DQN that uses what our buffers offer."""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

import gymnasium as gym
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy
from torch.nn import functional

from sb3_per._algorithms import speedups
from sb3_per._buffers.batches import ReplaySamples
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of, with_n_envs
from sb3_per._buffers.presets import PrioritizedReplayBuffer
from sb3_per._datasets.buffers import check_same_spaces
from sb3_per._policies.dueling import with_dueling_option
from sb3_per._registry import get_buffer_class
from sb3_per._store.files.container import SIGNATURE
from sb3_per._training import handover
from sb3_per._util import checks
from sb3_per._util.atomic import replacing
from sb3_per._util.public import public
from sb3_per._util.warn import warn

_Model = TypeVar("_Model", bound="PrioritizedDQN")
RowLoss = Callable[[ReplaySamples, th.Tensor, th.Tensor], th.Tensor]

_STOCK_BUFFERS = (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
_REDUCIBLE_EPSILON = 0.01


@public
class PrioritizedDQN(DQN):
    """SB3's ``DQN`` with importance weights, TD errors fed back as priorities, and Double Q-learning.

    It takes all of ``DQN``'s arguments, and gives its buffer ``gamma``, ``n_steps`` and the env's stack depth.
    ``replay_buffer_class`` defaults to ``PrioritizedReplayBuffer`` and may be a registered name.
    ``policy_kwargs={"dueling": True}`` gives dueling heads.

    To change the algorithm, override ``compute_target``, ``compute_loss`` or ``compute_priority``.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a policy class
    :param env: the environment, or its id
    :param double_q: whether the online network chooses the action that the target network values
    :param priority_signal: ``"td"``, or ``"reducible"``: the online network's loss less the target network's
    """

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: gym.Env | VecEnv | str,
        *args: Any,
        double_q: bool = True,
        priority_signal: str = "td",
        **kwargs: Any,
    ) -> None:
        self.double_q = double_q
        self.priority_signal = priority_signal
        self._stack_depth = 1
        super().__init__(policy, env, *args, **kwargs)

    # The algorithm

    def compute_target(self, batch: ReplaySamples) -> th.Tensor:
        """The values, ``(B, 1)``, towards which the Q-values of the batch's actions move. Runs without gradients."""
        next_values = self.q_net_target(batch.next_observations)
        if self.double_q:
            with self._without_batch_statistics():
                best = next_values.gather(1, self.q_net(batch.next_observations).argmax(dim=1, keepdim=True))
        else:
            best = next_values.amax(dim=1, keepdim=True)
        discounts = self.gamma if batch.discounts is None else batch.discounts
        return th.addcmul(batch.rewards, best, (1 - batch.dones) * discounts)

    def compute_loss(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Each row's loss, ``(B, 1)``, before importance weights.

        :param batch: the transitions
        :param q_values: ``(B, n_actions)``
        :param targets: from ``compute_target``
        """
        delta = handover.lap_threshold(self.replay_buffer) or 1.0
        return functional.huber_loss(q_values.gather(1, batch.actions.long()), targets, reduction="none", delta=delta)

    def compute_priority(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Each row's error, ``(B, 1)``, for ``update_priorities``. Runs without gradients."""
        return self._priority_signal(batch, q_values, targets, self.compute_loss)

    def _priority_signal(
        self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor, loss: RowLoss
    ) -> th.Tensor:
        if self.priority_signal == "td":
            return targets - q_values.gather(1, batch.actions.long())
        irreducible = loss(batch, self.q_net_target(batch.observations), targets)
        return (loss(batch, q_values, targets) - irreducible).clamp(min=0)

    def _batch_loss(self, batch: ReplaySamples, row_losses: th.Tensor) -> th.Tensor:
        if row_losses.numel() != len(batch.rewards):
            raise ValueError(f"compute_loss must return one loss per row, got shape {tuple(row_losses.shape)}")
        if not isinstance(self.replay_buffer, SumTreeReplayBuffer):
            return row_losses.mean()
        return (row_losses.reshape(-1, 1) * batch.weights).mean()

    @contextlib.contextmanager
    def _without_batch_statistics(self) -> Iterator[None]:
        """Choosing actions must not move batch normalisation's running averages."""
        switch = bool(self.batch_norm_stats) and self.q_net.training
        if switch:
            self.q_net.set_training_mode(False)
        try:
            yield
        finally:
            if switch:
                self.q_net.set_training_mode(True)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take gradient steps on weighted batches, and feed their errors back."""
        self._train(gradient_steps, batch_size)

    def _train(self, gradient_steps: int, batch_size: int, **sampling: Any) -> None:
        buffer: Any = self.replay_buffer
        is_ours = isinstance(buffer, SumTreeReplayBuffer)
        if is_ours:
            buffer.set_progress(self._current_progress_remaining)
        if not self.q_net.training:
            self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        parameters = [parameter for group in self.policy.optimizer.param_groups for parameter in group["params"]]
        feeds_back = is_ours and store_of(buffer).options.prioritization != "uniform"

        total_loss = 0.0
        for _ in range(gradient_steps):
            batch = buffer.sample(batch_size, env=self._vec_normalize_env, **sampling)
            if is_ours:
                batch = speedups.channels_last(batch, self.q_net.features_extractor)
            total_loss += self._gradient_step(batch, parameters, feeds_back)
            self._n_updates += 1

        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", total_loss / max(gradient_steps, 1))
        if is_ours and not handover.has_stats(self.logger):
            handover.log_stats(self.logger, buffer)

    def _gradient_step(self, batch: ReplaySamples, parameters: list[th.Tensor], feeds_back: bool) -> float:
        with th.no_grad():
            targets = self.compute_target(batch)
        q_values = self.q_net(batch.observations)
        loss = self._batch_loss(batch, self.compute_loss(batch, q_values, targets))
        for parameter in parameters:
            parameter.grad = None
        loss.backward()

        with th.no_grad():
            speedups.clip_gradients(parameters, self.max_grad_norm)
            if feeds_back:
                # One read from the device serves the priorities and the log. It comes before the optimiser's
                # step so that an error that is not finite stops training with the network intact.
                errors = self.compute_priority(batch, q_values, targets)
                values = checks.numeric_array("errors", th.cat((errors.reshape(-1), loss.reshape(1))))
                cast(SumTreeReplayBuffer, self.replay_buffer).update_priorities(batch.indices, values[:-1])
        self.policy.optimizer.step()
        return float(values[-1]) if feeds_back else loss.item()

    # Setting up

    def _setup_model(self) -> None:
        self.double_q = checks.flag("double_q", self.double_q)
        checks.choice("priority_signal", self.priority_signal, ("td", "reducible"))
        self._choose_buffer_class()
        if self.env is not None:
            self._stack_depth = handover.stack_depth(self.env)

        # SB3 builds the buffer and the policy from these attributes, which are saved as the user gave them.
        temporary: dict[str, Any] = {}
        if self._uses_our_buffer():
            temporary |= {"replay_buffer_kwargs": self._buffer_keywords(), "n_steps": 1}
        else:
            warn(
                f"{cast(type, self.replay_buffer_class).__name__} is not one of sb3-per's buffers, so "
                f"{type(self).__name__} trains without priorities or importance weights."
            )
        if "dueling" in self.policy_kwargs:
            checks.flag("policy_kwargs['dueling']", self.policy_kwargs["dueling"])
            temporary["policy_class"] = with_dueling_option(self.policy_class)
        given = {name: getattr(self, name) for name in temporary}
        vars(self).update(temporary)
        try:
            super()._setup_model()
        finally:
            vars(self).update(given)
        if not {"optimizer_class", "optimizer_kwargs"} & self.policy_kwargs.keys():
            self.policy.optimizer = speedups.fused(self.policy.optimizer, self.device)
        self._sb3_per_format = 1

    def _choose_buffer_class(self) -> None:
        if isinstance(self.replay_buffer_class, str):
            self.replay_buffer_class = get_buffer_class(self.replay_buffer_class)
        elif self.replay_buffer_class is None:
            self.replay_buffer_class = PrioritizedReplayBuffer
        overridden = vars(self).pop("_overridden_by_load", None)
        if overridden is None or hasattr(self, "_sb3_per_format"):
            return
        # A stock DQN's file
        changes = [f"double_q is {self.double_q}"]
        if self.replay_buffer_class in _STOCK_BUFFERS and "replay_buffer_class" not in overridden:
            changes.insert(0, f"PrioritizedReplayBuffer replaces {self.replay_buffer_class.__name__}")
            self.replay_buffer_class = PrioritizedReplayBuffer
        written = {"n_steps", "gamma"} & self.replay_buffer_kwargs.keys()
        if self.n_steps > 1 and written and self._uses_our_buffer() and "replay_buffer_kwargs" not in overridden:
            changes.append(f"{' and '.join(sorted(written))} now come from the model, not from replay_buffer_kwargs")
            self.replay_buffer_kwargs = {k: v for k, v in self.replay_buffer_kwargs.items() if k not in written}
        if self._uses_our_buffer():
            warn(f"Loading a stock DQN as {type(self).__name__}: {'; '.join(changes)}.")

    def _uses_our_buffer(self) -> bool:
        return issubclass(cast(type, self.replay_buffer_class), SumTreeReplayBuffer)

    def _buffer_keywords(self) -> dict[str, Any]:
        keywords = {**self.replay_buffer_kwargs, **handover.return_settings(self)}
        if self._stack_depth > 1:
            keywords.setdefault("frame_stack", self._stack_depth)
        if self.priority_signal == "reducible" and keywords.get("prioritization") != "lap":
            keywords.setdefault("epsilon", _REDUCIBLE_EPSILON)
        if hasattr(self, "_sb3_per_format") and isinstance(keywords.get("streams"), dict):
            # A model is often loaded with one env, just to play.
            keywords["streams"] = {
                name: {**settings, "envs": [env for env in settings["envs"] if env < self.n_envs]}
                if settings and settings.get("envs") is not None
                else settings
                for name, settings in keywords["streams"].items()
            }
        return keywords

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        buffer = self.replay_buffer
        if isinstance(buffer, SumTreeReplayBuffer):
            handover.hand_over(self, buffer, self._buffer_keywords())
        result = super()._setup_learn(*args, **kwargs)
        if isinstance(buffer, SumTreeReplayBuffer):
            handover.start_learning(self, buffer)
            handover.warn_if_resuming_empty(self, buffer.n_transitions == 0)
        return result

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout can pass the end of the run, where a falling learning rate would turn negative.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def dump_logs(self) -> None:
        """Write SB3's log, with the buffer's ``stats()`` under ``replay/``."""
        if isinstance(self.replay_buffer, SumTreeReplayBuffer):
            handover.log_stats(self.logger, self.replay_buffer)
        super().dump_logs()

    # Saving

    @classmethod
    def load(
        cls: type[_Model],
        path: str | Path | io.BufferedIOBase,
        env: gym.Env | VecEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> _Model:
        """As in SB3. A stock DQN's file loads too, and then trains with priorities."""
        overridden = {*kwargs, *(custom_objects or ())}
        return super().load(path, env, device, custom_objects, *args, _overridden_by_load=overridden, **kwargs)

    def save_replay_buffer(self, path: str | Path | io.BufferedIOBase) -> None:
        """As in SB3, but an interrupted save leaves the previous file whole."""
        if not isinstance(path, (str, Path)):
            return super().save_replay_buffer(path)
        with replacing(path if Path(path).suffix else f"{path}.pkl") as file:
            pickle.dump(self.replay_buffer, file, pickle.HIGHEST_PROTOCOL)

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """Load one of our buffers, pickled or written by its ``save``, or convert a stock one.

        The buffer is adapted to the model's ``n_envs``. If this raises, the model keeps the buffer it had.
        """
        current = self.replay_buffer
        try:
            loaded = self._read_buffer(path, truncate_last_traj)
        finally:
            self.replay_buffer = current
        if type(loaded) in _STOCK_BUFFERS and self._uses_our_buffer():
            loaded = self._converted(loaded)
        if isinstance(loaded, SumTreeReplayBuffer):
            if loaded.n_envs != self.n_envs:
                loaded = with_n_envs(loaded, self.n_envs)
            self._adopt_buffer(loaded)
        else:
            if self._uses_our_buffer():
                warn(f"The loaded {type(loaded).__name__} has no priorities, so training uses none.")
            self.replay_buffer = loaded

    def _read_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool) -> ReplayBuffer:
        file = open_path(path, "r", suffix="pkl")
        with file if file is not path else contextlib.nullcontext():
            start, signature = file.tell(), file.read(len(SIGNATURE))
            file.seek(start)
            if signature == SIGNATURE:
                return SumTreeReplayBuffer.load(cast(BinaryIO, file), self.device, n_envs=self.n_envs)
            try:
                super().load_replay_buffer(file, truncate_last_traj)
            except (pickle.UnpicklingError, EOFError, AssertionError) as error:
                raise ValueError(f"{path} is cut short or is no saved replay buffer: {error}") from error
            return cast(ReplayBuffer, self.replay_buffer)

    def _converted(self, stock: ReplayBuffer) -> SumTreeReplayBuffer:
        cls = cast(type[SumTreeReplayBuffer], self.replay_buffer_class)
        spaces = self.observation_space, self.action_space
        buffer = cls(self.buffer_size, *spaces, device=self.device, n_envs=self.n_envs, **self._buffer_keywords())
        fallback = store_of(buffer).router.fallback
        if fallback is None:
            raise ValueError(
                "a stock buffer has no streams: unpickle it, and call replay_buffer.add_from(it, stream=...)"
            )
        buffer.add_from(stock, stream=buffer.stream_names[fallback])
        return buffer

    def _adopt_buffer(self, buffer: SumTreeReplayBuffer) -> None:
        check_same_spaces(buffer, self)
        handover.hand_over(self, buffer, self._buffer_keywords())
        self.replay_buffer = buffer
