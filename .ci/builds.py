"""Checks of builds other than the development one. Each works in a temporary folder, outside the checkout.

bounds    the tests of the buffer, with Cython's bounds checks on
wheel     the wheel built from the sdist, in a new environment that borrows the development one's dependencies
installs  the wheel, the sdist and a git URL, each in a new environment of its own
oldest    the tests, on the oldest versions that pyproject.toml allows. Run it with Python 3.10
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TORCH = os.environ.get("TORCH", "torch")
# These only build and lint, and the tests' other libraries cannot do with the oldest typing-extensions.
NOT_PINNED = {"setuptools", "Cython", "import-linter", "typing-extensions"}
# The tests that drive the core directly. Those of serving and Minari only add time.
OF_THE_CORE = (
    "tests/core",
    "tests/store",
    "tests/datasets",
    "tests/buffers",
    "--ignore=tests/buffers/serving",
    "--ignore=tests/datasets/test_minari.py",
)


def run(*command: str | Path, cwd: Path, **variables: str) -> None:
    subprocess.run(command, cwd=cwd, env={**os.environ, **variables}, check=True)


def copy_of_the_project(folder: Path) -> Path:
    generated = shutil.ignore_patterns(
        ".*", "__pycache__", "*.egg-info", "*.so", "*.c", "build", "logs", "runs", "site"
    )
    return shutil.copytree(ROOT, folder / "project", ignore=generated)


def new_environment(folder: Path, *, borrow: bool = False) -> Path:
    run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
    if borrow:  # a path in a .pth file is not searched for others, so the editable install stays out
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def install(programs: Path, *arguments: str | Path, **variables: str) -> None:
    run(programs / "pip", "install", "-q", "--no-compile", *arguments, cwd=programs, **variables)


def build(folder: Path, **variables: str) -> tuple[Path, Path]:
    """Given no target, build makes the wheel from the sdist."""
    project = copy_of_the_project(folder)
    run(sys.executable, "-m", "build", "-q", "--outdir", folder / "dist", project, cwd=folder, **variables)
    return next(folder.glob("dist/*.whl")), next(folder.glob("dist/*.tar.gz"))


def check_install(programs: Path) -> None:
    run(programs / "python", ROOT / "tests" / "installed_check.py", cwd=programs)
    run(programs / "sb3-per", "list", cwd=programs)
    flags = ("--steps", "300", "--learning-starts", "260", "--buffer-size", "1000")
    run(programs / "python", ROOT / "examples" / "train_atari.py", *flags, cwd=programs)


def bounds(folder: Path) -> None:
    project = copy_of_the_project(folder)
    engine = project / "sb3_per" / "_core" / "engine.pyx"
    source = engine.read_text()
    for check in ("boundscheck", "initializedcheck"):
        assert f"{check}=False" in source
        source = source.replace(f"{check}=False", f"{check}=True")
    engine.write_text(source)
    programs = new_environment(folder / "environment", borrow=True)
    install(programs, "--no-deps", "--ignore-installed", project, CFLAGS="-O1 -g0 -DSB3_PER_CHECK_BOUNDS")
    shutil.rmtree(project / "sb3_per")
    # A failed check in a noexcept function is reported as unraisable, which the tests treat as an error.
    run(programs / "python", "-m", "pytest", "-q", *OF_THE_CORE, cwd=project)


def wheel(folder: Path) -> None:
    programs = new_environment(folder / "environment", borrow=True)
    built, _ = build(folder, CFLAGS="-O0 -g0")  # this checks the packaging, and optimising takes six times as long
    install(programs, "--no-deps", "--ignore-installed", built)
    check_install(programs)


def installs(folder: Path) -> None:
    for source in (*(path.as_uri() for path in build(folder)), f"git+file://localhost{ROOT.as_posix()}"):
        programs = new_environment(folder / "environment")
        install(programs, TORCH, f"sb3-per[atari] @ {source}")
        check_install(programs)
        shutil.rmtree(programs.parent)


def oldest_versions() -> dict[str, str]:
    """Pin each requirement that has a lower bound to that bound."""
    bounds = re.findall(r'"([\w.-]+)(?:\[[\w,]+\])?>=([\d.]+)', (ROOT / "pyproject.toml").read_text())
    return {name: f"{name}=={version}" for name, version in bounds if name not in NOT_PINNED}


def oldest(folder: Path) -> None:
    project, programs = copy_of_the_project(folder), new_environment(folder / "environment")
    install(programs, "--upgrade", "pip")  # the one that comes with Python 3.10 does not finish resolving these
    pins = oldest_versions()
    gymnasium = pins.pop("gymnasium")  # gymnasium-robotics asks for a newer one
    install(programs, *pins.values(), f"{project}[test]")
    install(programs, "--no-deps", gymnasium)
    shutil.rmtree(project / "sb3_per")
    pytest = (programs / "python", "-m", "pytest", "-q")
    run(*pytest, "-n", "2", "-m", "not ray", cwd=project)
    run("bash", ROOT / ".ci" / "loopback", *pytest, "-m", "ray", "tests/actors", cwd=project)


if __name__ == "__main__":
    check = {function.__name__: function for function in (bounds, wheel, installs, oldest)}[sys.argv[1]]
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary))
