"""Tokenizes a long text in overlapping windows, because one call holds some 150 bytes for each token.

A window's first tokens may be wrong for lack of what came before, and its last for lack of what follows. So two
windows are joined only where they agree on every token in the middle of their overlap. Where they do not, the earlier
window grows, at worst to the whole text.
"""

from bisect import bisect_left
from typing import NamedTuple

from tokenizers import Tokenizer, models

_ONE_CALL_BYTES = 1 << 19
_STRIDE = 32_749
"""It is prime, so two windows that end in one long number disagree if its digits are grouped from the right."""
_MARGIN = 256
_STARTS_TRIED = 4


class _Token(NamedTuple):
    id: int
    start: int
    end: int
    starts_word: bool


class _Window:
    def __init__(self, tokenizer: Tokenizer, text: str, start: int, end: int) -> None:
        self.start, self.end = start, min(end, len(text))
        self._encoding = tokenizer.encode_batch([text[start:end]], add_special_tokens=False)[0]
        self.ids: list[int] = self._encoding.ids

    def index(self, place: int) -> int:
        """The number of tokens that start before a place in the whole text."""
        return bisect_left(range(len(self.ids)), place, key=lambda index: self._token(index).start)

    def tokens(self, start: int, end: int) -> list[_Token]:
        return list(map(self._token, range(self.index(start), self.index(end))))

    def _token(self, index: int) -> _Token:
        span, word = self._encoding.token_to_chars(index), self._encoding.token_to_word
        assert span is not None
        start, end = span
        starts_word = not index or word(index) != word(index - 1)
        return _Token(self.ids[index], self.start + start, self.start + end, starts_word)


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
        if following := _following(tokenizer, text, window, stride, margin):
            joint = window.end - 2 * margin
            settled = window.ids[first : window.index(joint)]
            ids += map(shared.setdefault, settled, settled)
            window, first = following, following.index(joint)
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


def _following(tokenizer: Tokenizer, text: str, window: _Window, stride: int, margin: int) -> _Window | None:
    """The next window, if one agrees with this one from two margins to one margin before its end."""
    low, high = window.end - 2 * margin, window.end - margin
    expected, before = window.tokens(low, high), window.tokens(low - 2 * margin, low - margin)
    if not expected or not text[expected[0].start : high].strip():  # what follows white space decides how it is split
        return None
    starts = [token.start for token in before if token.starts_word]
    if isinstance(tokenizer.model, models.BPE):  # its tokens depend only on their neighbours, even inside a word
        starts = starts or [token.start + shift for token in before[:1] for shift in range(_STARTS_TRIED)]
    elif not any(token.starts_word for token in expected):
        return None
    for start in starts[:_STARTS_TRIED]:
        trial = _Window(tokenizer, text, start, window.end)
        if trial.tokens(low, high) == expected:
            following = _Window(tokenizer, text, start, window.end + stride)
            return following if following.tokens(low, high) == expected else None
    return None
