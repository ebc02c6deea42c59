"""Runs the shell samples of a manual's page in this process, with training cut short.

Bash only expands a sample into its commands. It can run no program, so nothing is ever installed and Ray never starts.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass

from helpers import ROOT
from samples import run_samples

from sb3_per._cli.main import main

BASH = shutil.which("bash")
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.\w+)\n")

# Each of these functions prints PYTHONPATH and its command, with ASCII's separators of fields and of records.
PRELUDE = r"""
set -e
PATH=/nowhere
PYTHONPATH=
report() { printf '%s\037' "$PYTHONPATH" "$@"; printf '\036'; }
sb3-per() { report sb3-per "$@"; }
python() { report python "$@"; }
pip() { :; }
make() { :; }
ray() { :; }
"""

# Flags that go after the sample's own, and so replace them.
SHORT_TRAINING = "-n 120 --eval-episodes 1 --hyperparams learning_starts:100 gradient_steps:1"
SHORT_RUNS = {
    "sb3-per train": SHORT_TRAINING,
    "sb3-per enjoy": "-n 20",
    "python -m rl_zoo3.train": SHORT_TRAINING,
    "python examples/train_atari.py": "--steps 120 --learning-starts 100",
    "python examples/play_atari.py": "--games 1 --gif-seconds 1",
    "python examples/offline_from_csv.py": "--steps 100",
    "python examples/demo.py": "--steps 40 --games 1",
}
SHORT_VALUES = {"--eval-freq": "60", "--save-freq": "60", "--n-trials": "2"}  # only where the sample has the flag


@dataclass
class Command:
    words: list[str]
    import_paths: list[str]


def commands_in(sample):
    """Return a sample's commands, with its loops, variables and quotes resolved."""
    bash = subprocess.run([BASH, "-c", PRELUDE + sample], capture_output=True, text=True)
    assert bash.returncode == 0, bash.stderr
    commands = []
    for record in bash.stdout.split("\x1e")[:-1]:
        python_path, *words = record.split("\x1f")[:-1]
        commands.append(Command(words, python_path.split(":")))
    return commands


def is_left_out(command):
    """Say whether a command needs Ray, or is a benchmark, which takes long and rewrites the manual."""
    return any(word == "--ray" or word.startswith("benchmarks.") for word in command.words)


def cut_short(words):
    short = list(words)
    for flag, value in SHORT_VALUES.items():
        if flag in short:
            short[short.index(flag) + 1] = value
    for start, flags in SHORT_RUNS.items():
        if " ".join(words).startswith(start):
            short += flags.split()
    return short


def run_command(command, monkeypatch):
    program, *arguments = cut_short(command.words)
    with monkeypatch.context() as patch:
        for path in filter(None, command.import_paths):
            patch.syspath_prepend(os.path.abspath(path))
        if program == "sb3-per":
            assert not main(arguments), " ".join(command.words)
        elif arguments[0] == "-m":
            patch.syspath_prepend(os.getcwd())
            patch.setattr(sys, "argv", arguments[1:])
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            patch.syspath_prepend(os.path.abspath(os.path.dirname(arguments[0])))
            patch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")


def commands_of(page):
    """Return those of a page's shell commands that can be run here."""
    samples = [text for language, text in BLOCK.findall(page.read_text("utf-8")) if language == "sh"]
    return [command for sample in samples for command in commands_in(sample) if not is_left_out(command)]


def run_commands(page, folder, monkeypatch):
    """Run a page's commands beside the examples, and beside the files that its other samples show or write."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    programs = []
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        named = FILE_NAME.match(text)
        if named:
            (folder / named[1]).write_text(text, "utf-8")
        elif language == "python":
            programs.append(text)
    run_samples(programs, page.name, folder, monkeypatch)
    for command in commands_of(page):
        run_command(command, monkeypatch)
