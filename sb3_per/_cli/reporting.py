"""How the command reports an error or a warning: in one line, with no secret and no escape code in it."""

from __future__ import annotations

import argparse
import sys
from typing import Literal, NoReturn

from sb3_per._cli.text import printable
from sb3_per._util.credentials import hidden_in_text


def report(kind: Literal["error", "warning"], message: object) -> None:
    """Print the message to stderr, as one line."""
    line = " ".join(str(message).split())
    # Gymnasium's errors quote all of an env's keywords, and ours quote names from files.
    print(f"sb3-per: {kind}: {printable(hidden_in_text(line))}", file=sys.stderr)


class BriefParser(argparse.ArgumentParser):
    """A parser that reports a wrong argument in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        report("error", message)
        self.exit(2)
