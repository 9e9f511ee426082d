"""The renderer of replies that have `choices`, which completions and chat share."""

import math
import secrets
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from statistics import fmean
from typing import ClassVar

import msgspec

from baton.protocol.jobs import Sample
from baton.router.apis.openai.generation_request import GenerationRequest
from baton.router.apis.openai.usage import (
    cached_tokens_details,
    hidden_states,
    routed_experts,
    timing_fields,
    usage_fields,
)
from baton.router.errors import ApiError
from baton.router.http.bodies import off_loop_if
from baton.router.http.stream import Renderer, is_heavy
from baton.router.http.tenant_memory import SMALL_BYTES
from baton.router.serving.request import PreparedRequest
from baton.router.serving.request_state import RequestState
from baton.router.text.parser import Part
from baton.router.text.pipeline import Delta
from baton.router.validation import Json, without_unicode_line_breaks

DONE = b"data: [DONE]\n\n"
_HOLE = secrets.token_hex(16)
"""It stands for the text in a chunk that is rendered as a template."""
_encode = msgspec.json.Encoder().encode


def as_events(chunks: list[Json]) -> bytes:
    return without_unicode_line_breaks(b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in chunks]))


def encoded_list(items: Iterable[object]) -> msgspec.Raw:
    """Encodes item by item. As objects, a long list of logprobs takes ten times the room and holds the GIL."""
    return msgspec.Raw(b"[%b]" % b",".join(map(_encode, items)))


