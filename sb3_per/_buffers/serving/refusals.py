"""The errors for a model whose training the buffer cannot serve."""

from __future__ import annotations

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

_OWN_WAY = "multiply each row's loss by batch.weights and call replay_buffer.update_priorities(batch.indices, errors)"
_UNIFORM = "use replay_buffer_class=sb3_per.SumTreeReplayBuffer, which needs neither weights nor errors"


def check_trains_itself(model: OffPolicyAlgorithm, needed_by: str) -> None:
    """Refuse a model under RL Zoo's ``ParallelTrainCallback``, which trains a copy of it on a copy of the buffer."""
    replaced_train = vars(model).get("train")
    module = getattr(replaced_train, "__globals__", {}).get("__name__")
    if module == "rl_zoo3.callbacks":
        raise TypeError(
            f"{needed_by} cannot serve this {type(model).__name__}: its train() has been replaced by RL Zoo's "
            "ParallelTrainCallback, which trains a copy. Use only one of them"
        )


def check_can_give_errors(model: OffPolicyAlgorithm) -> None:
    """Refuse at the start of training what would otherwise be refused only after ``learning_starts``, or never."""
    check_trains_itself(model, "prioritized replay")
    if type(model).train.__module__.startswith("sbx."):
        raise TypeError(
            f"SBX's {type(model).__name__} trains in JAX, where the buffer cannot weight the loss or read the errors "
            f"for priorities. For n-step returns, stacks and streams without priorities, {_UNIFORM}. Or override "
            f"train(), and there {_OWN_WAY}"
        )


def unseen_training(model: OffPolicyAlgorithm) -> TypeError:
    """Return the error for a model that learns from batches which are drawn outside its ``train()``."""
    return TypeError(
        f"this {type(model).__name__} takes gradient steps on batches that its train() does not draw itself, as in "
        f"another thread, so the replay buffer cannot weight them or read their errors. There, {_OWN_WAY}. "
        f"Or {_UNIFORM}"
    )


def lap_without_loss_function(model: OffPolicyAlgorithm) -> ValueError:
    """Return the error for a ``train()`` that calls no loss function, which LAP would exchange for Huber's."""
    name = type(model).__name__
    return ValueError(
        f"prioritization='lap' needs the Huber loss on one value, and {name}.train() subtracts its targets itself, "
        f"as critics of quantiles do. Use 'proportional' or 'rank', call one of torch's losses, or {_OWN_WAY}"
    )


def no_td_error(model: OffPolicyAlgorithm) -> TypeError:
    """Return the error for a ``train()`` in which the buffer has found no TD error."""
    if any(cls.__module__.startswith("sbx.") for cls in type(model).__mro__):
        reason = "it trains in JAX"
    else:
        reason = (
            "no gradient came from comparing values with a target made from all of batch.rewards, in their order, by "
            "mse_loss, smooth_l1_loss, huber_loss or l1_loss, or by subtracting the detached target"
        )
    name = type(model).__name__
    return TypeError(
        f"the replay buffer cannot weight the loss of {name}.train() or read its errors, since {reason}. In train(), "
        f"{_OWN_WAY}. Or {_UNIFORM}"
    )
