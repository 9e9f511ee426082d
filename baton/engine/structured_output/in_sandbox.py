"""The code that runs in a grammar's sandbox: the compiled grammar, and a matcher for each job that uses it."""

import ctypes
import os
from functools import cached_property

import msgspec
from llguidance import LLExecutor, LLMatcher

from baton.protocol.grammars import Grammars, problem_of
from baton.protocol.workers import TextAssets

_MAX_THREADS = 8


class Matchers:
    """The matchers of one grammar. One thread opens matchers while another computes masks.

    Each result is a mask with a bit for each token, or an error message.
    """

    def __init__(self, setup: bytes) -> None:
        assets = msgspec.msgpack.decode(setup, type=TextAssets)
        self._grammars = Grammars(assets)
        self._mask_bytes = 4 * -(-assets.vocab_size // 32)
        self._compiled: LLMatcher | None = None
        self._matchers: dict[int, LLMatcher] = {}

    def open(self, number: int, grammar: str | None, token_ids: list[int], closed: list[int]) -> bytes | str:
        """Opens a matcher, and returns its mask after these tokens. Only the first call needs the grammar."""
        for each in closed:
            self._matchers.pop(each, None)
        self._compiled = self._compiled or self._grammars.matcher(grammar or "")
        self._matchers[number] = matcher = self._compiled.deep_copy()
        matcher.consume_tokens(token_ids)
        return self._mask(matcher, matcher.compute_bitmask())

    def advance(self, updates: list[tuple[int, list[int]]]) -> list[bytes | str]:
        """Feeds some matchers their new tokens, and returns their next masks."""
        matchers = {number: matcher for number, _ in updates if (matcher := self._matchers.get(number))}
        for number, token_ids in updates:
            if number in matchers:
                matchers[number].consume_tokens(token_ids)
        masks = dict(zip(matchers, self._compute_masks(list(matchers.values())), strict=True))
        return [
            self._mask(matchers[number], masks[number]) if number in masks else "it is closed" for number, _ in updates
        ]

    def _compute_masks(self, matchers: list[LLMatcher]) -> list[bytes]:
        if len(matchers) <= 1:
            return [matcher.compute_bitmask() for matcher in matchers]
        size = 4 * -(-self._grammars.tokenizer.vocab_size // 32)
        masks = (ctypes.c_uint32 * (size // 4 * len(matchers)))()
        rows = [(matcher, row) for row, matcher in enumerate(matchers)]
        self._threads.unsafe_compute_mask_ptr(rows, ctypes.addressof(masks), size, len(matchers))
        return [ctypes.string_at(ctypes.addressof(masks) + row * size, size) for _, row in rows]

    def _mask(self, matcher: LLMatcher, bits: bytes) -> bytes | str:
        return problem_of(matcher) or bits[: self._mask_bytes].ljust(self._mask_bytes, b"\0")

    @cached_property
    def _threads(self) -> LLExecutor:
        return LLExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
