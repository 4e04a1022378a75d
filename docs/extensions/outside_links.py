"""Checks the links of README.md and CONTRIBUTING.md, which are not pages of the site."""

from __future__ import annotations

from pathlib import Path

from markdown_it import MarkdownIt
from myst_parser.mdit_to_docutils.base import default_slugify
from sphinx.application import Sphinx
from sphinx.util import logging


def links_in(page: Path) -> list[str]:
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    tokens = [token for block in blocks for token in block.children or ()]
    return [
        str(link) for token in tokens if (link := token.attrGet("href") or token.attrGet("src"))
    ]


def anchors_in(page: Path) -> set[str]:
    blocks = MarkdownIt().parse(page.read_text())
    titles = [blocks[at + 1] for at, block in enumerate(blocks) if block.type == "heading_open"]
    return {default_slugify(title.content) for title in titles}


def check(app: Sphinx, _environment: object) -> None:
    for page in app.srcdir.parent.glob("*.md"):
        for link in links_in(page):
            if "://" in link:
                continue
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                logging.getLogger(__name__).warning("%s: the link to %s is dead", page.name, link)


def setup(app: Sphinx) -> None:
    app.connect("env-check-consistency", check)
