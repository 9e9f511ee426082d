"""One model's tokenizer and chat template."""

import re
from functools import cached_property
from typing import Any

from jinja2 import Template
from tokenizers import Tokenizer

from protocol.workers import TextAssets
from router.errors import ApiError
from router.text.template import environment

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the n-th other byte as U+0100 + n."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class ModelText:
    def __init__(self, assets: TextAssets) -> None:
        self.assets = assets
        self._tokenizer = Tokenizer.from_str(assets.tokenizer_json)
        self.special_ids = {id_ for id_, token in self._tokenizer.get_added_tokens_decoder().items() if token.special}
        self.longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._pieces: dict[int, bytes] = {}
        self._anchor = self.encode("a", add_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def piece(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. It may be only part of a character."""
        if token_id not in self._pieces:
            self._pieces[token_id] = self._spell(token_id, self._anchor)
        return self._pieces[token_id]

    def first_piece(self, token_id: int) -> bytes:
        """What a token gives at the start of a text, where SentencePiece drops a space."""
        return self._spell(token_id, [])

    def _spell(self, token_id: int, before: list[int]) -> bytes:
        decode = self._tokenizer.decode
        text: str = decode([*before, token_id], skip_special_tokens=False)[len(decode(before, False)) :]
        if "\ufffd" in text:
            name = self._tokenizer.id_to_token(token_id) or ""
            if match := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if all(letter in _ALPHABET for letter in name):
                return bytes(_ALPHABET[letter] for letter in name)
        return text.encode()

    @cached_property
    def _template(self) -> Template:
        return environment().from_string(self.assets.chat_template or "")

    def render_chat(self, messages: list[dict[str, Any]]) -> str:
        if self.assets.chat_template is None:
            raise ApiError(400, "This model has no chat template; use /v1/completions.", param="messages")
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None, **self.assets.special_tokens
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise ApiError(400, f"The model's chat template refused the messages: {error}", param="messages") from None
