"""Making sure that no process outlives its use: an env's ends with its actor, and an actor with its learner."""

from __future__ import annotations

import ctypes
import os
import struct
import subprocess
import sys

# The program of a watchdog. A thread of the actor could not do its job while an env hangs with the GIL.
_WATCHDOG = """
import contextlib, os, signal, sys, time

signal.signal(signal.SIGINT, signal.SIG_IGN)
learner = int(sys.argv[1])
actor = int(sys.argv[2])
if sys.platform == "win32":
    import _winapi
    _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, actor)  # while this is open, no other process gets the actor's id
    sys.stdin.read()  # until the learner's end closes it
    targets = [actor]
else:
    while os.getppid() == learner:  # a fork of the learner would keep stdin open
        time.sleep(0.2)
    targets = [-actor, actor]  # its group, and itself if it has not made one yet
time.sleep(2)  # for the actor to close its env
for target in targets:
    with contextlib.suppress(OSError):
        os.kill(target, 9)
"""
# Windows's JOBOBJECT_EXTENDED_LIMIT_INFORMATION: its number, and one with only JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE set.
_EXTENDED_LIMITS = 9
_KILL_ON_CLOSE = struct.pack("16xI124x", 0x2000)


def start_watchdog(actor_pid: int) -> subprocess.Popen[bytes]:
    """Start a small process that kills the actor once this process, the learner, is gone."""
    command = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(os.getpid()), str(actor_pid)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def start_own_group() -> None:
    """Put this process in a group of its own, so that those which its env starts get no Ctrl-C, and end with it."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.SetConsoleCtrlHandler(None, True)
        kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))  # it is closed when the actor ends
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, _KILL_ON_CLOSE, len(_KILL_ON_CLOSE))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(kernel.GetCurrentProcess()))
    else:
        os.setpgid(0, 0)
