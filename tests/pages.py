"""The Python examples of the Markdown pages."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"(<!-- not run -->\s*?)?^ *```(?:python|py) *\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def examples(text):
    """(first line's number, code) of each block that is not marked `<!-- not run -->`."""
    blocks = [block for block in _BLOCK.finditer(text) if not block[1]]
    return [(text.count("\n", 0, block.start(2)) + 1, textwrap.dedent(block[2])) for block in blocks]


def program(blocks):
    """The blocks as one program, whose line numbers are the page's."""
    source = ""
    for line, code in blocks:
        source += "\n" * (line - 1 - source.count("\n")) + code
    return source
