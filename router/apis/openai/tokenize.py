"""POST /tokenize and /detokenize"""

from pydantic import Field

from baton.router.apis.openai.messages import ConversationFields
from baton.router.errors import ApiError
from baton.router.serving.chat_prompt import chat_tokens
from baton.router.serving.preparation import ModelContext, check_ids
from baton.router.validation import Json, RequestBody, TokenId


class TokenizeRequest(ConversationFields):
    """Give either `prompt`, or `messages` with any of chat's fields for the template."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    """By default it is true for a prompt and false for messages."""
    return_token_strs: bool = False


class DetokenizeRequest(RequestBody):
    tokens: list[TokenId] = Field(max_length=2_000_000)
    skip_special_tokens: bool = False


def tokenize(request: TokenizeRequest, context: ModelContext) -> Json:
    """A prompt that is too long to run is still counted: that is how a client finds out by how much."""
    if (request.prompt is None) == (not request.messages):
        raise ApiError(400, "Send either prompt or messages.", param="prompt")
    if request.prompt is None:
        tokens = chat_tokens(request.conversation(), context, bool(request.add_special_tokens), may_be_truncated=True)
    else:
        tokens = context.encode(
            request.prompt, "prompt", request.add_special_tokens is not False, may_be_truncated=True
        )
    names = list(map(context.text.token_string, tokens)) if request.return_token_strs else None
    return {"count": len(tokens), "max_model_len": context.model.max_model_len, "tokens": tokens, "token_strs": names}


def detokenize(request: DetokenizeRequest, context: ModelContext) -> Json:
    check_ids(request.tokens, context.text, "tokens")
    text = context.text.decode(request.tokens, request.skip_special_tokens)
    return {"prompt": text, "text": text}  # vLLM's name, and SGLang's
