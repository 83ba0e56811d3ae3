"""The manual's pages, and their parts."""

import re

from support import ROOT

PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
_HEADING_OR_BLOCK = re.compile(r"^#+ ([^\n]+)|^( *)```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def headings(page):
    return [match[1] for match in _HEADING_OR_BLOCK.finditer(text_of(page)) if match[1]]


def blocks(page, *languages):
    """The page's code blocks in these languages, each with the heading above it."""
    found, heading = [], None
    for title, indent, language, code in _HEADING_OR_BLOCK.findall(text_of(page)):
        heading = title or heading
        if language in languages:
            found.append((heading, re.sub(f"(?m)^{indent}", "", code)))
    return found


def samples(page):
    return blocks(page, "python", "py", "python3")
