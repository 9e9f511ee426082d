"""One model's tokenizer and chat template."""

import logging
import re
from functools import cached_property
from hashlib import sha256

from tokenizers import Tokenizer

from baton.protocol.escapes import is_escaped, unescaped
from baton.protocol.workers import TextAssets
from baton.router.text import windows
from baton.router.text.chat_template import ChatTemplate
from baton.router.text.markers import markers_of
from baton.router.text.sandboxed import TextSandbox
from baton.router.text.special_tokens import Frame

log = logging.getLogger(__name__)

_FIM_TOKENS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
]
"""Each model family's fill-in-the-middle tokens, which go before the prefix, the suffix and the middle."""
_LOOK_ALIKES = "\uff1cA"
"""A normalizer that changes these characters, as NFKC does, can turn text that only resembles a marker into one."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the n-th other byte as U+0100 + n."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(0x100 + n): byte for n, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class ModelText:
    """The router's view of a model's text: it tokenizes, detokenizes token by token, and holds the chat templates."""

    def __init__(self, assets: TextAssets) -> None:
        self.assets = assets
        self._tokenizer = Tokenizer.from_str(assets.tokenizer_json)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self.special_tokens = {id_: token.content for id_, token in self._added.items() if token.special}
        self._markers = markers_of(assets)
        normalizer = self._tokenizer.normalizer
        folds = normalizer is not None and _LOOK_ALIKES not in normalizer.normalize_str(_LOOK_ALIKES)
        self._normalizes_into_markers = folds and self._markers.are_normalized
        self._guarded_tokenizer = self._markers.guarded(self._tokenizer)
        self.bos_id = self.token_id(assets.special_tokens.get("bos_token", ""))
        self.template = ChatTemplate(assets.chat_template or "", assets)
        vocabulary = self._tokenizer.get_vocab()
        """A digest of what each token id means. It is stored with background responses, so it must never change."""
        self.longest_token = max(map(len, vocabulary))
        self.vocabulary = sha256("\0".join(sorted(vocabulary, key=vocabulary.__getitem__)).encode()).hexdigest()
        """Says what token ids mean. Unlike a fingerprint, it stays the same in other releases."""
        self._pieces: dict[int, bytes] = {}
        self._context_ids = self.encode("a", add_special_tokens=False)

    @cached_property
    def tool_template(self) -> ChatTemplate:
        """The template for requests with tools. A model's second one is of no use if it asks for an unknown format."""
        if not self.assets.tool_template:
            return self.template
        own = ChatTemplate(self.assets.tool_template, self.assets)
        return own if own.has_known_format or not self.template.source else self.template

    def log_unknown_tool_format(self, model: str) -> None:
        """Says so if the model will be taught a tool-call format, in place of any that it was trained on."""
        sources = self.template.source + (self.assets.tool_template or "")
        if not sources or self.tool_template.has_known_format:
            return
        remedy = "so tools are described to it in the hermes format; to choose another, give --tool-call-parser"
        if "tool" in sources:
            log.warning("the chat template of %s has a tool-call format that Baton does not know, %s", model, remedy)
        else:
            log.info("the chat template of %s has no tool-call format, %s", model, remedy)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return windows.encode(self._tokenizer, text, add_special_tokens)

    def encode_prompt(self, prompt: str, add_special_tokens: bool) -> list[int]:
        """Tokenizes the result of `render_prompt`, in which a marker with a guard inside it is ordinary text."""
        plain = unescaped(prompt)
        markers = self._markers
        if self._normalizes_into_markers or (is_escaped(prompt) and markers.count(plain) > markers.count(prompt)):
            return windows.encode(self._guarded_tokenizer, prompt, add_special_tokens)
        return self.encode(plain, add_special_tokens)

    def piece(self, token_id: int) -> bytes:
        """Returns the bytes that a token adds in the middle of a text. They may be only part of a UTF-8 character."""
        if (piece := self._pieces.get(token_id)) is None:
            piece = self._pieces[token_id] = self._decode_after(token_id, self._context_ids)
        return piece

    def first_piece(self, token_id: int) -> bytes:
        """Returns the bytes of a token at the start of a text, where SentencePiece drops a leading space."""
        return self._decode_after(token_id, [])

    def _decode_after(self, token_id: int, before: list[int]) -> bytes:
        decode = self._tokenizer.decode
        text: str = decode([*before, token_id], skip_special_tokens=False)[len(decode(before, False)) :]
        if "\ufffd" in text:
            name = self._tokenizer.id_to_token(token_id) or ""
            if match := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if all(letter in _ALPHABET for letter in name):
                return bytes(_ALPHABET[letter] for letter in name)
        return text.encode()

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        # Unlike the tokenizer's `decode`, `decode_batch` releases the GIL.
        text: str = self._tokenizer.decode_batch([token_ids], skip_special_tokens)[0]
        return text

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(token)
        return token_id

    def token_string(self, token_id: int) -> str:
        return self._tokenizer.id_to_token(token_id) or ""

    @cached_property
    def frame(self) -> Frame:
        return Frame.of(self._tokenizer, is_pair=False)

    @cached_property
    def pair_frame(self) -> Frame:
        return Frame.of(self._tokenizer, is_pair=True)

    @cached_property
    def infill_tokens(self) -> list[int]:
        """The ids of the model's fill-in-the-middle tokens (prefix, suffix, middle), or none if it lacks them."""
        families = ([id_ for name in names if (id_ := self.token_id(name)) is not None] for names in _FIM_TOKENS)
        return next((ids for ids in families if len(ids) == 3), [])

    @cached_property
    def grammar_tokens(self) -> dict[str, int]:
        """The tokens that llguidance treats as special, which are not always those that the tokenizer does."""
        return {self._added[id_].content: id_ for id_ in self.sandbox.special_in_grammars(list(self._added))}

    @cached_property
    def sandbox(self) -> TextSandbox:
        return TextSandbox(self.assets)
