"""Loads a checkpoint's tokenizer, the same way at every version of `transformers`."""

from pathlib import Path
from typing import Any

import msgspec
from transformers import AutoTokenizer, PreTrainedTokenizerFast


class _Decoder(msgspec.Struct):
    type: str = ""
    decoders: "list[_Decoder]" = []

    @property
    def is_byte_level(self) -> bool:
        return self.type == "ByteLevel" or any(each.is_byte_level for each in self.decoders)


class _Serialized(msgspec.Struct):
    decoder: _Decoder | None = None


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    return match_tokenizer_file(AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code), folder)


def match_tokenizer_file(tokenizer: Any, folder: Path) -> Any:
    """Returns the tokenizer, or the one in tokenizer.json if only one of the two is byte-level.

    A class such as `LlamaTokenizer` takes only the vocabulary from that file, and brings its own rules. With a
    byte-level vocabulary, for which many checkpoints declare that class, those rules lose every space.
    """
    path = folder / "tokenizer.json"
    if not path.exists() or (in_file := _decoder_of(path.read_bytes())) is None:
        return tokenizer
    loaded = _decoder_of(tokenizer.backend_tokenizer.to_str()) or _Decoder()
    if loaded.is_byte_level == in_file.is_byte_level:
        return tokenizer
    return PreTrainedTokenizerFast.from_pretrained(folder)


def _decoder_of(serialized: bytes | str) -> _Decoder | None:
    return msgspec.json.decode(serialized, type=_Serialized).decoder
