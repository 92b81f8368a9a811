"""MkDocs hooks that turn the repository's pages, which are written for its browser, into a site."""

import logging
import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
FROM_THE_ROOT = {
    "index.md": ROOT / "README.md",
    "changelog.md": ROOT / "CHANGELOG.md",
    "contributing.md": ROOT / "CONTRIBUTING.md",
}
CODE_OR_LINK = re.compile(
    r"^```.*?^```|`[^`\n]*`"
    r"|\[(?P<text>[^\]\n]*)\]\((?!\w+:|#)(?P<path>[^)#\s]+)(?P<anchor>#[^)\s]*)?\)",
    re.MULTILINE | re.DOTALL,
)

logger = logging.getLogger("mkdocs.hooks")


def on_config(config):
    """List the pages in the order in which the README last mentions them."""
    readme = FROM_THE_ROOT["index.md"].read_text(encoding="utf-8")
    pages = [page.relative_to(DOCS).as_posix() for page in sorted(DOCS.rglob("*.md"))]
    pages.sort(key=lambda page: (f"docs/{page}" not in readme, readme.rfind(f"docs/{page}")))
    references = [page for page in pages if page.startswith("reference/")]
    home, *others = (name for name, source in FROM_THE_ROOT.items() if source.exists())
    guides = [page for page in pages if page not in references]
    config.nav = [{"Overview": home}, *guides, {"Reference": references}, *others]


def on_files(files, config):
    for name, source in FROM_THE_ROOT.items():
        if source.exists():
            files.append(File.generated(config, name, abs_src_path=str(source)))


def on_page_markdown(markdown, page, **_):
    """Point links at the site's pages. A link to source code becomes plain text."""
    places = {source: DOCS / name for name, source in FROM_THE_ROOT.items()}
    source, place = Path(page.file.abs_src_path), DOCS / page.file.src_uri

    def moved(link):
        if link["path"] is None:
            return link[0]
        target = (source.parent / link["path"]).resolve()
        if not target.exists():
            logger.warning("%s links to %s, which does not exist.", source.name, link["path"])
            return link["text"]
        target = places.get(target, target)
        if not target.is_relative_to(DOCS) or target.is_dir():
            return link["text"]
        path = Path(os.path.relpath(target, place.parent)).as_posix()
        return f"[{link['text']}]({path}{link['anchor'] or ''})"

    return CODE_OR_LINK.sub(moved, markdown)
