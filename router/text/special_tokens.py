"""The special tokens that a tokenizer puts around one text, or around a pair of texts."""

from itertools import groupby
from typing import NamedTuple

from tokenizers import Tokenizer


class Frame(NamedTuple):
    """With these known, texts are tokenized and truncated apart, and a query only once for all its documents."""

    before: list[int]
    between: list[int]
    after: list[int]
    first_typed: int | None
    """How many of `between` still have the first token type, or None if the tokenizer has only one type."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, is_pair: bool) -> "Frame":
        sample = tokenizer.encode("a", "a" if is_pair else None)
        gaps: list[list[int]] = [[]]
        for sequence, run in groupby(range(len(sample.ids)), sample.sequence_ids.__getitem__):
            if sequence is None:
                gaps[-1] += run
            else:
                gaps.append([])
        before, between, after = gaps if is_pair else (gaps[0], [], gaps[1])
        first_typed = sum(not sample.type_ids[index] for index in between) if any(sample.type_ids) else None
        ids = [[sample.ids[index] for index in gap] for gap in (before, between, after)]
        return cls(ids[0], ids[1], ids[2], first_typed)

    @property
    def length(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)
