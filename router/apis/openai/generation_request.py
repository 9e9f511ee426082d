"""The request fields that completions, chat and Responses share."""

from pydantic import Field

from baton.router.apis.openai.structured import ResponseFormat, StructuredOutputs, constraint_of
from baton.router.serving.params import GenerationParams
from baton.router.text.output_grammar import OutputConstraint
from baton.router.validation import Body


class StreamOptions(Body):
    include_usage: bool = False
    """A last chunk, with no choices, gives the usage."""
    continuous_usage_stats: bool = False
    """Every chunk gives the usage so far."""


class GenerationRequest(GenerationParams):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    return_tokens_as_token_ids: bool = False
    return_cached_tokens_details: bool = False
    request_id: str | None = Field(None, max_length=256)
    """It becomes the reply's `id`."""
    stream_options: StreamOptions = StreamOptions()

    @property
    def constraint(self) -> OutputConstraint | None:
        if not self.model_fields_set & {"response_format", "structured_outputs"}:
            return None
        return constraint_of(self.response_format, self.structured_outputs, self.sent_as)

    @property
    def needs_compiling(self) -> bool:
        """Whether the request has a grammar, a pattern or a template. Even a short one can take long to compile."""
        costly = {"response_format", "structured_outputs", "stop_regex", "tools", "functions", "chat_template"}
        return not costly.isdisjoint(self.model_fields_set)
