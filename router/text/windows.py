"""Tokenizes a long text in overlapping windows, because one call holds some 150 bytes for each token.

A window's first tokens may be wrong for lack of what came before, and its last for lack of what follows. So two
windows are joined only where they agree on every token in the middle of their overlap. Where they do not, the earlier
window grows, at worst to the whole text.
"""

from bisect import bisect_left
from itertools import pairwise
from operator import ne
from typing import NamedTuple

from tokenizers import Tokenizer, models

_ONE_CALL_BYTES = 1 << 19
_STRIDE = 32_749
"""It is prime, so two windows that end in one long number disagree if its digits are grouped from the right."""
_MARGIN = 256
_STARTS_TRIED = 4


class _Window:
    """Part of the text, with only its ids. Finding each token's place as well would take 60% longer."""

    def __init__(self, tokenizer: Tokenizer, text: str, start: int, end: int) -> None:
        self.start, self.end = start, min(end, len(text))
        self.ids: list[int] = tokenizer.encode_batch_fast([text[start:end]], add_special_tokens=False)[0].ids


class _Overlap:
    """A short part of the text, with the place at which each token starts."""

    def __init__(self, tokenizer: Tokenizer, text: str, start: int, end: int) -> None:
        encoding = tokenizer.encode_batch([text[start:end]], add_special_tokens=False)[0]
        self.ids: list[int] = encoding.ids
        self.starts = [start + offset for offset, _ in encoding.offsets]
        words = encoding.word_ids
        self._word_starts = [at for at, pair in zip(self.starts[1:], pairwise(words), strict=True) if ne(*pair)]

    def word_starts(self, start: int, end: int) -> list[int]:
        return [place for place in self._word_starts if start <= place < end]


class _Joint(NamedTuple):
    following: _Window
    dropped: int
    """How many of the earlier window's last tokens the following window replaces."""
    first: int
    """The index in the following window of the first token that replaces them."""


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Gives the ids of one call. The tokenizer's batch methods are used because only they release the GIL."""
    is_long = len(text) > _ONE_CALL_BYTES or (len(text) > _ONE_CALL_BYTES // 4 and len(text.encode()) > _ONE_CALL_BYTES)
    if is_long and (joined := encode_in_windows(tokenizer, text, add_special_tokens)) is not None:
        return joined
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


def encode_in_windows(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, stride: int = _STRIDE, margin: int = _MARGIN
) -> list[int] | None:
    """Gives None if the windows cannot be joined. `margin` must exceed the length of every added token."""
    sample = tokenizer.encode("a 1", add_special_tokens=add_special_tokens)
    if not (own := [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]):
        return None
    ids: list[int] = sample.ids[: own[0]]
    shared: dict[int, int] = {}  # one object for each id, or the list would take five times the memory
    window, first = _Window(tokenizer, text, 0, stride), 0
    while window.end < len(text):
        if joint := _join(tokenizer, text, window, stride, margin):
            settled = window.ids[first : -joint.dropped]
            ids += map(shared.setdefault, settled, settled)
            window, first = joint.following, joint.first
        else:
            start, end, joined_at = window.start, 2 * window.end - window.start, window.ids[: first + 1]
            if not start and end >= len(text):
                return None
            del window  # before a larger one is made
            window = _Window(tokenizer, text, start, end)
            if start and window.ids[: first + 1] != joined_at:
                return None
    ids += window.ids[first:] + sample.ids[own[-1] + 1 :]
    return ids


def _join(tokenizer: Tokenizer, text: str, window: _Window, stride: int, margin: int) -> _Joint | None:
    """Finds the next window, if one agrees with this one from two margins to one margin before its end."""
    low, high = window.end - 2 * margin, window.end - margin
    tail = _Overlap(tokenizer, text, max(window.start, low - 3 * margin), window.end)
    starts = tail.word_starts(low - 2 * margin, low - margin)[:_STARTS_TRIED]
    if isinstance(tokenizer.model, models.BPE):  # its tokens depend only on their neighbours, even inside a word
        starts += range(low - 2 * margin, low - 2 * margin + _STARTS_TRIED)
    elif not tail.word_starts(low, high):
        return None
    for start in starts:
        overlap = _Overlap(tokenizer, text, start, window.end)
        first, last = bisect_left(overlap.starts, low), bisect_left(overlap.starts, high)
        if first == last or not text[overlap.starts[first] : high].strip():
            return None  # what follows white space decides how it is split
        if window.ids[first - len(overlap.ids) :] == overlap.ids[first:]:
            following = _Window(tokenizer, text, start, window.end + stride)
            agrees = following.ids[:last] == overlap.ids[:last]
            return _Joint(following, len(overlap.ids) - first, first) if agrees else None
    return None
