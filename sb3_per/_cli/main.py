"""The command's entry point. Each command imports what it needs, so that ``--help`` need not wait for torch."""

from __future__ import annotations

import argparse
import contextlib
import errno
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

from sb3_per._cli.arguments import parse
from sb3_per._cli.reporting import report
from sb3_per._util.optional import require

_TRACEBACK_VARIABLE = "SB3_PER_TRACEBACK"
# The message of such an error is written for users, and is shown without the error's type.
_USERS_ERRORS = (ValueError, TypeError, OSError, ImportError, AssertionError)
_STATUS_AFTER_CTRL_C = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows, a file or a pipe gets only a code page
    flags, zoo_arguments = parse(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run(flags, zoo_arguments)
    except KeyboardInterrupt:
        return _STATUS_AFTER_CTRL_C
    except Exception as error:
        if os.environ.get(_TRACEBACK_VARIABLE):
            raise
        message = str(error).strip()
        if not message or not isinstance(error, _USERS_ERRORS):
            message = f"{type(error).__name__}: {message} (set {_TRACEBACK_VARIABLE}=1 for the traceback)"
        report("error", message)
        return 1
    return 0


def _run(flags: argparse.Namespace, zoo_arguments: list[str]) -> None:
    if flags.command == "list":
        from sb3_per._cli.listing import list_classes

        with _ignoring_a_closed_pipe():
            list_classes()
    elif flags.command == "export":
        from sb3_per._cli.export import export

        export(flags.file, flags.dataset_id, stream=flags.stream, env_id=flags.env)
    elif flags.command == "inspect" and flags.episode is not None:
        from sb3_per._cli.inspect.episode import show_episode

        with _ignoring_a_closed_pipe():
            show_episode(flags.file, flags.episode, as_json=flags.json, plot=flags.plot)
    elif flags.command == "inspect":
        from sb3_per._cli.inspect.summary import show_summary

        with _ignoring_a_closed_pipe():
            show_summary(flags.file, as_json=flags.json, plot=flags.plot)
    else:
        require("rl_zoo3", "zoo")
        require("ruamel.yaml", "zoo")
        from sb3_per._cli.zoo import commands

        commands.run(flags.command, ["--help"] if flags.zoo_help else zoo_arguments)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    report("warning", message)


@contextlib.contextmanager
def _ignoring_a_closed_pipe() -> Iterator[None]:
    """End the block quietly if the reader of stdout leaves, as ``head`` does when it has read enough."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        # Windows says EINVAL, as it does of a file with a name that it forbids.
        is_closed_on_windows = sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None
        if not (isinstance(error, BrokenPipeError) or is_closed_on_windows):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit
