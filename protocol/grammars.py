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
        self.vocab_size = self._tokenizer.vocab_size if self._tokenizer else assets.vocab_size
        """That of a matcher's masks, which is at least the model's."""

    @property
    def tokenizer(self) -> LLTokenizer:
        if self._tokenizer is None:
            raise GrammarError("llguidance cannot use this model's tokenizer")
        return self._tokenizer

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some limits are passed only when a grammar is first used
        check(matcher)
        return matcher

    def matcher(self, grammar: str) -> LLMatcher:
        return self._compiled(grammar).deep_copy()


def check(matcher: LLMatcher) -> None:
    """A matcher that has failed raises nothing itself. Its masks would only ask for the end."""
    if matcher.is_error():
        raise GrammarError(" ".join(matcher.get_error().split())[:500])
