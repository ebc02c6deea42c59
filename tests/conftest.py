import os
import signal

import numpy as np
import pytest
import torch as th

# For the programs that tests start, too: tests already run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
th.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    np.random.seed(0)
    th.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_is_heard():
    """A shell's background jobs, and their children, start with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
