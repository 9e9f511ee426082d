"""What a router's sandbox runs. `sandboxed.py` calls these methods."""

import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate

import msgspec
import regex
from llguidance.gbnf_to_lark import any_to_lark

from baton.protocol.grammars import Grammars
from baton.protocol.workers import TextAssets
from baton.router.text.chat_template import ChatTemplate
from baton.router.text.model_text import ModelText

_COUNTED_AT_ONCE, _SAMPLED_ONE_IN = 1 << 14, 64


class TextWork:
    def __init__(self, setup: bytes) -> None:
        assets = msgspec.msgpack.decode(setup, type=TextAssets)
        self._text, self._grammars = ModelText(assets), Grammars(assets)
        self._template = lru_cache(2)(lambda source: ChatTemplate(source, assets))

    def special_in_grammars(self, token_ids: list[int]) -> list[int]:
        return list(filter(self._grammars.tokenizer.is_special_token, token_ids))

    def check_grammar(self, grammar: str) -> None:
        self._grammars.matcher(grammar)

    def gbnf_to_lark(self, grammar: str) -> str:
        return any_to_lark(grammar)

    def size_of_pattern(self, pattern: str) -> int:
        compiled = regex.compile(pattern, cache_pattern=False)
        if compiled.match(""):
            raise ValueError("it matches where there is no text")
        return sys.getsizeof(compiled)

    def render(self, source: str, messages_and_arguments: bytes) -> str:
        messages, arguments = msgspec.json.decode(messages_and_arguments)
        return self._template(source).render(messages, **arguments)

    def encode(self, text: str, add_special_tokens: bool, is_rendered: bool, most: int) -> list[int] | None:
        """None if it has more than `most` tokens."""
        if len(text.encode()) > most and self._is_clearly_over(text, most):
            return None
        encode = self._text.encode_prompt if is_rendered else self._text.encode
        token_ids = encode(text, add_special_tokens)
        return token_ids if len(token_ids) <= most else None

    def _is_clearly_over(self, text: str, most: int) -> bool:
        """Counting pieces of it tells that early, to within a hundredth. A sample says whether that is worth doing."""

        def counts(step: int) -> Iterator[int]:
            starts = range(0, len(text), step * _COUNTED_AT_ONCE)
            return (len(self._text.encode(text[start : start + _COUNTED_AT_ONCE], False)) for start in starts)

        if _SAMPLED_ONE_IN * sum(counts(_SAMPLED_ONE_IN)) < most:
            return False
        return any(count > 1.01 * most for count in accumulate(counts(1)))
