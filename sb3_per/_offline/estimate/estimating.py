"""``estimate_return``: reads the log, asks the policy, fits both values and puts an interval on their difference."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import torch as th
from tqdm import tqdm

from sb3_per._offline.estimate.encoding import Encoded, Encoder, check_can_encode
from sb3_per._offline.estimate.fitting import fitted_values
from sb3_per._offline.estimate.policy import JudgedPolicy, Predictor
from sb3_per._offline.estimate.problems import encode_states, logged_problem, policy_problem
from sb3_per._offline.estimate.result import ReturnEstimate
from sb3_per._offline.estimate.steps import FEWEST_EPISODES, Steps, read_steps
from sb3_per._offline.estimate.support import LoggedActions
from sb3_per._util import checks

_N_SPLITS = 8
_POLICY_ROUNDS = 10
_LOGGED_ROUNDS = 4  # the log's own values need no extrapolation, so they settle sooner
# Student's 97.5% quantiles, by the number of episodes. With more episodes, the splits limit the degrees of freedom.
_T_QUANTILES = {5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31}
_MOST_UNTRIED = 0.5
# By how many typical rewards a step may be misjudged, for each kind of gap in the log.
_UNTRIED_ERROR = 2.0
_UNCOMBINED_ERROR = 0.25
_SHARED_ERROR = 0.25  # of the gain: all fits tend to overstate a large difference alike, which resampling cannot show


def estimate_return(
    policy: Predictor, log: object, *, gamma: float | None = None, seed: int | None = None, progress_bar: bool = False
) -> ReturnEstimate:
    """Estimate from a log alone what a policy would earn, and whether that is more than the logged actions earn.

    The method is fitted Q evaluation, and needs no tuning. Use episodes that the policy has not learned from. The
    observations must hold all that the logged actions were based on, or the estimate credits actions with its effects.

    Sixteen small networks each learn from half of the episodes, and their spread gives the interval. It widens further
    where the log hardly has the policy's action in such a state. If all of the longest episodes terminate, and there
    are at least five of them, their length is taken for a deadline. Rows that ``read_log``'s ``episode`` gave one
    label are resampled together. Of a full buffer, each env's oldest episode is left out, since it has lost its start.

    ```python
    import numpy as np

    from sb3_per import estimate_return

    class BuyWhenCheap:
        def predict(self, prices, deterministic=True):
            return (prices[:, 0] < 100).astype(int), None

    prices = np.random.uniform(50, 150, (300, 1))
    bought = np.random.randint(2, size=300)
    profits = bought * (100 - prices[:, 0])
    log = {"observations": prices, "actions": bought, "rewards": profits, "terminals": np.ones(300, bool)}
    print(estimate_return(BuyWhenCheap(), log, gamma=0.9))
    ```

    :param policy: a model, which acts with its ``VecNormalize`` and the log's masks, or anything with SB3's
        ``predict``. Its deterministic actions are judged. It may have neither images nor a memory. For a table whose
        actions are text, it may answer with that text.
    :param log: whatever a buffer's ``add_from`` takes, with at least five episodes. A timeout is bootstrapped from.
    :param gamma: the discount; by default the model's
    :param seed: the same seed gives the same result
    :param progress_bar: whether to show one
    :raises ValueError: if the log has too little of what the policy does to judge it
    """
    judged = JudgedPolicy(policy, log)
    gamma = _checked_gamma(policy, gamma)
    rng = np.random.default_rng(None if seed is None else checks.integer("seed", seed, 0, 2**128))
    check_can_encode("observations", judged.observation_space)
    check_can_encode("actions", judged.action_space)
    # The caller may have turned gradients off, as in a callback.
    with th.inference_mode(False), th.enable_grad(), _progress(checks.flag("progress_bar", progress_bar)) as on_round:
        steps = read_steps(log, judged.observation_space, judged.action_space, judged.frame_stack, judged.mask_format)
        return _estimate(judged, steps, gamma, rng, on_round)


def _estimate(
    policy: JudgedPolicy, steps: Steps, gamma: float, rng: np.random.Generator, on_round: Callable[[], object]
) -> ReturnEstimate:
    samples = _halves(steps, rng)
    states, next_states = encode_states(steps, policy.observation_space)
    of_log, units = logged_problem(steps, states, next_states, gamma)

    logged = LoggedActions(steps.actions, policy.action_space, states, rng)
    chosen, next_chosen = _ask(policy, steps, logged, states, next_states, rng)
    logged.check_has(np.vstack([chosen, next_chosen]))
    gaps = logged.gaps(states, chosen, weights=gamma**steps.times)
    _check_mostly_tried(gaps.untried)

    encoder = Encoder([policy.action_space], [steps.actions])
    of_policy = policy_problem(
        of_log,
        actions=encoder.encode([steps.actions]),
        chosen=encoder.encode([chosen]),
        next_chosen=encoder.encode([next_chosen]),
        nearness=logged.nearness(chosen),
    )
    logged_values = units.scale * fitted_values(of_log, samples, _LOGGED_ROUNDS, rng, on_round)
    values = units.scale * fitted_values(of_policy, samples, _POLICY_ROUNDS, rng, on_round)

    # An estimate from half of the episodes varies around the whole log's as that does around the truth.
    quantile = _T_QUANTILES[min(steps.n_groups, max(_T_QUANTILES))]
    margin = quantile * float(np.std(values - logged_values, ddof=1))
    # Where the log has a gap, the fits can agree and all be wrong.
    length = min(of_log.horizon, 1 / max(1 - of_log.discounts.mean().item(), 1e-9))
    margin += length * units.scale * (_UNTRIED_ERROR * gaps.untried + _UNCOMBINED_ERROR * gaps.uncombined)
    gain = _middle(values) - _middle(logged_values)
    margin += _SHARED_ERROR * abs(gain)
    return ReturnEstimate(
        value=units.offset + _middle(values),
        logged_value=units.offset + _middle(logged_values),
        gain_low=gain - margin,
        gain_high=gain + margin,
        agreement=logged.agreement(chosen),
        gamma=gamma,
    )


def _checked_gamma(policy: Predictor, gamma: float | None) -> float:
    if gamma is None:
        gamma = getattr(policy, "gamma", None)
    if gamma is None:
        raise ValueError(f"this {type(policy).__name__} has no gamma, so pass the returns' discount, as in gamma=0.99")
    return checks.number("gamma", gamma, 0, 1)


def _halves(steps: Steps, rng: np.random.Generator) -> list[np.ndarray]:
    """Split the episodes in two at random, several times, and return the steps of each half."""
    count = steps.n_groups
    if count < FEWEST_EPISODES:
        raise ValueError(
            f"estimate_return needs at least {FEWEST_EPISODES} episodes to tell how sure it is, and the log has "
            f"{count}. Give it more, or cut long ones into pieces by marking timeouts, or with read_log's episode="
        )
    halves = []
    for _ in range(_N_SPLITS):
        is_in_first = (rng.permutation(count) < count // 2)[steps.groups]
        halves += [np.flatnonzero(is_in_first), np.flatnonzero(~is_in_first)]
    return halves


def _ask(
    policy: JudgedPolicy,
    steps: Steps,
    logged: LoggedActions,
    states: Encoded,
    next_states: Encoded,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the policy's action in each step's state, and in its next state."""
    masks = None
    next_masks = None
    if steps.masks is not None and steps.next_masks is not None and (steps.masks.any() or steps.next_masks.any()):
        masks = _completed(steps.masks, logged, states)
        next_masks = _completed(steps.next_masks, logged, next_states)
    elif policy.needs_masks:
        raise ValueError(
            "this model has action_masking=True, and the log does not say which actions were allowed: "
            "give it an 'action_mask' for each row, as with read_log's action_mask="
        )
    chosen = policy.actions(steps.observations, masks, np.arange(len(steps)), int(rng.integers(2**32)))
    # A step's next state is the next row's, unless an episode ends there. After a termination no action counts.
    next_chosen = np.roll(chosen, -1, axis=0)
    rows = np.flatnonzero(~steps.is_continued & ~steps.terminations)
    next_chosen[rows] = policy.actions(steps.next_observations, next_masks, rows, int(rng.integers(2**32)))
    return chosen, next_chosen


def _completed(masks: np.ndarray, logged: LoggedActions, states: Encoded) -> np.ndarray:
    """Where the log lacks a mask, as a buffer does at an episode's start, allow what was tried in such states."""
    return np.where(masks.any(axis=1, keepdims=True), masks, logged.tried(states))


def _check_mostly_tried(untried_share: float) -> None:
    if untried_share > _MOST_UNTRIED:
        raise ValueError(
            f"in {untried_share:.0%} of the steps the policy does what the log hardly ever does in such a state, so "
            "an estimate would be a guess. Log more varied actions, or keep the policy nearer to the log, "
            "with a larger conservative_weight or a CloningCallback"
        )


def _middle(values: np.ndarray) -> float:
    """Return the mean of the middle half, which a wild fit does not move."""
    quarter = len(values) // 4
    return float(np.sort(values)[quarter:-quarter].mean())


@contextlib.contextmanager
def _progress(is_shown: bool) -> Iterator[Callable[[], object]]:
    """Yield the function to call after each round."""
    if not is_shown:
        yield lambda: None
        return
    with tqdm(desc="Estimating the return", total=_LOGGED_ROUNDS + _POLICY_ROUNDS, unit=" rounds") as bar:
        yield bar.update
