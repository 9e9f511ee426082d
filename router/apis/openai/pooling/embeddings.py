"""POST /v1/embeddings"""

import time
from array import array
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BeforeValidator, Field, StrictInt

from baton.protocol.jobs import PoolingParams
from baton.router.apis.openai.pooling.renderer import PoolingRenderer
from baton.router.errors import ApiError
from baton.router.http.bodies import off_loop_if
from baton.router.http.handler import RequestHandler
from baton.router.http.stream import send_collected
from baton.router.serving.pooling import MAX_INPUTS, Input, PoolingFields, PoolingJobs
from baton.router.serving.preparation import ModelContext
from baton.router.validation import Json

_Inputs = Annotated[list[str | list[StrictInt]], Field(min_length=1, max_length=MAX_INPUTS)]


def _as_list(given: Any) -> Any:
    is_one = isinstance(given, str) or (isinstance(given, list) and given and isinstance(given[0], int))
    return [given] if is_one else given


class EmbeddingRequest(PoolingFields):
    input: Annotated[_Inputs, BeforeValidator(_as_list, json_schema_input_type=str | list[int] | _Inputs)]
    """A text or its token ids, or a list of either."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    """Keeps the first values of each embedding, before any normalization. Only Matryoshka models are trained for it."""
    normalize: bool | None = None
    """By default, as the model's own files say."""
    use_activation: bool | None = None
    """vLLM's newer name for `normalize`."""
    prompt_name: str | None = None
    """The name of a text in the model's files, such as `query`, to put before each input."""
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"


def prepare(request: EmbeddingRequest, context: ModelContext) -> PoolingRenderer:
    assets = context.text.assets.pooling
    assert assets
    if (request.dimensions or 0) > assets.dimensions:
        raise ApiError(400, f"dimensions must be at most {assets.dimensions} for this model.", param="dimensions")
    if request.prompt_name is not None and request.prompt_name not in assets.prompts:
        names = ", ".join(assets.prompts) or "it has none"
        raise ApiError(400, f"prompt_name must be one of the model's prompts ({names}).", param="prompt_name")
    normalizes = next(
        each for each in (request.normalize, request.use_activation, assets.activates) if each is not None
    )
    jobs = PoolingJobs(request, context, PoolingParams(request.dimensions, normalizes))
    prompt = assets.default_prompt if request.prompt_name is None else assets.prompts[request.prompt_name]
    for index, content in enumerate(request.input):
        jobs.add(Input(content, request.item_sent_as("input", index)), prompt)

    def encoded(values: bytes) -> bytes | msgspec.Raw:
        """In JSON, msgspec writes bytes as base64."""
        is_base64 = request.encoding_format == "base64"
        return values if is_base64 else msgspec.Raw(msgspec.json.encode(array("f", values).tolist()))

    def render(results: list[bytes]) -> Json:
        data = [{"object": "embedding", "index": n, "embedding": encoded(each)} for n, each in enumerate(results)]
        return {"object": "list", "created": int(time.time()), "data": data}

    return PoolingRenderer(jobs.prepared(), render, "embd", request.request_id)


class EmbeddingHandler(RequestHandler):
    async def serve(self) -> None:
        request = await self.parse(EmbeddingRequest)
        renderer = await off_loop_if(self.is_large, prepare, request, self.resolve(request, ("embed",)))
        self.trace.response_id = renderer.id
        await send_collected(self, renderer.prepared, renderer)
