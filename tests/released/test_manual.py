"""A program that follows the released manual keeps working.

``manual/`` holds the samples of version 0.2.0's pages, unchanged. They are never edited to make this test pass.
"""

import pytest
from helpers import EXPORTS, ROOT
from samples import run_page

PAGES = sorted((ROOT / "tests/released/manual").glob("*.txt"))
# The pages that no longer run, each with its error and the reason: private names, or a break that the changelog lists.
BROKEN = {
    "architecture": (ImportError, "its recipe for contributors imports private modules, which have moved"),
}


def case_of(page):
    if page.stem not in BROKEN:
        return pytest.param(page, id=page.stem)
    error, reason = BROKEN[page.stem]
    return pytest.param(page, id=page.stem, marks=pytest.mark.xfail(raises=error, reason=reason, strict=True))


def needs_newer_torch(sample):
    return "onnx" in sample and not EXPORTS


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Loading a stock DQN", "ignore::UserWarning:minari")
@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # torch's exporter warns of its own code
@pytest.mark.parametrize("page", [case_of(page) for page in PAGES])
def test_the_samples_of_a_released_page_run(page, tmp_path, monkeypatch):
    run_page(page, tmp_path, monkeypatch, leave_out=needs_newer_torch)
