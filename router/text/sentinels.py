"""Sentinels: unique stand-ins for a client's texts, which show what a chat template leaves out of its prompt.

The texts themselves cannot show that, because a template may trim or quote them, and because one may occur twice.
"""

import re

_PREFIX = "70413"
_SENTINEL = re.compile(rf"{_PREFIX}\d{{7}}")


class Sentinels:
    """Hands out sentinels. They are digits, which no filter of a template changes, and which can stand for a number."""

    def __init__(self) -> None:
        self._subjects: dict[str, str] = {}

    def new(self, subject: str = "") -> str:
        """`subject` says what the sentinel stands for, in the words of an error message."""
        sentinel = f"{_PREFIX}{len(self._subjects):07}"
        self._subjects[sentinel] = subject
        return sentinel

    def missing(self, prompt: str) -> list[str]:
        """Returns the subjects of the sentinels that are not in the prompt."""
        found = set(_SENTINEL.findall(prompt))
        return [subject for sentinel, subject in self._subjects.items() if sentinel not in found]
