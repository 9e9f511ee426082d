"""What a worker is asked to generate, and what it produces."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field, structs

TokenId = Annotated[int, Meta(ge=0)]
_LARGEST = 1e6
"""Far above what a request may ask for. Kernels work in float32, and a number that overflows it would end a step."""
_Bias = Annotated[float, Meta(ge=-_LARGEST, le=_LARGEST)]
FinishReason = Literal["stop", "length"]


class SamplingParams(Struct, frozen=True, omit_defaults=True):
    """How tokens are chosen. Randomness is a function of (seed, choice, position) alone."""

    seed: int
    max_tokens: Annotated[int, Meta(ge=1)]
    choice: int = 0
    temperature: Annotated[float, Meta(ge=0, le=_LARGEST)] = 1.0
    top_k: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: _Bias = 0.0
    frequency_penalty: _Bias = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0, le=_LARGEST)] = 1.0
    logit_bias: dict[TokenId, _Bias] = {}
    allowed_token_ids: tuple[TokenId, ...] = ()
    processors: tuple[str, ...] = ()
    custom_params: str = "{}"
    """JSON, for the processors."""
    min_tokens: int = 0
    stop_token_ids: tuple[TokenId, ...] = ()
    logprobs: Annotated[int, Meta(ge=0)] | None = None
    """How many alternatives to report beside each token; None reports no logprobs at all."""
    prompt_logprobs: Annotated[int, Meta(ge=0)] | None = None
    """The same for the prompt's tokens. Those must then all be computed, so the prefix cache is not used."""
    beams: Annotated[int, Meta(ge=0)] = 0
    """The width of a beam search. Each beam's candidates are its `logprobs` alternatives."""
    length_penalty: Annotated[float, Meta(ge=-20, le=20)] = 1.0
    hidden_states: bool = False
    experts: bool = False
    prompt_experts: bool = False
    """Like `prompt_logprobs`."""

    def finish(self, position: int, sample: "Sample") -> FinishReason | None:
        if sample.token_id in self.stop_token_ids:
            return "stop"
        return "length" if position + 1 >= self.max_tokens else None

    def without_prompt_scores(self) -> "SamplingParams":
        return structs.replace(self, prompt_logprobs=None, prompt_experts=False)

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None or self.prompt_experts

    @property
    def wants_aux_outputs(self) -> bool:
        return self.hidden_states or self.experts

    @property
    def is_penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class MultiModalItem(Struct, frozen=True):
    """An image in a prompt. It travels with its job, so that any worker can compute its tokens again."""

    digest: str
    data: bytes
    is_low: bool
    rows: int
    """How many of its tokens stand for embeddings. The rest are the model's markers."""
    start: int
    end: int


class Job(Struct, frozen=True, omit_defaults=True):
    """One attempt at one choice of a request.

    A job is its own checkpoint: any worker can go on from `generated` and give the same tokens.
    """

    id: str
    prompt: Annotated[list[TokenId], Meta(min_length=1)]
    sampling: SamplingParams
    generated: list[TokenId] = []
    cache_salt: str = ""
    grammar: str | None = None
    recovered: bool = False
    """An earlier attempt was lost: this one goes first and is never refused for lack of room."""
    is_probe: bool = False
    """It is only there to be timed. Some or all of its KV is whatever the blocks held, so none is ever cached."""
    adapter: str = ""
    """Its digest."""
    weights: str = ""
    """If given, only a worker whose weights have this digest may take the job."""
    mm_items: tuple[MultiModalItem, ...] = field(default=(), name="pictures")
    """Jobs are stored with background responses, so each field keeps the name that it is stored under."""
    tenant: str = ""

    @property
    def num_tokens(self) -> int:
        return len(self.prompt) + len(self.generated)

    @property
    def has_logits_processors(self) -> bool:
        """Whether anything changes the logits before a token is drawn."""
        s = self.sampling
        limited = s.min_tokens or s.allowed_token_ids or self.grammar
        return bool(s.is_penalised or limited or s.logit_bias or s.processors)

    @property
    def processors_need_output(self) -> bool:
        """Whether that depends on the tokens so far."""
        return bool(self.sampling.is_penalised or self.sampling.processors or self.grammar)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.sampling.max_tokens


class Sample(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A chosen token. Logprobs are the model's own, before any sampling option."""

    token_id: TokenId
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    rank: int = 0
    hidden: bytes = b""
    """What the model's head was given for it, as float32."""
    experts: bytes = b""
    """Those that the token before it went to, as int16 [layer, expert]."""


class Token(Struct, frozen=True, array_like=True, tag=True, gc=False):
    """A sample at its place in an answer. Position 0 is the first token after the prompt."""

    job_id: str
    position: int
    sample: Sample
    finish: FinishReason | None
    cached_tokens: int
    """How many of the job's tokens nobody computed again."""
