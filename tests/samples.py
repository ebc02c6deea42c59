"""Runs the code samples of a manual or a docstring. Training is cut short, but not before it takes gradient steps."""

import re
import textwrap

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per import DQfD

FENCED = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
STEPS = 108
WARM_UP = 90


def samples_in(text):
    return [textwrap.dedent(sample) for sample in FENCED.findall(text)]


def run_samples(samples, source, folder, monkeypatch):
    """Run samples as one program in an empty folder, and check that each run of training has moved its weights.

    :param source: what a traceback calls the samples
    :return: how many runs of training they started
    """
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(folder))
    set_up = OffPolicyAlgorithm._setup_learn
    pretrain = DQfD.pretrain
    started = []

    def set_up_short_run(model, total_timesteps, *args, **kwargs):
        model.learning_starts = min(model.learning_starts, WARM_UP)
        started.append((model, model._n_updates, model.policy.parameters_to_vector()))
        return set_up(model, STEPS, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(OffPolicyAlgorithm, "_setup_learn", set_up_short_run)
        patch.setattr(DQfD, "pretrain", lambda model, gradient_steps: pretrain(model, 5))
        namespace = {"__name__": "__main__"}
        for sample in samples:
            exec(compile(sample, source, "exec"), namespace)

    for model, n_updates, weights in started:
        assert model._n_updates > n_updates
        assert 0 < np.abs(model.policy.parameters_to_vector() - weights).max() < np.inf
    return len(started)


def run_page(page, folder, monkeypatch, leave_out=lambda sample: False):
    """Run the samples of a manual's page, each of which may build on those before it."""
    samples = [sample for sample in samples_in(page.read_text("utf-8")) if not leave_out(sample)]
    assert samples
    n_runs = run_samples(samples, page.name, folder, monkeypatch)
    assert n_runs > 0 or not any("learn" in sample for sample in samples)
