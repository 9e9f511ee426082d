"""A job's grammar is llguidance's. Routers check it and workers follow it, through the same compiler."""

from contextlib import suppress
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from protocol.workers import TextAssets

_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarError(Exception):
    pass


class Grammars:
    """For one model. Making this holds the GIL for up to a second, so it is done at start. Compile on a thread."""

    def __init__(self, assets: TextAssets) -> None:
        self._tokenizer: LLTokenizer | None = None
        self._compiled = lru_cache(32)(self._compile)
        for size in (assets.vocab_size, None):  # a tokenizer may have more tokens than its model
            with suppress(ValueError):
                self._tokenizer = self._tokenizer or LLTokenizer(
                    assets.tokenizer_json, size, list(assets.eos_token_ids)
                )

    @property
    def tokenizer(self) -> LLTokenizer:
        if self._tokenizer is None:
            raise GrammarError("llguidance cannot use this model's tokenizer")
        return self._tokenizer

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)
        mask(matcher)  # some limits are passed only when a grammar is first used
        return matcher

    def matcher(self, grammar: str) -> LLMatcher:
        return self._compiled(grammar).deep_copy()


def mask(matcher: LLMatcher) -> bytes:
    """A bit for each token that may come next. A matcher that has failed would only ask for the end."""
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        raise GrammarError(" ".join(matcher.get_error().split())[:500])
    return bits
