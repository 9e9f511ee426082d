"""The one way from tokens to what a client reads: tokens -> UTF-8 -> stop strings -> deltas."""

import codecs
from dataclasses import dataclass

from protocol.jobs import Sample, Token
from router.text.model_text import ModelText
from router.text.stops import StopStrings


@dataclass(slots=True)
class Delta:
    """What some tokens add to one choice. A reply that is not streamed is the sum of its deltas."""

    index: int
    text: str
    samples: list[Sample]
    offsets: list[int]
    """For each sample, how many characters of the choice's text come before it."""
    finish_reason: str | None = None

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.samples += later.samples
        self.offsets += later.offsets
        self.finish_reason = later.finish_reason


class ChoicePipeline:
    def __init__(self, index: int, text: ModelText, stops: list[str], continues_prompt: bool) -> None:
        self._index = index
        self._text = text
        self._at_start = not continues_prompt
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0
        self._stops = StopStrings(stops)

    def push(self, token: Token) -> Delta:
        token_id, piece = token.sample.token_id, b""
        if token.finish != "stop" and token_id not in self._text.special_ids:
            piece = self._text.first_piece(token_id) if self._at_start else self._text.piece(token_id)
            self._at_start = False
        offset, characters = self._length, self._utf8.decode(piece, final=token.finish is not None)
        self._length += len(characters)
        text = self._stops.feed(characters)
        finish = "stop" if self._stops.matched is not None else token.finish
        return Delta(self._index, text + self._stops.flush() if finish else text, [token.sample], [offset], finish)
