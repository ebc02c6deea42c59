"""A hook of MkDocs that writes the search index as a script, since a page opened from disk may not read JSON."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig


def on_post_build(config: MkDocsConfig) -> None:
    folder = Path(config.site_dir, "search")
    index = (folder / "search_index.json").read_text("utf-8")
    (folder / "search_index.js").write_text(f"const searchIndex = {index};", "utf-8")
