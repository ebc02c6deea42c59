"""We delete only what we made, and show it to nobody else."""

import errno
import os
import shutil
import socket
import stat

import pytest
from helpers import WINDOWS, fork_only, make

from sb3_per._util import atomic, scratch

with_modes = pytest.mark.skipif(WINDOWS, reason="Windows has no such permissions")


def abandoned(folder):
    """A copy of a working folder and of a save under way, with no process behind them."""
    buffer = make(directory=folder / "living")
    with atomic.workbench(folder / "living", "saved"):
        for path in (folder / "living").iterdir():
            (folder / path.name).mkdir()
            (folder / path.name / ".lock").touch()
    del buffer
    shutil.rmtree(folder / "living")
    return set(os.listdir(folder))


def sweep_by_use(folder):
    make(directory=folder).save(folder / "saved")
    (folder / "saved").unlink()


def test_the_users_own_files_stay_whatever_their_names(tmp_path):
    for name in ("sb3-per-thesis.work", ".saved.mine.partial", f"sb3-per-{'0' * 24}.work"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "chapter").touch()
    for name in ("sb3-per-notes.work", ".saved.notes.partial", ".download.partial"):
        (tmp_path / name).touch()
    before = set(tmp_path.rglob("*"))
    sweep_by_use(tmp_path)
    scratch.sweep(tmp_path, ".", atomic.PARTIAL)
    assert set(tmp_path.rglob("*")) == before


def test_only_the_host_that_made_a_folder_deletes_it(tmp_path, monkeypatch):
    left = abandoned(tmp_path)
    assert len(left) == 2
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "another-node")
        sweep_by_use(tmp_path)
    assert set(os.listdir(tmp_path)) == left
    sweep_by_use(tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_lock_file_of_the_users_stays(tmp_path):
    (tmp_path / ".lock").write_text("mine")
    scratch.release(tmp_path, scratch.claim(tmp_path))
    assert (tmp_path / ".lock").read_text() == "mine"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@with_modes
def test_work_is_private_and_what_is_finished_has_the_usual_permissions(tmp_path):
    umask = os.umask(0o022)
    try:
        buffer = make(directory=tmp_path / "work")
        assert [mode(path) for path in (tmp_path / "work").iterdir()] == [0o700]
        path = tmp_path / "saved"
        buffer.save(path)
        assert mode(path) == 0o644
        path.chmod(0o600)
        with atomic.replacing(path):
            assert [mode(one) for one in tmp_path.glob(".*")] == [0o700]
        assert mode(path) == 0o600
    finally:
        os.umask(umask)


@fork_only
def test_a_forked_child_neither_deletes_nor_unlocks_its_parents_folder(tmp_path):
    with atomic.workbench(tmp_path, "saved") as folder:
        inherited = scratch.ScratchFolder(tmp_path, ".", atomic.PARTIAL)
        child = os.fork()
        if child == 0:
            del inherited
            os._exit(0)
        os.waitpid(child, 0)
        scratch.sweep(tmp_path, ".", atomic.PARTIAL)
        assert set(tmp_path.iterdir()) == {folder, inherited.path}
        assert scratch.claim(inherited.path) is None


def test_without_locks_folders_can_be_used_but_none_is_swept(tmp_path, monkeypatch):
    def unsupported(descriptor, blocking):
        raise OSError(errno.ENOLCK, "no locks available")

    left = abandoned(tmp_path)
    monkeypatch.setattr("filelock.lock_descriptor", unsupported)
    sweep_by_use(tmp_path)
    assert set(os.listdir(tmp_path)) == left