class ChoicesRenderer(Renderer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerationRequest, prepared: PreparedRequest, wants_logprobs: bool) -> None:
        self.request = request
        self.prepared = prepared
        self._wants_logprobs = wants_logprobs
        self.id = request.request_id or self.id_prefix + secrets.token_hex(12)
        self._head = {"id": self.id, "created": int(time.time()), "model": prepared.name}
        self._samples: defaultdict[int, list[Sample]] = defaultdict(list)
        self._begun: set[int] = set()
        self._collected = [Delta(index) for index in range(len(prepared.jobs))]
        self._sends_only_text = not (
            wants_logprobs
            or request.return_token_ids
            or request.stream_options.continuous_usage_stats
            or prepared.jobs[0].sampling.wants_aux_outputs
        )
        self._prompt_logprobs: dict[int, msgspec.Raw] = {}
        self._around_text: dict[int, list[bytes]] = {}

    @abstractmethod
    def content(self, delta: Delta, streamed: bool, first: bool) -> Json:
        """Returns the fields of a choice that hold what the model wrote."""

    @abstractmethod
    def logprobs(self, delta: Delta, first: bool) -> Json: ...

    def opening(self) -> Json | None:
        """Returns the content of a chunk that comes before a choice's first text."""
        return None

    def prompt_fields(self, delta: Delta) -> Json:
        """Returns the token ids and logprobs of a choice's prompt, if the request asks for them."""
        fields: Json = (
            {"prompt_token_ids": self.prepared.jobs[delta.index].prompt} if self.request.return_token_ids else {}
        )
        if (count := self.request.prompt_logprobs) is not None:
            if (prompt := delta.index // self.request.choices) not in self._prompt_logprobs:
                ranked = (self._ranked(sample, count) for sample in delta.prompt_scores or ())
                self._prompt_logprobs[prompt] = encoded_list(chain([None], ranked))
            fields["prompt_logprobs"] = self._prompt_logprobs[prompt]
        return fields

    def _ranked(self, sample: Sample, count: int) -> Json:
        best = [(id_, logprob, rank) for rank, (id_, logprob) in enumerate(sample.alternatives[:count], 1)]
        return {
            str(id_): {"logprob": logprob, "rank": rank, "decoded_token": self.token_name(id_)}
            for id_, logprob, rank in [(sample.token_id, sample.logprob, sample.rank), *best]
        }

    def token_name(self, token_id: int) -> str:
        if self.request.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self.prepared.text.piece(token_id).decode(errors="replace")

    def collect(self, delta: Delta) -> None:
        self._collected[delta.index].extend(delta)

    async def whole(self, state: RequestState) -> bytes:
        is_large = is_heavy(self._collected) or self.prepared.reply_bytes > SMALL_BYTES
        return await off_loop_if(is_large, lambda: msgspec.json.encode(self.body(state)))

    def body(self, state: RequestState) -> Json:
        """Returns the whole reply, from the deltas that were collected."""
        for delta in self._collected:
            self._keep_samples(delta)
        best = enumerate(self._best(self._collected))
        rendered = [self._choice(delta, streamed=False, first=True) | {"index": index} for index, delta in best]
        return {**self._head, "object": self.whole_object, "choices": rendered, **self._totals(state)}

    def _keep_samples(self, delta: Delta) -> None:
        """Keeps the samples that are shown at the end: all for routed experts, or the last for hidden states."""
        if self.request.return_routed_experts:
            self._samples[delta.index] += delta.samples
        elif self.request.return_hidden_states and delta.samples:
            self._samples[delta.index] = delta.samples[-1:]

    def _best(self, choices: list[Delta]) -> list[Delta]:
        def mean_logprob(choice: Delta) -> float:
            return fmean([sample.logprob or 0.0 for sample in choice.samples] or [-math.inf])

        n, made = self.request.n, self.request.choices
        if made == n:
            return choices
        groups = (choices[start : start + made] for start in range(0, len(choices), made))
        return [choice for group in groups for choice in sorted(group, key=mean_logprob, reverse=True)[:n]]

    def events(self, delta: Delta, state: RequestState) -> bytes:
        """Most of a choice's chunks differ only in their text, so what is around that is rendered once."""
        is_text = len(delta.parts) == 1 and delta.parts[0].kind == "text" and not delta.finish_reason
        if not (is_text and self._sends_only_text and delta.index in self._begun):
            return as_events(self.chunks(delta, state))
        if (around := self._around_text.get(delta.index)) is None:
            template = as_events(self.chunks(Delta(delta.index, [Part("text", _HOLE)]), state))
            around = self._around_text[delta.index] = template.split(_encode(_HOLE))
        return without_unicode_line_breaks(_encode(delta.parts[0].text)).join(around)

    def chunks(self, delta: Delta, state: RequestState) -> list[Json]:
        first = delta.index not in self._begun
        self._begun.add(delta.index)
        self._keep_samples(delta)
        choices = []
        if first and (opening := self.opening()):
            choices.append({"index": delta.index, **opening, "logprobs": None, "finish_reason": None})
        if first or delta.parts or delta.finish_reason or self.request.return_token_ids or self._wants_logprobs:
            choices.append(self._choice(delta, streamed=True, first=first))
        options, chunk = self.request.stream_options, {**self._head, "object": self.chunk_object}
        usage: Json = {"usage": None} if options.include_usage else {}
        if options.continuous_usage_stats:
            usage = {"usage": usage_fields(state.usage())}
        if first or delta.finish_reason:
            usage["metadata"] = {"weight_version": state.version_pin.version}
        return [{**chunk, "choices": [choice], **usage} for choice in choices]

    def side_chunk(self, delta: Json) -> Json:
        """Returns a chunk of the first choice that comes from no token."""
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}
        return {**self._head, "object": self.chunk_object, "choices": [choice]}

    async def last_events(self, state: RequestState) -> bytes:
        request = self.request
        if (
            request.stream_options.include_usage
            or request.return_cached_tokens_details
            or request.return_routed_experts
        ):
            return as_events([{**self._head, "object": self.chunk_object, "choices": [], **self._totals(state)}]) + DONE
        return DONE

    async def error_events(self, error: ApiError) -> bytes:
        return as_events([error.body()]) + DONE

    def _totals(self, state: RequestState) -> Json:
        request, timings, extensions = self.request, timing_fields(state), dict[str, object]()
        if request.return_cached_tokens_details:
            extensions["cached_tokens_details"] = cached_tokens_details(state.usage())
        if request.return_routed_experts:
            prompt, start = state.choices[0].prompt_scores or [], request.routed_experts_start_len
            extensions["routed_experts"] = routed_experts(prompt, self._samples[0], start)
        totals = {
            "usage": usage_fields(state.usage()),
            "timings": timings,
            "metadata": {"weight_version": state.version_pin.version},
        }
        return totals | ({"sglext": extensions} if extensions else {})

    def _choice(self, delta: Delta, streamed: bool, first: bool) -> Json:
        choice = {
            "index": delta.index,
            "logprobs": self.logprobs(delta, first) if self._wants_logprobs else None,
            "finish_reason": delta.finish_reason,
            **self.content(delta, streamed, first),
        }
        if delta.finish_reason:  # vLLM's `stop_reason` leaves end-of-sequence tokens out, unlike SGLang's field
            is_own_end = delta.stopped_by in self.prepared.text.assets.eos_token_ids
            choice |= {"stop_reason": None if is_own_end else delta.stopped_by, "matched_stop": delta.stopped_by}
            if self.request.return_hidden_states:
                choice["hidden_states"] = hidden_states(self._samples[delta.index])
                if "delta" in choice:  # where SGLang's clients look in a chat's stream
                    choice["delta"] = choice["delta"] | {"hidden_states": choice["hidden_states"]}
        if self.request.return_token_ids:
            choice["token_ids"] = [sample.token_id for sample in delta.samples]
        return choice | self.prompt_fields(delta) if first else choice
