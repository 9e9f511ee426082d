"""Speculative decoding by n-gram prompt lookup, which needs no draft model.

The proposer finds the latest earlier occurrence of the sequence's last few tokens, and proposes the tokens that
followed it. `Scheduler.commit` in core/scheduler.py verifies them.

A draft token is accepted only if it equals the seeded sample at its position, so it cannot change an answer.
"""

import sys

SHORTEST_MATCH = 2
_PRIORS = (0.15, 0.3, 0.45, 0.6, 0.75)
"""The prior acceptance rate of a draft token after a match of 2, 3, ... tokens. The last covers longer matches too."""
_LONGEST_MATCH = SHORTEST_MATCH + len(_PRIORS) - 1
_LEARNING_RATE = 0.1


class NgramProposer:
    """Proposes draft tokens for one sequence, and learns its acceptance rate for each length of match.

    It checks its predictions against the real tokens even when it has proposed nothing. So it stops drafting where
    drafts fail, and finds out at no cost when to resume.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = ""
        """The tokens as one character each, because strings are fast to search."""
        self._acceptance_rates = list(_PRIORS)
        self._source = 0
        """The position of the token that follows the earlier match."""
        self._matched = 0

    def propose(self, limit: int, min_probability: float) -> tuple[int, ...]:
        """Returns the longest draft, up to `limit` tokens, that is accepted whole with at least that probability."""
        self._catch_up()
        probability, count = 1.0, 0
        while self._matched and count < limit:
            if (probability := probability * self._acceptance_rates[_bucket(self._matched + count)]) < min_probability:
                break
            count += 1
        return tuple(self._tokens[self._source : self._source + count])

    def _catch_up(self) -> None:
        new_tokens = self._tokens[len(self._text) :]
        for token in new_tokens if self._matched else ():
            is_accepted, bucket = token == self._tokens[self._source], _bucket(self._matched)
            self._acceptance_rates[bucket] += _LEARNING_RATE * (is_accepted - self._acceptance_rates[bucket])
            if not is_accepted:
                self._matched = 0
                break
            self._source, self._matched = self._source + 1, self._matched + 1
        text = self._text = self._text + "".join([chr(token % sys.maxunicode) for token in new_tokens])
        for length in range(max(SHORTEST_MATCH, self._matched + 1), _LONGEST_MATCH + 1):
            if (start := text.rfind(text[-length:], 0, -1)) < 0:
                break
            self._source, self._matched = start + length, length


def _bucket(matched: int) -> int:
    return min(matched, _LONGEST_MATCH) - SHORTEST_MATCH
