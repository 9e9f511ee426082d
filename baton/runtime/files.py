"""Reads text files that people have saved."""

import codecs
from pathlib import Path


def read_text(path: Path, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 where a byte-order mark says so."""
    return as_text(path.expanduser().read_bytes(), errors)


def as_text(data: bytes, errors: str = "strict") -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes files
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors)
