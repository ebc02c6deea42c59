"""Prepares a model for a call of our loop, as the first lines of SB3's ``learn`` do."""

from __future__ import annotations

from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_per._buffers.access import start_learning
from sb3_per._buffers.serving.handover import OwnsReplay
from sb3_per._util.patching import temporarily


def set_up(
    model: OffPolicyAlgorithm,
    total_timesteps: int,
    callback: MaybeCallback,
    *,
    log_interval: int | None,
    tb_log_name: str,
    reset_num_timesteps: bool,
    progress_bar: bool,
) -> dict[str, Any]:
    """Set up the model, its buffer and its callbacks. The arguments are those of ``learn``.

    :return: the callbacks' first ``locals``, by SB3's names. ``"callback"`` is the root of all callbacks.
    """
    total_timesteps, root = model._setup_learn(
        total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
    )
    start_learning(model)
    return {
        "self": model,
        "total_timesteps": total_timesteps,
        "callback": root,
        "log_interval": log_interval,
        "tb_log_name": tb_log_name,
        "reset_num_timesteps": reset_num_timesteps,
        "progress_bar": progress_bar,
    }


def set_up_without_env(
    model: OffPolicyAlgorithm,
    total_timesteps: int,
    callback: MaybeCallback,
    *,
    log_interval: int | None,
    tb_log_name: str,
    reset_num_timesteps: bool,
    progress_bar: bool,
) -> dict[str, Any]:
    """Do what ``set_up`` does, for a feed that does not play in the model's env.

    The env is not reset. Where SB3 would have reset it, the model is left without a last observation, so that a later
    ``learn`` resets it. The callbacks are returned as they were given, and the caller sets them up.
    """
    if isinstance(model, OwnsReplay):
        model._store_stopped_step()
    with (
        temporarily(model, _init_callback=lambda given, *_: given, _vec_normalize_env=None),
        temporarily(model.env, reset=lambda: None),
    ):
        return set_up(
            model,
            total_timesteps,
            callback,
            log_interval=log_interval,
            tb_log_name=tb_log_name,
            reset_num_timesteps=reset_num_timesteps,
            progress_bar=progress_bar,
        )
