"""Rainbow (Hessel et al. 2018)."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import gymnasium as gym
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_per._algorithms.dqn import PrioritizedDQN
from sb3_per._algorithms.setup import with_defaults
from sb3_per._buffers.batches import ReplaySamples
from sb3_per._policies.noisy import fresh_noise
from sb3_per._policies.rainbow import (
    RainbowCnnPolicy,
    RainbowMlpPolicy,
    RainbowMultiInputPolicy,
    RainbowParts,
    RainbowQNetwork,
)
from sb3_per._util import checks
from sb3_per._util.public import public
from sb3_per._util.warn import warn

_DEFAULTS = {"learning_rate": 6.25e-5, "learning_starts": 20_000, "n_steps": 3, "target_update_interval": 8_000}
_WITH_NOISE = {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0}
_PARTS = ("n_atoms", "v_min", "v_max", "noisy", "noise_std")
_MOST_ATOMS = 10_000
_TARGETS_TO_JUDGE_BY = 500


def project(returns: th.Tensor, chances: th.Tensor, v_min: float, v_max: float) -> th.Tensor:
    """Each of ``(B, n_atoms)`` returns gives its chance to the two atoms around it, by nearness."""
    last = chances.shape[1] - 1
    places = ((returns - v_min) * (last / (v_max - v_min))).clamp_(0, last)
    # The upper atom is the lower one plus 1, not a ceiling, which would lose the mass that falls on an atom.
    lower = places.nan_to_num().long().clamp_(max=last - 1)
    upper_parts = chances * (places - lower)
    return th.zeros_like(chances).scatter_add_(1, lower, chances - upper_parts).scatter_add_(1, lower + 1, upper_parts)


@public
class Rainbow(PrioritizedDQN):
    """``PrioritizedDQN`` with a distribution over returns, noisy layers and dueling heads.

    Its defaults are the paper's, for Atari: ``learning_rate=6.25e-5``, ``learning_starts=20_000``, ``n_steps=3``,
    ``target_update_interval=8_000``, Adam's epsilon 1.5e-4, in the buffer ``alpha=0.5``, and with ``noisy`` no
    epsilon-greedy exploration.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, or a subclass of Rainbow's policies
    :param env: the environment, or its id
    :param n_atoms: how many returns the distribution has; 1 for plain Q-values
    :param v_min: the least of them
    :param v_max: the greatest. Discounted returns beyond the two are clipped.
    :param noisy: whether to explore by noise on the weights
    :param noise_std: its first scale
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": RainbowMlpPolicy,
        "CnnPolicy": RainbowCnnPolicy,
        "MultiInputPolicy": RainbowMultiInputPolicy,
    }
    q_net: RainbowQNetwork
    q_net_target: RainbowQNetwork

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: gym.Env | VecEnv | str,
        *args: Any,
        n_atoms: int = 51,
        v_min: float = -10.0,
        v_max: float = 10.0,
        noisy: bool = True,
        noise_std: float = 0.5,
        **kwargs: Any,
    ) -> None:
        self.n_atoms, self.v_min, self.v_max, self.noisy, self.noise_std = n_atoms, v_min, v_max, noisy, noise_std
        keywords = with_defaults(_DEFAULTS | (_WITH_NOISE if noisy else {}), args, kwargs)
        self._may_start_too_late = "learning_starts" in keywords.keys() - kwargs.keys()
        self._target_means: list[th.Tensor] | None = []  # None once they have been warned about
        super().__init__(policy, env, *args, **keywords)

    def _setup_model(self) -> None:
        self.n_atoms, self.noisy = (
            checks.integer("n_atoms", self.n_atoms, 1, _MOST_ATOMS),
            checks.flag("noisy", self.noisy),
        )
        self.v_min, self.v_max = (checks.number(name, getattr(self, name), -math.inf) for name in ("v_min", "v_max"))
        self.noise_std = checks.number("noise_std", self.noise_std)
        if self.v_min >= self.v_max:
            raise ValueError(f"v_min must be less than v_max, got {self.v_min} and {self.v_max}")
        super()._setup_model()

    def _policy_settings(self) -> dict[str, Any]:
        if not issubclass(self.policy_class, RainbowParts):
            raise TypeError(
                f"Rainbow needs one of its own policies, not {self.policy_class.__name__}: pass a name such as "
                "'MlpPolicy', or a subclass of sb3_per.RainbowMlpPolicy"
            )
        if misplaced := self.policy_kwargs.keys() & _PARTS:
            raise TypeError(f"pass {' and '.join(sorted(misplaced))} to Rainbow itself, not in policy_kwargs")
        return {"policy_kwargs": self.policy_kwargs | {name: getattr(self, name) for name in _PARTS}}

    def _buffer_keywords(self) -> dict[str, Any]:
        keywords = super()._buffer_keywords()
        return (
            {"alpha": 0.5, **keywords} if keywords.get("prioritization", "proportional") == "proportional" else keywords
        )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_target_means"]

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        total, callback = super()._setup_learn(*args, **kwargs)
        if self._may_start_too_late and total <= self.learning_starts == _DEFAULTS["learning_starts"]:
            self._may_start_too_late = False
            warn(
                f"This run ends at step {total:,}, before Rainbow starts to learn: its defaults are for Atari. "
                f"Pass a lower learning_starts than {self.learning_starts:,}, and see the manual for other settings."
            )
        return total, callback

    def compute_target(self, batch: ReplaySamples) -> th.Tensor:
        """``(B, n_atoms)``: the distribution of the return, projected onto the atoms."""
        if self.n_atoms == 1:
            return super().compute_target(batch)
        support, chances = self.q_net.support, self.q_net_target.distribution(batch.next_observations)
        chances = _of_actions(chances, self._next_actions(batch, chances @ support))
        returns = th.addcmul(batch.rewards, self._discounts(batch), support)
        if self._target_means is not None:
            self._watch_range(self._target_means, (returns * chances).sum(dim=1))
        return project(returns, chances, self.v_min, self.v_max)

    def compute_loss(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """The cross-entropy. Here ``q_values`` are log-probabilities, ``(B, n_actions, n_atoms)``."""
        if self.n_atoms == 1:
            return super().compute_loss(batch, q_values, targets)
        return -(targets * _of_actions(q_values, batch.actions.long())).sum(dim=1, keepdim=True)

    def compute_priority(self, batch: ReplaySamples, q_values: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """The KL divergence of the network's distribution from the target."""
        if self.n_atoms == 1 or self.priority_signal != "td":
            return super().compute_priority(batch, q_values, targets)
        terms = th.xlogy(targets, targets) - targets * _of_actions(q_values, batch.actions.long())
        return terms.sum(dim=1, keepdim=True).clamp_(min=0)

    def _outputs(self, network: Any, obs: Any) -> th.Tensor:
        return network(obs) if self.n_atoms == 1 else network.log_distribution(obs)

    def _gradient_step(self, *args: Any) -> float:
        with fresh_noise(self.q_net.noisy_layers + self.q_net_target.noisy_layers):
            return super()._gradient_step(*args)

    def _watch_range(self, seen: list[th.Tensor], means: th.Tensor) -> None:
        seen.append(means.detach())
        if sum(map(len, seen)) < _TARGETS_TO_JUDGE_BY:
            return
        means, self._target_means = th.cat(seen).cpu(), []
        slack = 1e-4 * (self.v_max - self.v_min)  # for rounding
        if (share := ((means < self.v_min - slack) | (means > self.v_max + slack)).float().mean()) > 0.1:
            self._target_means = None
            warn(
                f"{share:.0%} of Rainbow's targets lie outside [v_min, v_max] = [{self.v_min:g}, {self.v_max:g}], "
                f"where it cannot tell good from better. So far they range from {means.min():.3g} to "
                f"{means.max():.3g}: widen the two to cover every discounted return, or scale the rewards."
            )


def _of_actions(per_action: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """``(B, n_atoms)`` from ``(B, n_actions, n_atoms)`` and ``(B, 1)``."""
    return per_action.gather(1, actions.unsqueeze(2).expand(-1, 1, per_action.shape[2])).squeeze(1)
