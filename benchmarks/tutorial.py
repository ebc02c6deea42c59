"""Runs the tutorial at its full length, and keeps its pictures for the manual."""

import os
import re
import shutil
import tempfile

from benchmarks.report import DOCS

if __name__ == "__main__":
    samples = re.findall(r"^```python\n(.*?)^```", (DOCS / "tutorial.md").read_text("utf-8"), re.MULTILINE | re.DOTALL)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        exec("\n".join(samples))
        for name in ("curves", "day"):
            shutil.copy(f"{name}.png", DOCS / "images" / f"tutorial_{name}.png")
        os.chdir(DOCS)  # Windows cannot delete the current folder
