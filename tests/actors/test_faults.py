"""Each fault, with processes and on a Ray cluster of three nodes."""

import contextlib
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, Every, python, succeeds
from telltale import (
    Tagged,
    assert_exact,
    die,
    die_once,
    fail,
    hang,
    living_actors,
    model_of,
    wait_for,
    with_a_simulator,
)

from sb3_per import learn_with_actors
from sb3_per._actors.team import Team


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr("sb3_per._actors.team._SECONDS_TO_CLOSE_AN_ENV", 0.1)


def learn(backend, make_env, steps=10**6, model=None, **options):
    return learn_with_actors(
        model or model_of(), make_env, steps, **{"n_actors": 2, "chunk_steps": 5, "backend": backend} | options
    )


def until_each_has_sent(model, lives):
    def go_on(step):
        buffer = model.replay_buffer
        if step % 20 or len(np.unique(buffer.observations[: buffer.pos, 0, 1])) < lives:
            time.sleep(0.002)
        else:
            model._total_timesteps = step

    return Every(go_on)


def test_an_actor_killed_in_mid_chunk_is_replaced(backend, tmp_path):
    model = model_of()
    with pytest.warns(UserWarning, match="actor 1, which died"):
        learn(
            backend,
            lambda actor: Tagged(actor, tmp_path, die_once if actor else None),
            model=model,
            callback=until_each_has_sent(model, 3),
        )
    rows = assert_exact(model)
    assert sorted(np.unique(rows[rows[:, 0] == 1, 1], return_counts=True)[1].tolist()).count(10) >= 1
    assert (model.logger.name_to_value["actors/restarts"], living_actors(tmp_path)) == (1, set())


def test_three_deaths_without_a_chunk_raise(backend, tmp_path):
    cause = "Ray says: .*died" if backend == "ray" else "exit code"
    with pytest.raises(RuntimeError, match=f"(?s)actor 0 died, the third time.*{cause}"), pytest.warns(match=cause):
        learn(backend, lambda actor: Tagged(actor, tmp_path, die, at=2), n_actors=1)


@pytest.mark.usefixtures("_impatient")
def test_an_env_that_hangs_holds_up_no_other_and_does_not_outlive_the_call(backend, tmp_path):
    model = model_of()
    learn(
        backend,
        lambda actor: Tagged(actor, tmp_path, hang if actor else None, 7),
        model=model,
        callback=until_each_has_sent(model, 2),
    )
    assert (assert_exact(model)[:, 0] == 1).sum() <= 5
    assert not living_actors(tmp_path)


@pytest.mark.usefixtures("_impatient")
def test_a_lone_actor_that_hangs_is_replaced(backend, tmp_path, monkeypatch):
    def check(team, seat, task, seconds, check=Team._check):
        """Time runs out once the first env is in the step that hangs."""
        is_stuck = not team.restarts and (steps := tmp_path / "steps-0").exists() and steps.stat().st_size == 12
        check(team, seat, task, 1e9 * (is_stuck and team.steps_received == 10))

    monkeypatch.setattr(Team, "_check", check)
    with pytest.warns(UserWarning, match="actor 0, which sent nothing"):
        model = learn(backend, lambda actor: with_a_simulator(Tagged(actor, tmp_path, hang)), 20, n_actors=1)
    assert len(set(assert_exact(model)[:, 1])) == 2
    assert not living_actors(tmp_path)


@pytest.mark.parametrize(
    ("make_env", "error", "message"),
    [
        (lambda folder, actor: Tagged(actor, folder, fail), KeyError, "the env's own"),
        (lambda folder, actor: Tagged(actor, folder) and 1 / 0, ZeroDivisionError, "division"),
        (lambda folder, actor: Tagged(actor, folder) and gym.make("CartPole-v1"), ValueError, "spaces do not match"),
    ],
)
def test_an_exception_reaches_the_caller(backend, tmp_path, make_env, error, message):
    model = model_of()
    with pytest.raises(error, match=message) as caught:
        learn(backend, functools.partial(make_env, tmp_path), model=model, n_actors=1)
    assert "in actor 0" in str(caught.value.__cause__)
    assert not living_actors(tmp_path)
    if model.num_timesteps:
        assert_exact(model)


def test_actors_wait_for_a_slow_learner(backend, tmp_path):
    ahead = []

    def count_steps(step):
        ahead.append(sum(path.stat().st_size for path in tmp_path.glob("steps-*")) - step)

    def dawdle(step):
        count_steps(step)
        while step == 1 and ahead[-1] < 9:  # an actor plays on while the learner stands still
            time.sleep(0.01)
            count_steps(step)

    assert_exact(learn(backend, lambda actor: Tagged(actor, tmp_path), 200, callback=Every(dawdle)))
    assert max(ahead) < 5 + 2 * 2 * 5  # the chunk in hand, and two of each actor


