import pytest

from sb3_per._cli.main import main
from sb3_per._cli.zoo.manager import Manager


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            returned = main([*map(str, arguments)])
        except SystemExit as stop:
            returned = stop.code
        output = capsys.readouterr()
        assert returned == status, output.err
        return output.err if status else output.out + output.err

    return run


@pytest.fixture
def started(monkeypatch):
    """The manager and the model of each run."""
    seen, learn = [], Manager.learn
    monkeypatch.setattr(Manager, "learn", lambda self, model: seen.append((self, model)) or learn(self, model))
    return seen
