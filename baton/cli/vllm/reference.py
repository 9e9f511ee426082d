"""Writes the table of vLLM's flags into the page that is named on the command line: `make docs`."""

import re
import sys
from pathlib import Path

from baton.cli.vllm.rows import Row
from baton.cli.vllm.table import ALIASES, ROWS

_SECTION = re.compile(r"^### Honoured flags\n.*?(?=^## )", re.DOTALL | re.MULTILINE)
_PARTS = {
    "honoured": ("Honoured flags", "What Baton does"),
    "accepted": ("Accepted flags", "Why they are not needed"),
    "refused": ("Refused flags", "What to do instead"),
}


def _line(row: Row) -> str:
    short = {flag: f" (`{alias}`)" for alias, flag in ALIASES.items()}
    flags = ", ".join(f"`{flag}`{short.get(flag, '')}" for flag in row.flags)
    exceptions = (
        f", unless the value is {' or '.join(f'`{each}`' for each in row.exceptions)}" if row.exceptions else ""
    )
    text = re.sub(r"(?<![`\w])(--[a-z-]+|/[a-z_]+|HF_[A-Z_]+)", r"`\1`", row.text)
    text = re.sub(r"\(docs/(\w+\.md)\)", r"([\1](\1))", text)
    return f"| {flags}{exceptions} | {text} |"


def with_tables(page: str) -> str:
    """Returns the page with the tables of flags written anew."""
    lines = []
    for verdict, (title, column) in _PARTS.items():
        rows = [_line(row) for row in ROWS if row.verdict == verdict]
        lines += [f"### {title}", "", f"| vLLM's flags | {column} |", "|---|---|", *rows, ""]
    return _SECTION.sub(lambda _: "\n".join(lines) + "\n", page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_tables(path.read_text()))
