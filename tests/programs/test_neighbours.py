"""Other projects' own code, with one of our buffers in it."""

import importlib.util
import pickle

import numpy as np
import pytest
from helpers import python, succeeds

pytestmark = pytest.mark.slow

ZOO_SETTINGS = """
from sb3_per import PrioritizedReplayBuffer

hyperparams = {
    "Pendulum-v1": {
        "policy": "MlpPolicy",
        "n_timesteps": 120,
        "learning_starts": 20,
        "batch_size": 16,
        "buffer_size": 500,
        "gamma": 0.5,
        "n_steps": 3,
        "policy_kwargs": {"net_arch": [8]},
        "replay_buffer_class": PrioritizedReplayBuffer,
    }
}
"""


def test_rl_zoos_own_script(tmp_path):
    (tmp_path / "with_priorities.py").write_text(ZOO_SETTINGS)
    source = """
    import warnings
    from rl_zoo3.train import train

    warnings.filterwarnings("error", ".*n_steps")
    train()
    """
    flags = ["--algo", "sac", "--env", "Pendulum-v1", "--conf-file", "with_priorities", "--save-replay-buffer"]
    succeeds(python(source, *flags, "--eval-freq", "-1", "--device", "cpu", cwd=tmp_path))
    buffer = pickle.loads((tmp_path / "logs" / "sac" / "Pendulum-v1_1" / "replay_buffer.pkl").read_bytes())
    assert (buffer.n_steps, buffer.gamma, buffer.beta) == (3, 0.5, 1)
    assert len(np.unique(buffer.get_priorities(buffer.stored_indices()))) > 100


@pytest.mark.skipif(importlib.util.find_spec("sbx") is None, reason="needs sbx-rl, of the extra dev")
def test_sbx_gets_the_settings_and_is_refused_priorities():
    source = """
    import pytest
    import sbx

    import sb3_per

    settings = {"gamma": 0.5, "n_steps": 3, "learning_starts": 20, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
    model = sbx.SAC("MlpPolicy", "Pendulum-v1", replay_buffer_class=sb3_per.SumTreeReplayBuffer, **settings).learn(30)
    print(model._n_updates, model.replay_buffer.get([0]).discounts.item())

    class Subclass(sbx.SAC):
        def train(self, *args, **kwargs):
            super().train(*args, **kwargs)

    for cls, stored in ((sbx.SAC, 0), (Subclass, 22)):
        model = cls("MlpPolicy", "Pendulum-v1", replay_buffer_class=sb3_per.PrioritizedReplayBuffer, **settings)
        with pytest.raises(TypeError, match="JAX.*update_priorities"):
            model.learn(30)
        assert model.replay_buffer.n_transitions == stored
    """
    assert succeeds(python(source)).split() == ["10", "0.125"]
