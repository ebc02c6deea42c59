"""Each fault, with processes and on a Ray cluster of three nodes."""

import functools
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from envs import Tagged, assert_exact, die, die_once, fail, hang, living_actors, model_of
from helpers import ROOT, Every, linux_only, python, succeeds

from sb3_per import learn_with_actors
from sb3_per._actors.team import Team

pytestmark = linux_only


@pytest.fixture(params=["process", pytest.param("ray", marks=pytest.mark.ray)])
def backend(request):
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return request.param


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
    with pytest.raises(RuntimeError, match="actor 0 died, the third time"), pytest.warns(UserWarning, match="actor 0"):
        learn(backend, lambda actor: Tagged(actor, tmp_path, die, at=2), n_actors=1)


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


def test_a_lone_actor_that_hangs_is_replaced(backend, tmp_path, monkeypatch):
    receive = Team._receive

    def impatient_once_started(team, *args):
        receive(team, *args)
        team._timeout = 0.5 if team.restarts == 0 else 99

    def patient_again(team, *args, replace=Team._replace):
        team._timeout = 99
        replace(team, *args)

    monkeypatch.setattr(Team, "_receive", impatient_once_started)
    monkeypatch.setattr(Team, "_replace", patient_again)
    with pytest.warns(UserWarning, match="actor 0, which sent nothing"):
        model = learn(backend, lambda actor: Tagged(actor, tmp_path, hang), 20, n_actors=1)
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

    def dawdle(step):
        time.sleep(0.01)
        ahead.append(sum(path.stat().st_size for path in tmp_path.glob("steps-*")) - step)

    assert_exact(learn(backend, lambda actor: Tagged(actor, tmp_path), 200, callback=Every(dawdle)))
    assert 5 < max(ahead) < 5 + 2 * 2 * 5  # the chunk in hand, and two of each actor


LEARNER = """
    import sys
    sys.path.insert(0, sys.argv[1])
    from envs import Tagged, hang, model_of
    from sb3_per import learn_with_actors
    folder, backend, address = sys.argv[2:]
    if backend == "ray":
        import ray
        ray.init(address=address, log_to_driver=False)
    make_env = lambda actor: Tagged(actor, folder, hang if actor else None, 1)
    learn_with_actors(model_of(), make_env, 10**7, n_actors=2, backend=backend)
"""


def test_a_killed_learner_leaves_no_actor_behind(backend, tmp_path, request):
    address = request.getfixturevalue("cluster").address if backend == "ray" else ""
    learner = python(LEARNER, Path(__file__).parent, tmp_path, backend, address)
    while len(list(tmp_path.glob("steps-*"))) < 2:
        assert learner.poll() is None
        time.sleep(0.05)
    os.kill(learner.pid, signal.SIGKILL)
    learner.wait()
    assert not living_actors(tmp_path)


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
    assert "Saving to run" in succeeds(python(command, "train", *flags))
    example = (
        f"import runpy; runpy.run_path({str(ROOT / 'examples' / 'actors_lunar_lander.py')!r}, run_name='__main__')"
    )
    assert "after 100 steps" in succeeds(
        python(example, "--actors", 1, "--ray", cluster.address, "--steps", 100, "--episodes", 1)
    )
