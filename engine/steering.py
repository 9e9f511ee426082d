"""What a job does to its logits before a token is drawn: penalties, biases, processors and its grammar.

All state here is worked out from the job's tokens, so any worker can take over at any position.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import torch
from llguidance import LLMatcher

from engine.device import upload
from protocol.grammars import GrammarError, Grammars, mask
from protocol.jobs import Job
from protocol.startup import first_line
from protocol.workers import TextAssets

Processor = Callable[[list[int], list[int], torch.Tensor], torch.Tensor | None]
"""Given the prompt, the answer so far and one row of logits, changes the row or returns a new one."""
ProcessorFactory = Callable[[dict[str, Any]], Processor]


class SteeringError(Exception):
    """The job itself is at fault, so no other worker would do better."""


class Steering:
    """For one job."""

    def __init__(self, job: Job, processors: dict[str, Processor], matcher: LLMatcher | None) -> None:
        self._job = job
        self._processors = processors
        self._matcher = matcher
        self._answer: list[int] = []
        self._counts: Counter[int] = Counter()

    @property
    def answer_length(self) -> int:
        return len(self._answer)

    def advance(self, token_ids: list[int]) -> None:
        self._answer += token_ids
        self._counts.update(token_ids)
        if self._matcher:
            self._matcher.consume_tokens(token_ids)

    def apply(self, logits: torch.Tensor, position: int) -> None:
        """Changes one row of float32 logits in place."""
        sampling, device = self._job.sampling, logits.device
        if sampling.repetition_penalty != 1:
            seen = upload(np.concatenate([self._prompt_ids, np.fromiter(self._counts, np.int64)]), device)
            values, factor = logits[seen], sampling.repetition_penalty
            logits[seen] = torch.where(values > 0, values / factor, values * factor)
        if self._counts and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = np.fromiter(self._counts.values(), np.float32)
            penalties = counts * sampling.frequency_penalty + sampling.presence_penalty
            logits[upload(np.fromiter(self._counts, np.int64), device)] -= upload(penalties, device)
        if sampling.logit_bias:
            ids, biases = self._biases
            logits[upload(ids, device)] += upload(biases, device)
        for name, processor in self._processors.items():
            try:
                if (result := processor(self._job.prompt, self._answer, logits)) is not None:
                    logits.copy_(result)
            except Exception as error:  # an operator's code, on a client's parameters
                raise SteeringError(f"the logits processor {name} failed: {first_line(error)}") from None
        if (allowed := self._allowed(len(logits), position)) is not None:
            logits.masked_fill_(upload(~allowed, device), -math.inf)
        if sampling.min_p:
            logits.masked_fill_(logits < logits.max() + sampling.temperature * math.log(sampling.min_p), -math.inf)

    @cached_property
    def _prompt_ids(self) -> np.ndarray:
        return np.unique(self._job.prompt)

    @cached_property
    def _biases(self) -> tuple[np.ndarray, np.ndarray]:
        biases = self._job.sampling.logit_bias
        return np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32)

    def _allowed(self, vocab_size: int, position: int) -> np.ndarray | None:
        sampling, allowed = self._job.sampling, None
        if self._matcher:
            try:
                bits = np.frombuffer(mask(self._matcher), np.uint8)
            except GrammarError as error:
                raise SteeringError(f"the grammar could not be followed: {error}") from None
            allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)
        elif sampling.allowed_token_ids:
            allowed = np.zeros(vocab_size, bool)
            allowed[list(sampling.allowed_token_ids)] = True
        if position < sampling.min_tokens:
            going_on = np.ones(vocab_size, bool) if allowed is None else allowed.copy()
            going_on[list(sampling.stop_token_ids)] = False
            return going_on if going_on.any() else allowed  # a grammar that is complete must be let end
        return allowed


class Steerings:
    """Prepares the steering of one model's jobs. That can be slow, so it is for a thread of its own."""

    def __init__(self, assets: TextAssets, factories: dict[str, ProcessorFactory]) -> None:
        self._grammars = Grammars(assets)
        self._factories = factories

    def __call__(self, job: Job) -> Steering:
        try:
            matcher = self._grammars.matcher(job.grammar) if job.grammar else None
        except GrammarError as error:
            raise SteeringError(f"the grammar could not be compiled: {error}") from None
        steering = Steering(job, {name: self._processor(name, job) for name in job.sampling.processors}, matcher)
        steering.advance(job.generated)
        return steering

    def _processor(self, name: str, job: Job) -> Processor:
        try:
            return self._factories[name](msgspec.json.decode(job.sampling.custom_params))
        except Exception as error:  # an operator's code, on a client's parameters
            raise SteeringError(f"the logits processor {name} refused custom_params: {first_line(error)}") from None
