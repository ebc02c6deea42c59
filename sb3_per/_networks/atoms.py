"""The range of a categorical head's returns: when it is too narrow, and how a network moves to another."""

from __future__ import annotations

import math

import torch as th

PAPERS_RANGE = (-10.0, 10.0)
_LEAST_OFFSET = -10.0  # of a new atom's logit, so that the atom can still learn a probability
_ROUNDING = 1e-4  # of the range's width

Range = tuple[float, float]


def clipped_probabilities(
    targets: th.Tensor, rewards: th.Tensor, discounts: th.Tensor, ends: Range, bonus: float = 0.0
) -> tuple[th.Tensor, th.Tensor]:
    """Give each row's probability on the lowest and on the highest atom, where its returns may lie beyond that atom.

    :param targets: the projected distributions, ``(B, n_atoms)``
    :param rewards: ``(B, 1)``
    :param discounts: ``(B, 1)``, with 0 at a termination
    :param ends: the returns that the two atoms stand for
    :param bonus: the most that a target adds to its reward, or takes from it
    """
    low, high = ends
    slack = _ROUNDING * (high - low)
    may_be_lower = rewards - bonus + discounts * low < low - slack
    may_be_higher = rewards + bonus + discounts * high > high + slack
    return targets[:, :1] * may_be_lower, targets[:, -1:] * may_be_higher


def around(reward_size: float) -> Range:
    """Give a first range for rewards of up to this size, with ends at about twice that. It is never the paper's."""
    end = 2.0 ** round(math.log2(2 * reward_size))
    return -end, end


def doubled_until(ends: Range, least: float, greatest: float) -> Range:
    """Double a range, each time towards one side, until these two returns lie strictly inside it."""
    low, high = ends
    while low >= least:
        low -= high - low
    while high <= greatest:
        high += high - low
    return low, high


def transfer(old: th.Tensor, new: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Give a matrix and offsets that turn logits on the old atoms into logits on the new ones.

    A new atom gets the mean logit of the old atoms around it, plus the logarithm of how many those are. Far from them
    all, it gets the nearest one's logit, less enough to leave it hardly any probability.
    """
    distances = (new[:, None] - old[None, :]).abs()
    spacing = th.maximum(old[1] - old[0], new[1] - new[0])
    nearness = (1 - distances / spacing).clamp_(min=0)
    totals = nearness.sum(dim=1, keepdim=True)
    nearest = th.zeros_like(nearness).scatter_(1, distances.argmin(dim=1, keepdim=True), 1.0)
    mixing = th.where(totals > 0, nearness / totals, nearest)
    return mixing, totals.squeeze(1).log().clamp_(min=_LEAST_OFFSET)
