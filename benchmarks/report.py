"""Where results go, and the hardware they came from."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


Row = tuple[str, str, str, str]


def at_least(what: str, ratio: float, target: float) -> Row:
    return what, f"{ratio:.2f}", f"at least {target:g}", "yes" if ratio >= target else "**no**"


def at_most(what: str, ratio: float, target: float) -> Row:
    return what, f"{ratio:.2f}", f"at most {target:g}", "yes" if ratio <= target else "**no**"


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    packages = ", ".join(f"{name} {version(name)}" for name in ("stable-baselines3", "torch", "numpy"))
    cpu = found[1] if found else platform.processor()
    return f"{cpu}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}, {packages}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def show_targets(*rows: Row) -> None:
    """Targets are for those who work on the code, so they go to the terminal and not to the manual."""
    print(f"\n{table(('ratio', 'measured', 'target', 'met'), rows)}\n\n{hardware()}.\n", flush=True)


def ratios(rows: Sequence[Row], heading: str = "ratio") -> str:
    """Shows the targets, and returns the manual's table."""
    show_targets(*rows)
    return table((heading, "measured"), [row[:2] for row in rows])


def publish(page: str, name: str, text: str) -> None:
    """Print `text`, and put it between the markers `<!-- name -->` and `<!-- /name -->` of a page."""
    print(f"\n{text}\n", flush=True)
    _put(DOCS / page, name, text)
    if page == "performance.md":
        _put(DOCS / page, "hardware", f"{hardware()}.")


def _put(path: Path, name: str, text: str) -> None:
    before, start, rest = path.read_text().partition(f"<!-- {name} -->")
    _, end, after = rest.partition(f"<!-- /{name} -->")
    if not end:
        raise ValueError(f"{path} has no markers for {name!r}")
    path.write_text(f"{before}{start}\n\n{text}\n\n{end}{after}")
