"""The code samples of the manual, page by page, and those that ``help()`` shows."""

import inspect
import re

import pytest
from helpers import EXPORTS, ROOT, WINDOWS
from samples import run_page, run_samples, samples_in
from shell_samples import BASH, commands_of, run_commands

import sb3_per
from sb3_per import PrioritizedDQN

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if samples_in(page.read_text("utf-8"))]
SHELL_PAGES = [page for page in MANUAL if "```sh" in page.read_text("utf-8")]
TUTORIAL = ROOT / "docs" / "tutorial.md"


@pytest.mark.filterwarnings("ignore:Loading a stock DQN", "ignore::UserWarning:minari")
@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL], ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    run_page(page, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.skipif(WINDOWS or BASH is None, reason="needs a POSIX bash")
@pytest.mark.filterwarnings("ignore::UserWarning:minari", "ignore:.*found in sys.modules")  # other tests import the Zoo
@pytest.mark.parametrize("page", SHELL_PAGES, ids=lambda page: page.name)
def test_shell_samples_run(page, tmp_path, monkeypatch):
    if not commands_of(page):
        pytest.skip("its commands only install, build, measure or use Ray")
    run_commands(page, tmp_path, monkeypatch)


def test_the_reference_has_each_public_name_once():
    listed = re.findall(r"^::: sb3_per\.(\w+)$", (ROOT / "docs" / "reference.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(sb3_per.__all__)


def test_the_citation_names_this_version():
    assert f"\nversion: {sb3_per.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")


@pytest.mark.slow
def test_the_readmes_sample_learns(capsys):
    (sample,) = samples_in((ROOT / "README.md").read_text("utf-8"))
    names = {}
    exec(sample, names)
    assert names["score"] > -200
    assert capsys.readouterr().out.startswith("The agent scores -")


@pytest.mark.parametrize("name", sb3_per.__all__)
def test_help_shows_a_sample(name):
    assert samples_in(getattr(sb3_per, name).__doc__ or "")


def samples_in_help():
    """Return the samples of each public name and of its public members. One that is inherited is listed once."""
    owners = {}
    for name in sb3_per.__all__:
        thing = getattr(sb3_per, name)
        docstrings = {name: thing.__doc__}
        for base in getattr(thing, "__mro__", ()):
            if base.__module__.startswith("sb3_per."):
                members = [member for member in vars(base) if not member.startswith("_")]
                docstrings |= {f"{base.__name__}.{member}": inspect.getdoc(vars(base)[member]) for member in members}
        for owner, docstring in docstrings.items():
            for sample in samples_in(docstring or ""):
                owners.setdefault(sample, owner)
    return [pytest.param(sample, owner, id=owner) for sample, owner in owners.items()]


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize(("sample", "owner"), samples_in_help())
def test_a_sample_in_help_runs_by_itself(sample, owner, tmp_path, monkeypatch):
    if "onnx" in sample and not EXPORTS:
        pytest.skip("needs a newer torch")
    run_samples([sample], f"help({owner})", tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # torch's exporter warns of its own code
def test_the_tutorial_does_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    samples = [sample for sample in samples_in(TUTORIAL.read_text("utf-8")) if EXPORTS or "onnx" not in sample]
    exec("\n".join(samples).replace("20_000", "3_000"), names)
    assert {"curves.png", "day.png"} <= {path.name for path in tmp_path.iterdir()}
    assert (tmp_path / "room.onnx").exists() == EXPORTS
    assert names["score"](names["model"]) > names["score"](PrioritizedDQN("MlpPolicy", names["Room"](), seed=0))
