"""Keywords that are named like keys, tokens, secrets or passwords stay in the run's folder."""

import base64
import shutil
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import minari
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from sb3_per import PrioritizedDQN
from sb3_per._cli import runs
from sb3_per._util import credentials

QUICK = ["--env", "Locked-v0", "--seed", 0, "--verbose", 0, "--device", "cpu", "--eval-episodes", 1, "-n", 8]
SECRET = "s3cr3t"
SETTINGS = f"""
default:
  n_timesteps: 8
  policy: MlpPolicy
  env_kwargs: {{api_key: {SECRET}, server: {{port: 1, password: {SECRET}}}}}
  env_wrapper:
    - test_secrets.Billed: {{accessToken: {SECRET}}}
"""
pytestmark = pytest.mark.filterwarnings("default:The dataset leaves out", "default:recover_environment")


class Locked(CartPoleEnv):
    def __init__(self, api_key, server=None, render_mode=None):
        assert api_key == SECRET
        assert server in (None, {"port": 1, "password": SECRET})
        super().__init__()


class Billed(gym.Wrapper, gym.utils.RecordConstructorArgs):
    def __init__(self, env, accessToken):
        assert accessToken == SECRET
        gym.utils.RecordConstructorArgs.__init__(self, accessToken=accessToken)
        super().__init__(env)


@pytest.fixture(autouse=True)
def locked(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    monkeypatch.setitem(sys.modules, "test_secrets", sys.modules[__name__])
    spec = gym.envs.registration.EnvSpec("Locked-v0", "test_secrets:Locked", max_episode_steps=5)
    monkeypatch.setitem(gym.registry, "Locked-v0", spec)


def holds_the_secret(path):
    content = path.read_bytes()
    if path.suffix == ".zip":
        pickles = [one[":serialized:"] for one in runs.data_of(path).values() if ":serialized:" in str(one)]
        with zipfile.ZipFile(path) as archive:
            content = b"".join([*map(archive.read, archive.namelist()), *map(base64.b64decode, pickles)])
    return SECRET.encode() in content


def exposed(*folders):
    return [path for folder in folders for path in Path(folder).rglob("*") if path.is_file() and holds_the_secret(path)]


@pytest.mark.parametrize("where", [[], ["--run-dir", "logs/per-dqn/Locked-v0_1"]])
@pytest.mark.parametrize(
    "flags",
    [
        ["--conf-file", "mine.yml"],
        ["--env-kwargs", f"api_key:'{SECRET}'", "--eval-env-kwargs", f"api_key:'{SECRET}'"],
        ["--hyperparams", f"env_kwargs:dict(api_key='{SECRET}')"],
    ],
)
def test_only_the_runs_notes_hold_them_and_give_them_back(run, flags, where):
    Path("mine.yml").write_text(SETTINGS)
    folder = Path("logs/per-dqn/Locked-v0_1")
    output = run("train", *QUICK, *where, *flags, "--eval-freq", 4, "--save-freq", 4)
    output += run("export", folder, "run-v0")
    for source in (folder, folder / "best_model.zip"):
        output += run("train", "-i", source, "-n", 12)
    output += run("enjoy", "--env", "Locked-v0", "--no-render", "-n", 9, "--load-best")
    if where:
        output += run("train", *where, "-n", 12)
        output += run("train", *where, "--env-kwargs", "api_key:'other'", status=1)
    assert SECRET not in output
    assert {path.name for path in exposed("logs", "datasets")} - {"args.yml", "run.pkl"} == {"config.yml"}
    assert minari.load_dataset("run-v0").recover_environment(api_key=SECRET, server=None).spec.id == "Locked-v0"


def test_a_model_away_from_its_run_asks_for_them(run):
    keywords = ("--env-kwargs", f"api_key:'{SECRET}'")
    run("train", *QUICK, *keywords, "--eval-env-kwargs", keywords[1])
    shutil.copy("logs/per-dqn/Locked-v0_1/Locked-v0.zip", "shared.zip")
    message = run("train", "-i", "shared.zip", status=1)
    assert all(part in message for part in ("api_key", "env-kwargs"))
    run("train", "-i", "shared.zip", *keywords)


@pytest.mark.parametrize(
    "flags",
    [
        ["--env-kwargs", f"api_key:{SECRET}"],
        ["--env-kwargs", f"api_key:'{SECRET}'", "misspelt:1"],
        ["--conf-file", "twice.yml"],
        ["--conf-file", "broken.yml"],
    ],
)
def test_an_error_does_not_quote_them(run, flags):
    Path("twice.yml").write_text(f"default:\n  env_kwargs:\n    token: {SECRET}\n    token: {SECRET}")
    Path("broken.yml").write_text(f"default:\n  env_kwargs:\n    token: {SECRET}: 1")
    assert SECRET not in run("train", *QUICK, *flags, status=1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_search_does_not_store_them(run, monkeypatch):
    flags = [*map(str, QUICK), "--env-kwargs", f"api_key:'{SECRET}'", "--storage", "logs/s.log", "--study-name", "s"]
    monkeypatch.setattr(sys, "orig_argv", ["sb3-per", "train", *flags])
    assert SECRET not in run("train", *flags, "--optimize", "--n-trials", 1, "--no-optim-plots")
    assert not exposed("logs")


def test_to_minari_leaves_them_out():
    env = Billed(gym.make("Locked-v0", api_key=SECRET, server={"port": 1, "password": SECRET}), SECRET)
    buffer = PrioritizedDQN("MlpPolicy", env, buffer_size=9).learn(8).replay_buffer
    with pytest.warns(UserWarning, match="leaves out api_key, password, accessToken|without Billed"):
        dataset = buffer.to_minari("mine-v0", env=env, eval_env=env)
    assert not exposed(dataset.storage.data_path)
    assert dataset.env_spec.kwargs == {"server": {"port": 1}}


def test_which_keywords_are_secret():
    names = "key api_key apiKey APIKEY OPENAI_API_KEY aws_access_key_id hf_token token client_secret db_password passwd"
    secret = dict.fromkeys(names.split(), "x") | {"password": 1234, "api_keys": ["x"], "url": "db://me:pw@host/a"}
    secret |= {"Authorization": "Bearer x", "X-Api-Key": "x", "credentials": {"user": "me"}}
    assert credentials.hidden_names(credentials.hidden(secret)) == list(secret)
    plain = dict.fromkeys(["keyboard", "monkey", "tokenizer", "obs_key", "pad_token", "author", "secretary"], "x")
    plain |= {"max_tokens": 9, "n_keys": 2, "has_key": True, "norm_obs_keys": ["a"], "api_key": None, 3: "http://a:80/"}
    plain |= {"stable_baselines3.common.vec_env.VecExtractDictObs": {"key": "image"}, "mine.Auth": {"tries": 2}}
    assert credentials.hidden(plain) == plain
    assert credentials.restored(credentials.hidden([secret]), [secret]) == [secret]