@pytest.mark.parametrize("ending", [lambda step: step < 1, lambda step: 1 / 0], ids=["stopped", "raised"])
def test_an_env_is_closed_even_in_mid_chunk(backend, tmp_path, monkeypatch, ending):
    """The second chunk would take 500 seconds. As on Windows, terminate() gives an actor no chance."""
    if backend == "ray" and not hasattr(sys.modules["ray"].get_runtime_context(), "is_canceled"):
        pytest.skip("this Ray cannot tell a task that it is cancelled")
    monkeypatch.setattr("multiprocessing.process.BaseProcess.terminate", lambda process: process.kill())
    monkeypatch.setattr("sb3_per._actors.team._SECONDS_TO_CLOSE_AN_ENV", 60)

    class Slowing(Tagged):
        def step(self, action):
            if self.steps >= 1_000:
                (tmp_path / "slow").touch()
                time.sleep(0.5)
            return super().step(action)

    with contextlib.suppress(ZeroDivisionError):
        end = Every(lambda step: wait_for(tmp_path / "slow") or ending(step))
        learn(backend, lambda actor: Slowing(actor, tmp_path), n_actors=1, chunk_steps=1_000, callback=end)
    assert ((tmp_path / "closed-0").exists(), living_actors(tmp_path)) == (True, set())


LEARNER = """
    import sys
    sys.path.insert(0, sys.argv[1])
    from telltale import Tagged, hang_with_the_gil, model_of, with_a_simulator
    from sb3_per import learn_with_actors
    folder, backend, address = sys.argv[2:]
    if backend == "ray":
        import ray
        ray.init(address=address, log_to_driver=False)
    make_env = lambda actor: with_a_simulator(Tagged(actor, folder, hang_with_the_gil if actor else None, 1))
    learn_with_actors(model_of(), make_env, 10**7, n_actors=2, backend=backend)
"""


@pytest.mark.slow
def test_a_killed_learner_leaves_no_actor_behind(backend, tmp_path, request):
    address = request.getfixturevalue("cluster").address if backend == "ray" else ""
    learner = python(LEARNER, Path(__file__).parent, tmp_path, backend, address)
    while len(list(tmp_path.glob("steps-*"))) < 2:
        assert learner.poll() is None
        time.sleep(0.05)
    learner.kill()
    learner.wait()
    assert not living_actors(tmp_path)


@pytest.mark.ray
def test_rays_reason_for_a_failed_start_is_shown(cluster, tmp_path):
    (tmp_path / "stable_baselines3.py").write_text("raise ImportError('this node lacks it')")
    options = {"runtime_env": {"env_vars": {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}}}
    with pytest.raises(RuntimeError, match="this node lacks it") as caught, pytest.warns(match="this node lacks it"):
        learn("ray", Tagged, n_actors=1, ray_options=options)
    assert "__main__'" not in str(caught.value)


@pytest.mark.ray
def test_an_actor_that_waits_for_a_node_is_reported_and_joins_later(cluster, monkeypatch, recwarn):
    import ray

    monkeypatch.setattr("sb3_per._actors.team._SECONDS_BEFORE_REPORTING_A_WAIT", 0)
    shared, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda data: shared.append(data) or put(data))
    model, nodes = model_of(), [cluster.add_worker(resources={"seat": 1})]
    both = until_each_has_sent(model, 2).action

    def grow(step):
        if step == 50:
            assert len(model.env.get_attr("steps")) == 1
            nodes.append(cluster.add_worker(resources={"seat": 1}))
        both(step)

    learn("ray", Tagged, model=model, callback=Every(grow), ray_options={"resources": {"seat": 1}})
    for node in nodes:
        cluster.remove_node(node)
    assert any("waiting for Ray" in str(one.message) for one in recwarn)
    assert (model.logger.name_to_value["actors/restarts"], sum(b"Briefing" in one for one in shared)) == (0, 1)


@pytest.mark.ray
def test_a_removed_node(cluster, tmp_path):
    model, nodes = model_of(), [cluster.add_worker(resources={"doomed": 1})]
    replaced = until_each_has_sent(model, 2).action

    def remove(step):
        if step == 30:
            cluster.add_worker(resources={"doomed": 1})
            cluster.remove_node(nodes[0], allow_graceful=False)
        replaced(step)

    with pytest.warns(UserWarning, match="actor 0, which died"):
        learn("ray", Tagged, model=model, n_actors=1, callback=Every(remove), ray_options={"resources": {"doomed": 1}})
    assert len(set(assert_exact(model)[:, 1])) == 2


@pytest.mark.ray
def test_the_command_and_the_example_on_a_cluster(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "import sys; from sb3_per._cli.main import main; sys.exit(main())"
    flags = ("--actors", 1, "--ray", cluster.address, "-n", 100, "--eval-freq", -1, "--run-dir", "run")
    assert "Saving to run" in succeeds(python(command, "train", *flags, "--ray-options", "num_cpus:1"))
    assert len(Path("run/0.monitor.csv").read_text().splitlines()) > 2
    refused = python(command, "train", "--run-dir", "run", "-n", 200, "--ray-options", "cpus:1", stderr=subprocess.PIPE)
    assert "Invalid option keyword cpus" in refused.communicate()[1]
    example = (
        f"import runpy; runpy.run_path({str(ROOT / 'examples' / 'actors_lunar_lander.py')!r}, run_name='__main__')"
    )
    assert "after 100 steps" in succeeds(
        python(example, "--actors", 1, "--ray", cluster.address, "--steps", 100, "--episodes", 1)
    )
