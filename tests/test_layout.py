"""What import-linter cannot see: the compiled core's includes, and what editors find of the exports."""

import inspect
import re
import typing

import gymnasium as gym
import pytest
from helpers import ROOT
from stable_baselines3.common.callbacks import BaseCallback

import sb3_per

CORE = ROOT / "sb3_per" / "_core"
DEFINITION = re.compile(
    r"^(?:cp?def (?:class|struct|enum) (\w+)|class (\w+)|(?:cp?def|def) [^(=\n]*?(\w+)(?:\(| =)"
    r'|    ([A-Z_]+)\b(?: =|$|  #)|    \w+ (\w+) "sb3_per)',
    re.MULTILINE,
)


def includes():
    return re.findall(r'^include "(.*)\.pxi"', (CORE / "engine.pyx").read_text(), re.MULTILINE)


def source_of(include):
    return (CORE / f"{include}.pxi").read_text()


def names_defined_in(include):
    return {"".join(groups) for groups in DEFINITION.findall(source_of(include))}  # only one group matches


def needs_of(include):
    """Return the other includes whose names this one uses."""
    code = re.sub(r'""".*?"""|"[^"\n]*"|#[^\n]*', "", source_of(include), flags=re.DOTALL)
    used = set(re.findall(r"(?<![.\w])\w+", code))
    return [other for other in includes() if other != include and used & names_defined_in(other)]


def statement_of(include):
    """Return the line in which an include should list its needs. Those in another folder go by the folder's name."""
    own_folder, _, _ = include.rpartition("/")
    names = []
    for needed in needs_of(include):
        folder, _, name = needed.rpartition("/")
        if folder not in ("", own_folder):
            name = f"{folder}/"
        if name not in names:
            names.append(name)
    return f"# Needs: {', '.join(names) or 'nothing'}."


@pytest.mark.skipif(not CORE.exists(), reason="needs the source")
def test_each_include_says_what_it_needs_and_needs_only_earlier_ones():
    order = includes()
    assert sorted(order) == sorted(path.relative_to(CORE).as_posix()[:-4] for path in CORE.rglob("*.pxi"))
    assert re.findall(r'"sb3_per/_core/(.*)\.pxi"', (ROOT / "pyproject.toml").read_text()) == order
    for place, include in enumerate(order):
        needs = needs_of(include)
        lines = source_of(include).splitlines()
        assert lines[1] == statement_of(include)
        assert set(needs) <= set(order[:place])
        if "/" in include and not include.startswith("batch"):  # storage and selection do not know each other
            assert {name.partition("/")[0] for name in needs} <= {"arrays", "pages", include.partition("/")[0]}


@pytest.mark.parametrize("name", sb3_per.__all__)
def test_an_editor_finds_the_source(name):
    assert name in inspect.getsource(getattr(sb3_per, name))


@pytest.mark.parametrize("name", sb3_per.__all__)
def test_type_hints_resolve(name):
    thing = getattr(sb3_per, name)
    annotated = [member for member in vars(thing).values() if inspect.isfunction(member)]
    inherits_broken_hints = inspect.isclass(thing) and issubclass(thing, (BaseCallback, gym.Env))
    if not inherits_broken_hints:
        annotated.append(thing)
    for one in annotated:
        assert not any(isinstance(hint, (str, typing.ForwardRef)) for hint in typing.get_type_hints(one).values())
