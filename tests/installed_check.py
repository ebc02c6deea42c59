"""Run after installing a build: it must be whole, come from site-packages, and train."""

import tempfile
from importlib.resources import files
from pathlib import Path

import sb3_per

package = files("sb3_per")
assert "site-packages" in str(package), package
for name in (
    "py.typed",
    "__init__.pyi",
    "_core/engine.pyi",
    "_cli/zoo/hyperparams/per-dqn.yml",
    "_cli/zoo/presets.yml",
):
    assert (package / name).is_file(), name

algorithm = sb3_per.get_algorithm_class("per-dqn")
model = algorithm("MlpPolicy", "CartPole-v1", n_steps=3, replay_buffer_kwargs={"compress": True}).learn(600)
with tempfile.TemporaryDirectory() as directory:
    model.replay_buffer.save(Path(directory, "buffer"))
    loaded = sb3_per.SumTreeReplayBuffer.load(Path(directory, "buffer"))
assert (loaded.sample(8).indices == model.replay_buffer.sample(8).indices).all()
print(f"sb3-per {sb3_per.__version__} works from {package}")
