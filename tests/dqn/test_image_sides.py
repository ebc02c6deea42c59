"""Images move along their sides, even where the channels outnumber the columns."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Noise
from stable_baselines3.common.vec_env import DummyVecEnv, VecTransposeImage

from sb3_per import PrioritizedDQN

pytestmark = pytest.mark.filterwarnings("ignore:Treating image space as channels-last")


def channels():
    """Each of its twelve channels is flat, so that only a shift across them changes it."""
    env = Noise(spaces.Box(0, 255, (20, 10, 12), np.uint8))
    env.observation_space.sample = lambda: np.broadcast_to(np.arange(12, dtype=np.uint8), (20, 10, 12)).copy()
    return env


@pytest.mark.parametrize("skips", [False, True])
def test_both_ways_to_shift_leave_the_channels_alone(skips):
    env = VecTransposeImage(DummyVecEnv([channels]), skip=skips)
    assert PrioritizedDQN("MlpPolicy", env, buffer_size=20, augment_images=True)._image_layouts == {None: skips}
    model = PrioritizedDQN("MlpPolicy", env, buffer_size=20, replay_buffer_kwargs={"random_shift": 4}).learn(20)
    batch = model.replay_buffer.sample(20)
    assert batch.observations.equal(model.replay_buffer.get(batch.indices).observations)
