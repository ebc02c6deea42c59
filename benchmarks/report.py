"""Where results go: tables into the manual, and targets to the terminal."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[1] / "docs"


class Row(NamedTuple):
    """A measured ratio beside its target, as text."""

    what: str
    measured: str
    target: str
    met: str


def at_least(what: str, ratio: float, target: float) -> Row:
    return Row(what, f"{ratio:.2f}", f"at least {target:g}", "yes" if ratio >= target else "**no**")


def at_most(what: str, ratio: float, target: float) -> Row:
    return Row(what, f"{ratio:.2f}", f"at most {target:g}", "yes" if ratio <= target else "**no**")


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        found = re.search(r"model name\s*: (.*)", cpuinfo.read_text())
        if found:
            return found[1]
    return platform.processor()


def hardware() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("stable-baselines3", "torch", "numpy"))
    return f"{processor()}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}, {packages}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in lines)


def show_targets(*rows: Row) -> None:
    """Print ratios beside their targets. They are for those who work on the code, so the manual does not get them."""
    print(f"\n{table(('ratio', 'measured', 'target', 'met'), rows)}\n\n{hardware()}.\n", flush=True)


def publish(page: str, name: str, text: str) -> None:
    """Print `text`, and put it between the markers `<!-- name -->` and `<!-- /name -->` of a page."""
    print(f"\n{text}\n", flush=True)
    _put(DOCS / page, name, text)
    if page == "performance.md":
        _put(DOCS / page, "hardware", f"{hardware()}.")


def _put(path: Path, name: str, text: str) -> None:
    before, start, rest = path.read_text("utf-8").partition(f"<!-- {name} -->")
    _, end, after = rest.partition(f"<!-- /{name} -->")
    if not end:
        raise ValueError(f"{path} has no markers for {name!r}")
    path.write_text(f"{before}{start}\n\n{text}\n\n{end}{after}", "utf-8")
