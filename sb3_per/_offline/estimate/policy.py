"""The policy that is judged: what it needs from a log, and which actions it takes there."""

from __future__ import annotations

import contextlib
import inspect
import random
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._buffers.stacking import stack_depth
from sb3_per._envs.masks import MaskFormat
from sb3_per._envs.statistics import normalizer_of
from sb3_per._networks.branches import ACTION_SPACES, branches_of
from sb3_per._networks.modes import evaluating
from sb3_per._offline.estimate.steps import Parts, space_of_column
from sb3_per._store.labels import folded, labels_by_decision
from sb3_per._store.layout import subspaces
from sb3_per._util import checks

_ROWS_AT_ONCE = 4_096
_HAS_MEMORY = (
    "estimate_return cannot judge a policy with a memory, such as an LSTM, since its actions depend on a past that "
    "the log does not have. Use a policy without one, with stacked frames if it needs a past"
)


class Predictor(Protocol):
    """Anything with SB3's ``predict``, which takes a batch of observations and returns actions and a state."""

    def predict(self, observation: Any, /, *, deterministic: bool = ...) -> tuple[Any, Any]: ...


class JudgedPolicy:
    """A model or any other predictor, which is asked about raw observations."""

    def __init__(self, predictor: Predictor, log: object) -> None:
        if not callable(getattr(predictor, "predict", None)):
            raise TypeError(
                "policy must be a model, or an object whose predict(obs, deterministic=True) returns actions and None, "
                f"got {type(predictor).__name__}"
            )
        if getattr(predictor, "_is_recurrent", False):
            raise ValueError(_HAS_MEMORY)
        self._predictor: Any = predictor
        self.observation_space = _space(predictor, log, "observation_space", "observations")
        self.action_space = _space(predictor, log, "action_space", "actions")
        self._labels = labels_by_decision(self.action_space)
        if getattr(predictor, "action_space", None) is None:
            _check_answers_are_plain(self._labels)
        self.needs_masks: bool = getattr(predictor, "action_masking", False)
        self._normalizer = _observations_normalizer(predictor) if isinstance(predictor, BaseAlgorithm) else None

    @property
    def frame_stack(self) -> int | Mapping[str, int]:
        """How many of the log's frames make one observation, if it has single frames."""
        buffer = getattr(self._predictor, "replay_buffer", None)
        if isinstance(buffer, SumTreeReplayBuffer):
            return store_of(buffer).options.frame_stack
        if isinstance(self._predictor, BaseAlgorithm) and self._predictor.env is not None:
            return stack_depth(self._predictor.env)
        return 1

    @property
    def mask_format(self) -> MaskFormat | None:
        """How to read the log's masks, or None if the policy plays without."""
        takes_masks = "action_masks" in inspect.signature(self._predictor.predict).parameters
        uses_masks = getattr(self._predictor, "action_masking", takes_masks)
        if not (uses_masks and isinstance(self.action_space, ACTION_SPACES)):
            return None
        return MaskFormat(branches_of(self.action_space), getattr(self._predictor, "_stack_depth", 1))

    def actions(self, observations: Parts, masks: np.ndarray | None, rows: np.ndarray, seed: int) -> np.ndarray:
        """Return the deterministic actions in these rows, as ``(len(rows), decisions)``."""
        n_decisions = int(np.prod(self.action_space.shape or ()))
        actions = np.empty((len(rows), n_decisions))
        network = getattr(self._predictor, "policy", self._predictor)
        networks = [network] if isinstance(network, th.nn.Module) else []
        with _seeded_globally(seed), evaluating(*networks):
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                some = rows[start : start + _ROWS_AT_ONCE]
                parts = {key: array[some] for key, array in observations.items()}
                given = self._predict(parts, None if masks is None else masks[some])
                if given.size != len(some) * n_decisions:
                    raise ValueError(
                        f"the policy's predict must return one action of {self.action_space} for each observation of "
                        f"a batch, but for {len(some):,} it returned the shape {given.shape}"
                    )
                actions[start : start + len(some)] = given.reshape(len(some), n_decisions)
        if not np.isfinite(actions).all():
            raise ValueError(
                "the policy's actions hold NaN or infinity. Fill the gaps in the log's observations if it has any; "
                "otherwise the policy's training has diverged"
            )
        return actions

    def _predict(self, parts: Parts, masks: np.ndarray | None) -> np.ndarray:
        observations: Any = parts.get(None, parts)
        if self._normalizer is not None:
            observations = self._normalizer.normalize_obs(observations)
        keywords = {} if masks is None else {"action_masks": masks}
        answer = self._predictor.predict(observations, deterministic=True, **keywords)
        if not (isinstance(answer, tuple) and len(answer) == 2):
            raise TypeError(
                "the policy's predict must return a pair, as SB3's does: end it with `return actions, None`"
            )
        actions, state = answer
        if state is not None:
            raise ValueError(_HAS_MEMORY)
        if self._labels and np.asarray(actions).dtype.kind in "UO":
            actions = _numbered(np.asarray(actions), self._labels)
        return checks.numeric_array("the policy's actions", actions)


def _check_answers_are_plain(by_decision: list[list[Any]]) -> None:
    """Refuse labels that could be taken for numbers, if a policy has no action space to say what it answers with."""
    for names in by_decision:
        if not isinstance(names[0], str) and list(names) != list(range(len(names))):
            raise ValueError(
                f"read_log has numbered the table's actions {names!r:.100} from 0, so a policy's answer could mean "
                "either. If it answers with the table's values, pass action_space= to read_log, which then keeps them. "
                "If it answers with positions in action_labels, set policy.action_space = log.action_space"
            )


def _numbered(answers: np.ndarray, labels: list[list[Any]]) -> np.ndarray:
    """Turn answers that are a table's labels into their numbers. Letter case and surrounding spaces do not matter."""
    columns = []
    for column, names in zip(answers.reshape(-1, len(labels)).T, labels, strict=True):
        numbers = {folded(str(name)): number for number, name in enumerate(names)}
        words = [folded(str(answer)) for answer in column]
        unknown = set(words) - numbers.keys()
        if unknown:
            raise ValueError(f"the policy chooses {min(unknown)!r}, which the log never has: it has {names!r:.200}")
        columns.append([numbers[word] for word in words])
    return np.array(columns).T


def _space(predictor: Predictor, log: object, name: str, column: str) -> spaces.Space:
    for owner in (predictor, log):
        space = getattr(owner, name, None)
        if space is not None:
            return space
    return space_of_column(log, column)


def _observations_normalizer(model: BaseAlgorithm) -> VecNormalize | None:
    """Return what scales the model's observations: its env's wrapper, or else the one that its file has kept."""
    normalizer = normalizer_of(model)
    if normalizer is None or not normalizer.norm_obs:
        return None
    inner = subspaces(normalizer.observation_space)
    for key, space in subspaces(model.observation_space).items():
        if key not in inner or inner[key].shape != space.shape:
            raise ValueError(
                "a wrapper outside the model's VecNormalize changes the observations, so the log's cannot be "
                "normalised as in training. Train with VecNormalize outermost: VecNormalize(VecFrameStack(env, 4))"
            )
    return normalizer


@contextlib.contextmanager
def _seeded_globally(seed: int) -> Iterator[None]:
    """Seed the global generators, from which a policy may draw, and put them back afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = th.get_rng_state()
    try:
        random.seed(seed)
        np.random.seed(seed)
        th.default_generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        th.set_rng_state(torch_state)
