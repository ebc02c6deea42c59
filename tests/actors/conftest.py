import os
import warnings
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _actors_start_quickly(quick_actors):
    pass


@pytest.fixture(autouse=True)
def _values_may_be_huge():
    """The telltale envs' observations are large tags, and so are the values that a network makes of them."""
    warnings.filterwarnings("ignore", "The Q-values diverge")


@pytest.fixture(params=["process", pytest.param("ray", marks=pytest.mark.ray)])
def backend(request):
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return request.param


@pytest.fixture(scope="session")
def cluster():
    """Three real nodes. Ray's defaults address outside hosts, so it starts only under .ci/loopback."""
    if os.environ.get("SB3_PER_LOOPBACK") != "1":
        pytest.skip("run with: make test-ray")
    here = Path(__file__).parent
    folders = [str(here), str(here.parent), os.environ.get("PYTHONPATH")]  # for the actors to find the envs
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    import ray
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 2, "object_store_memory": 80 * 2**20}
    nodes = Cluster(initialize_head=True, head_node_args={**small, "num_cpus": 0, "include_dashboard": False})
    nodes.add_worker = lambda **more: nodes.add_node(**small, **more)
    try:
        nodes.add_worker(), nodes.add_worker()
        ray.init(address=nodes.address, log_to_driver=False)
        yield nodes
    finally:
        ray.shutdown()
        nodes.shutdown()
