"""Incremental detokenization, shared by every API: tokens -> UTF-8 -> output parser -> stop matching -> deltas."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import regex

from baton.protocol.jobs import Sample, Token
from baton.router.text.model_text import ModelText
from baton.router.text.parser import OutputParser, OutputSyntax, Part
from baton.router.text.stops import StopMatcher


@dataclass(frozen=True)
class TextOptions:
    """How a request's tokens are turned into text."""

    stops: Sequence[str] = ()
    stop_patterns: Sequence["regex.Pattern[str]"] = ()
    keep_stop: bool = False
    min_tokens: int = 0
    """Stop strings and stop patterns are not looked for in this many first tokens."""
    skip_special_tokens: bool = True
    continues_prompt: bool = False
    """Whether the output continues the prompt's text, as a completion does. A chat answer starts a new text."""
    syntax: OutputSyntax | None = None
    silent: bool = False
    """Whether only prompt logprobs or a pooled result are wanted, so that the job's one token is dropped."""
    alternatives: int = 0
    """The number of top logprobs that the client has asked for at each token."""


class Delta(msgspec.Struct, gc=False):
    """What some tokens add to one choice. A reply that is not streamed is the sum of its deltas."""

    index: int
    parts: list[Part] = []
    samples: list[Sample] = []
    offsets: list[int] = []
    """For each sample, the number of characters of the choice's text that come before it."""
    finish_reason: str | None = None
    stopped_by: str | int | None = None
    """The stop string, stop pattern or stop token id that ended the choice."""
    prompt_scores: list[Sample] | None = None
    """The logprobs of every prompt token but the first. Only a choice's first delta has them, if they are wanted."""
    pooled: bytes = b""
    """A pooling job's embedding or score, as float32."""

    def joined(self, kind: str) -> str:
        """Returns the text of all parts of this kind."""
        return "".join([part.text for part in self.parts if part.kind == kind])

    def extend(self, later: "Delta") -> None:
        self.parts += later.parts
        self.samples += later.samples
        self.offsets += later.offsets
        self.finish_reason, self.stopped_by = later.finish_reason, later.stopped_by
        if later.prompt_scores is not None:
            self.prompt_scores = later.prompt_scores


class ChoicePipeline:
    """Turns the tokens of one choice into deltas, one token at a time."""

    def __init__(self, index: int, text: ModelText, options: TextOptions) -> None:
        self.reasoning_tokens = 0
        self._thinking_left = options.syntax.thinking_budget if options.syntax else None
        self._has_ended_thinking = False
        self._index = index
        self._text = text
        self._options = options
        self._at_start = not options.continues_prompt
        self._undecoded = b""
        self._length = 0
        self._stops = StopMatcher(options.stops, options.stop_patterns, options.keep_stop)
        self._has_stops = bool(options.stops or options.stop_patterns)
        self._has_calls = False
        self._markup = options.syntax.markup if options.syntax else ""
        may_stop_at_space = options.stop_patterns or any(stop[-1:].isspace() for stop in options.stops)
        holds_space = not may_stop_at_space  # or such a stop would be found a token late
        self._parser = OutputParser(options.syntax, holds_space) if options.syntax and self._markup else None

    def push(self, token: Token) -> Delta:
        if self._options.silent:
            return Delta(self._index, finish_reason="length", pooled=token.sample.hidden)
        offset = self._length
        data = self._undecoded + self._piece(token)
        characters, used = codecs.utf_8_decode(data, "replace", token.finish is not None)
        self._undecoded = data[used:]
        self._length += len(characters)
        finish: str | None = token.finish
        stopped_by: str | int | None = None
        parts = self._parse(characters, ended=finish is not None)
        if self._has_stops and token.position >= self._options.min_tokens:
            parts = self._cut_at_stop(parts, ended=finish is not None)
        if self._stops.matched is not None:
            finish, stopped_by = "stop", self._stops.matched
        elif finish == "stop":
            stopped_by = token.sample.token_id
        if self._parser:
            self._has_calls = self._has_calls or any(part.kind == "call" for part in parts)
            if finish == "stop" and self._has_calls and (self._stops.matched or not self._parser.call_is_open):
                finish = "tool_calls"
        return Delta(self._index, parts, [token.sample], [offset], finish, stopped_by)

    def abort(self) -> Delta:
        """Returns the last delta of an aborted choice, with the text that had been held back."""
        parts = self._parser.feed("", ended=True) if self._parser else []
        return Delta(self._index, self._cut_at_stop(parts, ended=True), finish_reason="abort")

    def _parse(self, text: str, ended: bool) -> list[Part]:
        if not (parser := self._parser):
            return [Part("text", text)] if text else []
        was_thinking = parser.is_thinking
        parts = parser.feed(text, ended)
        if was_thinking or parser.is_thinking:
            self.reasoning_tokens += 1
            if was_thinking and self._thinking_left:
                self._thinking_left -= 1
        if self._thinking_left == 0 and not parser.is_thinking:
            self._has_ended_thinking = True
        return parts

    def tokens_to_force(self) -> list[int]:
        """Returns the tokens that end the reasoning if its budget has run out, once its last character is whole."""
        if self._thinking_left != 0 or not (self._parser and self._parser.is_thinking) or self._undecoded:
            return []
        assert self._options.syntax
        text = self._options.syntax.end_of_thinking(may_call=not self._has_ended_thinking)
        return self._text.encode(text, add_special_tokens=False)

    def _cut_at_stop(self, parts: list[Part], ended: bool) -> list[Part]:
        """Looks for stops in the answer's text. One that occurs in the reasoning or in a tool call ends nothing."""
        kept = []
        for part in [*parts, None] if ended else parts:
            is_text = part is not None and part.kind == "text"
            if text := self._stops.feed(part.text) if part and is_text else self._stops.end():
                kept.append(Part("text", text))
            if self._stops.matched is not None:
                break
            if part and not is_text:
                kept.append(part)
        return kept

    def _piece(self, token: Token) -> bytes:
        token_id, options = token.sample.token_id, self._options
        if token.finish == "stop" and not options.keep_stop:
            return b""
        special = self._text.special_tokens.get(token_id)
        if special and options.skip_special_tokens and special not in self._markup:
            return b""
        piece = self._text.first_piece(token_id) if self._at_start else self._text.piece(token_id)
        self._at_start = False
        return piece
