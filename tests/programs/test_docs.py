"""The manual's code, page by page, with long training runs cut short."""

import re

import pytest
from helpers import ROOT
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per import DQfD

SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if SAMPLE.search(page.read_text("utf-8"))
]


@pytest.mark.filterwarnings("ignore:Loading a stock DQN", "ignore::UserWarning:minari")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    learn, pretrain = OffPolicyAlgorithm.learn, DQfD.pretrain
    monkeypatch.setattr(OffPolicyAlgorithm, "learn", lambda self, total_timesteps, **more: learn(self, 108, **more))
    monkeypatch.setattr(DQfD, "pretrain", lambda self, gradient_steps: pretrain(self, 5))
    namespace = {"__name__": "__main__"}
    for sample in SAMPLE.findall(page.read_text("utf-8")):
        exec(compile(sample, page.name, "exec"), namespace)
    assert "model" in namespace or "buffer" in namespace
