"""The code that runs inside a router's sandbox process."""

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

_CHUNK_CHARACTERS = 1 << 14
_SAMPLE_STRIDE = 64


class TextSandboxHandler:
    """Serves the calls of `TextSandbox` in `sandboxed.py`, whose methods have the same names."""

    def __init__(self, setup: bytes) -> None:
        assets = msgspec.msgpack.decode(setup, type=TextAssets)
        self._text = ModelText(assets)
        self._grammars = Grammars(assets)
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

    def encode(self, text: str, add_special_tokens: bool, is_rendered: bool, max_tokens: int) -> list[int] | None:
        """Tokenizes the text, or returns None if it has more than `max_tokens` tokens."""
        if len(text.encode()) > max_tokens and self._is_clearly_over(text, max_tokens):
            return None
        encode = self._text.encode_prompt if is_rendered else self._text.encode
        token_ids = encode(text, add_special_tokens)
        return token_ids if len(token_ids) <= max_tokens else None

    def _is_clearly_over(self, text: str, max_tokens: int) -> bool:
        """Detects an overlong text early, by counting the tokens of its chunks, which is right to within 1%.

        A sample of the chunks is counted first, to see whether the full count is worth doing.
        """

        def counts(step: int) -> Iterator[int]:
            starts = range(0, len(text), step * _CHUNK_CHARACTERS)
            return (len(self._text.encode(text[start : start + _CHUNK_CHARACTERS], False)) for start in starts)

        if _SAMPLE_STRIDE * sum(counts(_SAMPLE_STRIDE)) < max_tokens:
            return False
        return any(count > 1.01 * max_tokens for count in accumulate(counts(1)))
