"""Guesses a sequence's next tokens: those that followed the last time that it ended as it does now.

A guess is only ever checked against what the seed samples at its position, so it cannot change an answer.
"""

import sys

SHORTEST_MATCH = 2
_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.75)
"""The chance that a guess is right, after a match of 2, 3, ... tokens. The last is for any longer one too."""
_LONGEST_MATCH = SHORTEST_MATCH + len(_PRIORS) - 1
_LEARNING_RATE = 0.1


class NgramProposer:
    """It scores its guesses whether or not they are computed. So it backs off at no cost, and sees when to resume."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = ""
        """A character for each token, since strings are quick to search."""
        self._chances = list(_PRIORS)
        self._source = 0
        """Where the earlier passage goes on."""
        self._matched = 0

    def draft(self, most: int, least_chance: float) -> tuple[int, ...]:
        """As many tokens as have that chance of all being right."""
        self._catch_up()
        chance, count = 1.0, 0
        while self._matched and count < most:
            if (chance := chance * self._chances[_class_of(self._matched + count)]) < least_chance:
                break
            count += 1
        return tuple(self._tokens[self._source : self._source + count])

    def _catch_up(self) -> None:
        fresh = self._tokens[len(self._text) :]
        for token in fresh if self._matched else ():
            is_right, kind = token == self._tokens[self._source], _class_of(self._matched)
            self._chances[kind] += _LEARNING_RATE * (is_right - self._chances[kind])
            if not is_right:
                self._matched = 0
                break
            self._source, self._matched = self._source + 1, self._matched + 1
        text = self._text = self._text + "".join([chr(token % sys.maxunicode) for token in fresh])
        for length in range(max(SHORTEST_MATCH, self._matched + 1), _LONGEST_MATCH + 1):
            if (start := text.rfind(text[-length:], 0, -1)) < 0:
                break
            self._source, self._matched = start + length, length


def _class_of(matched: int) -> int:
    return min(matched, _LONGEST_MATCH) - SHORTEST_MATCH
