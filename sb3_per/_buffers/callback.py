"""The explicit way to introduce a buffer to its model."""

from __future__ import annotations

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers.access import our_buffer, start_learning
from sb3_per._buffers.serving.handover import OwnsReplay


class PrioritizedReplayCallback(BaseCallback):
    """Introduces the model to its buffer at the start of ``learn()``, and refuses a buffer that is not ours.

    Training is the same without this callback, since the buffer finds its model at the first step.

    ```python
    from stable_baselines3 import DQN

    from sb3_per import PrioritizedReplayBuffer, PrioritizedReplayCallback

    model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=PrioritizedReplayBuffer)
    model.learn(200, callback=PrioritizedReplayCallback())
    ```

    :param verbose: as for any callback
    """

    model: OffPolicyAlgorithm

    def _init_callback(self) -> None:
        if not isinstance(self.model, OwnsReplay):
            our_buffer(self.model, "PrioritizedReplayCallback")
            start_learning(self.model)

    def _on_step(self) -> bool:
        return True
