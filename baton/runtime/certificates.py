"""Keeps TLS credentials in step with their files, which tools such as cert-manager replace while a process runs."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from baton.runtime.startup import StartupError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")


class RotatingCredentials(Generic[T]):
    """The result of `load`, which is called again whenever the content of one of the files has changed.

    A rotation replaces the files one at a time, so for a moment a key may not fit its certificate. While `load` fails,
    the credentials that were loaded last stay in use.
    """

    def __init__(self, files: Iterable[str | Path | None], load: Callable[[], T]) -> None:
        self._files = [Path(file) for file in files if file]
        self._load = load
        self._contents: list[bytes | None] = []
        self._credentials: T | None = None

    def current(self) -> T:
        """Returns the credentials for a new connection. It raises `load`'s error only if no load has ever worked."""
        contents = list(map(_content, self._files))  # read before loading, so that no change can slip in between
        if self._credentials is None:
            self._credentials = self._load()
        elif contents != self._contents:
            names = ", ".join(map(str, self._files))
            try:
                self._credentials = self._load()
            except (OSError, StartupError) as error:
                log.warning("keeping the earlier certificates, since %s cannot be used: %s", names, first_line(error))
            else:
                log.info("loaded the new certificates in %s", names)
        self._contents = contents
        return self._credentials


def _content(file: Path) -> bytes | None:
    with suppress(OSError):
        return file.read_bytes()
    return None
