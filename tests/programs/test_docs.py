"""The manual's code, page by page, with long training runs cut short, but not before they have taken gradient steps."""

import re
import signal

import numpy as np
import pytest
from helpers import EXPORTS, ROOT, assert_same
from models import all_bits
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per import DQfD, PrioritizedDQN

SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if SAMPLE.search(page.read_text("utf-8"))
]
TUTORIAL = ROOT / "docs" / "tutorial.md"
STEPS, WARM_UP = 108, 90


@pytest.mark.filterwarnings("ignore:Loading a stock DQN", "ignore::UserWarning:minari")
@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL], ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    set_up, pretrain, started = OffPolicyAlgorithm._setup_learn, DQfD.pretrain, []

    def shortened(model, total_timesteps, *args, **kwargs):
        model.learning_starts = min(model.learning_starts, WARM_UP)
        started.append((model, model._n_updates, model.policy.parameters_to_vector()))
        return set_up(model, STEPS, *args, **kwargs)

    monkeypatch.setattr(OffPolicyAlgorithm, "_setup_learn", shortened)
    monkeypatch.setattr(DQfD, "pretrain", lambda self, gradient_steps: pretrain(self, 5))
    namespace = {"__name__": "__main__"}
    for sample in SAMPLE.findall(text := page.read_text("utf-8")):
        exec(compile(sample, page.name, "exec"), namespace)
    assert "model" in namespace or "buffer" in namespace
    assert started or not any("learn" in sample for sample in SAMPLE.findall(text))
    for model, n_updates, weights in started:
        assert model._n_updates > n_updates
        assert 0 < np.abs(model.policy.parameters_to_vector() - weights).max() < np.inf


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # torch's exporter warns of its own code
def test_the_tutorial_does_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    samples = [sample for sample in SAMPLE.findall(TUTORIAL.read_text("utf-8")) if EXPORTS or "onnx" not in sample]
    exec("\n".join(samples).replace("20_000", "3_000"), names)
    assert {"curves.png", "day.png"} <= {path.name for path in tmp_path.iterdir()}
    assert (tmp_path / "room.onnx").exists() == EXPORTS
    assert names["score"](names["model"]) > names["score"](PrioritizedDQN("MlpPolicy", names["Room"](), seed=0))

    (tmp_path / "again").mkdir()
    monkeypatch.chdir(tmp_path / "again")
    train = PrioritizedDQN.train

    def interrupted(model, *args, **kwargs):
        if model.num_timesteps == 2_500:
            signal.raise_signal(signal.SIGINT)
        train(model, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(PrioritizedDQN, "train", interrupted)
        with pytest.raises(KeyboardInterrupt):
            names["train"]()
    assert_same(all_bits(names["train"]()), all_bits(names["model"]))
    assert capsys.readouterr().out.endswith("Starting at step 2500\n")
