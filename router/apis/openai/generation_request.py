"""The fields that completions and chat share."""

import math
from typing import Annotated, Any, Literal

import regex
from pydantic import AfterValidator, BeforeValidator, Field

from baton.router.apis.openai.structured import ResponseFormat, StructuredOutputs, constraint_of, within_schema_limit
from baton.router.http.bodies import Body, Json, RequestBody, TokenId, one_or_many
from baton.router.text.output_grammar import OutputConstraint

MAX_ALTERNATIVES = 20
MAX_CHOICES = 128
MAX_REPEATS = 100_000


def _affordable(pattern: str) -> str:
    """Compiling writes each counted repeat out in full."""
    if math.prod(max(1, int(count[:9])) for count in regex.findall(r"\{\s*0*(\d+)", pattern)) > MAX_REPEATS:
        raise ValueError(f"its repeat counts multiply to more than {MAX_REPEATS}")
    return pattern


_Short = Annotated[str, Field(max_length=1000)]
_OneOrMany = BeforeValidator(one_or_many, json_schema_input_type=str | list[str])
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


def _names(value: Any) -> Any:
    """vLLM's clients send objects."""
    items = one_or_many(value)
    if not isinstance(items, list):
        return items
    return [item["qualname"] if isinstance(item, dict) and item.keys() == {"qualname"} else item for item in items]


class StreamOptions(Body):
    include_usage: bool = False
    """A last chunk, with no choices, gives the usage."""
    continuous_usage_stats: bool = False
    """Every chunk gives the usage so far."""


def _adapter_name(value: Any) -> Any:
    """TensorRT-LLM's clients send an object."""
    return value.get("lora_name", "?") if isinstance(value, dict) and value else value or None


class GenerationRequest(RequestBody):
    lora_path: Annotated[str | None, BeforeValidator(_adapter_name)] = None
    """The name of a registered adapter, and never a file."""
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    """No end token comes before this many."""
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int | None = Field(None, ge=1, le=MAX_CHOICES)
    """Generates this many, and returns the `n` with the highest logprob per token."""
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=100_000)
    allowed_token_ids: list[TokenId] | None = Field(None, min_length=1, max_length=500_000)
    logits_processors: Annotated[list[str], BeforeValidator(_names, json_schema_input_type=str | list[str])] = Field(
        [], max_length=16
    )
    """Names from --logits-processors."""
    custom_params: Annotated[Json, AfterValidator(within_schema_limit)] = {}
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[_Short], Field(max_length=64), _OneOrMany] = []
    stop_regex: Annotated[list[Annotated[_Short, AfterValidator(_affordable)]], Field(max_length=16), _OneOrMany] = []
    stop_token_ids: list[TokenId] = Field([], max_length=256)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """Keeps only the last so many; -1 keeps as many as fit."""
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_cached_tokens_details: bool = False
    return_hidden_states: bool | Literal["last"] = False
    """What the model's head was given for each choice's last token."""
    return_routed_experts: bool = False
    routed_experts_start_len: int = Field(0, ge=0)
    """Leaves out the experts of this many tokens."""
    use_beam_search: bool = False
    """With `best_of` beams, or else `n`."""
    length_penalty: float = Field(1.0, ge=-20, le=20)
    cache_salt: str = Field("", max_length=1024)
    extra_key: str = Field("", max_length=1024)
    """Joins `cache_salt`."""
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    prompt_cache_key: str | None = Field(None, max_length=1024)
    session_id: str | None = Field(None, max_length=1024)
    request_id: str | None = Field(None, max_length=256)
    """The reply's `id`."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def choices(self) -> int:
        """How many are made for each prompt."""
        return self.n if self.use_beam_search else self.best_of or self.n

    @property
    def shape(self) -> OutputConstraint | None:
        if not self.model_fields_set & {"response_format", "structured_outputs"}:
            return None
        return constraint_of(self.response_format, self.structured_outputs, self.sent_as)

    @property
    def needs_compiling(self) -> bool:
        """Even a short grammar, pattern or template can take long."""
        costly = {"response_format", "structured_outputs", "stop_regex", "tools", "functions", "chat_template"}
        return not costly.isdisjoint(self.model_fields_set)
