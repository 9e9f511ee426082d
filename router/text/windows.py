"""Tokenizes a long text in overlapping windows, because one tokenizer call holds about 150 bytes for each token.

A window's first tokens may be wrong for lack of what came before, and its last for lack of what follows. So two windows
are joined only where they agree on every token in the middle of their overlap. Where they do not, the earlier window
grows, at worst to the whole text.
"""

from bisect import bisect_left
from itertools import pairwise
from operator import ne
from typing import NamedTuple

from tokenizers import Tokenizer, models

_ONE_CALL_BYTES = 1 << 19
_STRIDE = 32_749
"""The stride is prime, so two windows that end in one long number disagree if digits are grouped from the right."""
_MARGIN = 256
_STARTS_TRIED = 4


class _Window:
    """The token ids of a part of the text. It has no offsets, because finding them would take 60% longer."""

    def __init__(self, tokenizer: Tokenizer, text: str, start: int, end: int) -> None:
        self.start, self.end = start, min(end, len(text))
        self.ids: list[int] = tokenizer.encode_batch_fast([text[start:end]], add_special_tokens=False)[0].ids


class _Overlap:
    """The token ids of a short part of the text, with the offset at which each token starts."""

    def __init__(self, tokenizer: Tokenizer, text: str, start: int, end: int) -> None:
        encoding = tokenizer.encode_batch([text[start:end]], add_special_tokens=False)[0]
        self.ids: list[int] = encoding.ids
        self.starts = [start + offset for offset, _ in encoding.offsets]
        words = encoding.word_ids
        self._word_starts = [at for at, pair in zip(self.starts[1:], pairwise(words), strict=True) if ne(*pair)]

    def word_starts(self, start: int, end: int) -> list[int]:
        return [offset for offset in self._word_starts if start <= offset < end]


class _Join(NamedTuple):
    """Says where one window's tokens end and those of the following window take over."""

    following: _Window
    dropped: int
    """How many of the earlier window's last tokens the following window replaces."""
    first: int
    """The index in the following window of the first token that replaces them."""


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Returns the same ids as one call on the whole text. Only the tokenizer's batch methods release the GIL."""
    is_long = len(text) > _ONE_CALL_BYTES or (len(text) > _ONE_CALL_BYTES // 4 and len(text.encode()) > _ONE_CALL_BYTES)
    if is_long and (joined := encode_in_windows(tokenizer, text, add_special_tokens)) is not None:
        return joined
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return ids


def encode_in_windows(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, stride: int = _STRIDE, margin: int = _MARGIN
) -> list[int] | None:
    """Returns None if the windows cannot be joined. `margin` must exceed the length of every added token."""
    sample = tokenizer.encode("a 1", add_special_tokens=add_special_tokens)
    # The sample shows which special tokens the tokenizer puts before and after a text.
    text_indices = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    if not text_indices:
        return None
    ids: list[int] = sample.ids[: text_indices[0]]
    interned: dict[int, int] = {}  # one int object for each id, or the list would take five times the memory
    window, first = _Window(tokenizer, text, 0, stride), 0
    while window.end < len(text):
        if join := _join(tokenizer, text, window, stride, margin):
            settled = window.ids[first : -join.dropped]
            ids += map(interned.setdefault, settled, settled)
            window, first = join.following, join.first
        else:
            start, end = window.start, 2 * window.end - window.start
            joined_at = window.ids[: first + 1]
            if not start and end >= len(text):
                return None
            del window  # frees its memory before the larger window is made
            window = _Window(tokenizer, text, start, end)
            if start and window.ids[: first + 1] != joined_at:
                return None
    ids += window.ids[first:] + sample.ids[text_indices[-1] + 1 :]
    return ids


def _join(tokenizer: Tokenizer, text: str, window: _Window, stride: int, margin: int) -> _Join | None:
    """Finds the next window, if one agrees with this one from two margins to one margin before its end."""
    low, high = window.end - 2 * margin, window.end - margin
    tail = _Overlap(tokenizer, text, max(window.start, low - 3 * margin), window.end)
    starts = tail.word_starts(low - 2 * margin, low - margin)[:_STARTS_TRIED]
    if isinstance(tokenizer.model, models.BPE):  # BPE tokens depend only on their neighbours, even inside a word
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
            return _Join(following, len(overlap.ids) - first, first) if agrees else None
    return None
