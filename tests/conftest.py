import importlib
import multiprocessing
import os
import signal
import sys

import numpy as np
import pytest
import torch as th

# For the programs that tests start, too: tests already run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
th.set_num_threads(1)
os.environ["MPLBACKEND"] = "agg"  # no windows; matplotlib reads it once, when SB3 imports it


def pytest_addoption(parser):
    parser.addoption("--standin", action="store_true", help="use standin.py as the second device, in place of CUDA")


def pytest_configure(config):
    if config.getoption("standin"):
        importlib.import_module("standin")  # which changes torch for the rest of the process


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("device")


@pytest.fixture
def device(request):
    """The name of a torch device other than the CPU."""
    if request.config.getoption("standin"):
        return "standin"
    if not th.cuda.is_available():
        pytest.skip("needs CUDA, or the stand-in of make test-device")
    return "cuda"


@pytest.fixture(autouse=True)
def _seeded():
    np.random.seed(0)
    th.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_is_heard():
    """A shell's background jobs, and their children, start with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def early_recordings(monkeypatch):
    """So that a short run replays most of its steps."""
    monkeypatch.setattr("sb3_per._dqn.stepper.recorder.PATIENCE", 2)


@pytest.fixture
def quick_actors(monkeypatch):
    """A fork server imports torch once. The test of a killed learner starts them in the real way."""
    if sys.platform == "linux":
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["sb3_per._actors.processes", "torch._dynamo", "sb3_contrib", "scipy.stats"])
        monkeypatch.setattr("sb3_per._actors.processes._CONTEXT", context)
