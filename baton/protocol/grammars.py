"""The grammar compiler for structured output, which is llguidance.

Routers validate a job's grammar and workers enforce it, both through this module. A grammar can crash the compiler or
keep it busy for minutes, so both use it only in a sandbox.
"""

from contextlib import suppress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton.protocol.workers import TextAssets

COMPILE_SECONDS = 20.0
_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarError(Exception):
    """A grammar cannot be compiled. The message is a clause for the client."""


class Grammars:
    """Compiles grammars for one model's tokenizer. Building this object takes up to a second."""

    def __init__(self, assets: TextAssets) -> None:
        self._tokenizer: LLTokenizer | None = None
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

    def matcher(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some limits are exceeded only when a grammar is first used
        if problem := problem_of(matcher):
            raise GrammarError(problem)
        return matcher


def problem_of(matcher: LLMatcher) -> str | None:
    """Returns why a matcher has failed, or None. A failed matcher raises nothing, and its masks allow only EOS."""
    if not matcher.is_error():
        return None
    error = " ".join(matcher.get_error().split())
    return "it is too large or too complex for llguidance" if error.startswith("panic") else error[:500]
