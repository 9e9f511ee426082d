"""Reads the text files that users write, such as key files, traces and chat templates. They must be UTF-8."""

from pathlib import Path

from baton.runtime.startup import StartupError


def read_text(path: Path) -> str:
    """Raises `StartupError`, which names the file, if it is not UTF-8."""
    try:
        return decode_utf8(path.expanduser().read_bytes())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{path} is not UTF-8 text: line {line} {error.reason}; save it as UTF-8") from None


def decode_utf8(data: bytes) -> str:
    """Drops a byte-order mark. The `reason` of a `UnicodeDecodeError` is a clause for the user."""
    refuse_nul_bytes(data)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        error.reason = "has a character in another encoding, such as Latin-1"
        raise


def refuse_nul_bytes(data: bytes) -> None:
    """UTF-16 without a byte-order mark can be valid UTF-8, so only its NUL bytes keep it from being misread."""
    if (position := data.find(0)) >= 0:
        raise UnicodeDecodeError("utf-8", data, position, position + 1, "has NUL bytes, as UTF-16 does")
