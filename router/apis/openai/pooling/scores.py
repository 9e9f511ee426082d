"""POST /v1/rerank and /v1/score. A cross-encoder scores each pair. An embedding model gives their cosine."""

import time
from array import array
from collections.abc import Callable
from operator import mul
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from baton.protocol.jobs import PoolingParams
from baton.router.apis.openai.pooling.renderer import PoolingRenderer
from baton.router.errors import ApiError
from baton.router.http.handler import RequestHandler
from baton.router.http.stream import send_collected
from baton.router.serving.pooling import MAX_INPUTS, Input, PoolingFields, PoolingJobs
from baton.router.serving.preparation import ModelContext
from baton.router.validation import Json
from baton.runtime.isolation.threads import on_tenant_thread


def _as_texts(given: Any) -> Any:
    """Cohere's and Jina's clients may send a document as an object."""
    items = [given] if isinstance(given, str) else given
    return (
        [each.get("text") if isinstance(each, dict) else each for each in items] if isinstance(items, list) else items
    )


_Texts = Annotated[
    list[str],
    Field(min_length=1, max_length=MAX_INPUTS),
    BeforeValidator(_as_texts, json_schema_input_type=str | list[str]),
]


class _PairsRequest(PoolingFields):
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "activation"))
    """With false, a cross-encoder's logits go through no sigmoid, even if its files name one."""
    max_tokens_per_doc: int | None = Field(None, ge=0)
    """Cuts each document to this many tokens."""


class RerankRequest(_PairsRequest):
    query: str
    documents: _Texts
    top_n: int = Field(0, ge=0)
    """How many of the best documents to return, or 0 for all."""
    return_documents: bool = True


class ScoreRequest(_PairsRequest):
    """One query is scored with each document, or each query with the document at its index."""

    text_1: _Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: _Texts = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


def _prepare(
    request: _PairsRequest,
    context: ModelContext,
    queries: list[Input],
    documents: list[Input],
    render: Callable[[list[float]], Json],
    prefix: str,
) -> PoolingRenderer:
    assets, each_query = context.text.assets.pooling, len(documents) // len(queries)
    assert assets
    documents = [each._replace(max_tokens=request.max_tokens_per_doc) for each in documents]
    if assets.task == "score":
        jobs = PoolingJobs(
            request, context, PoolingParams(None, assets.activates and request.use_activation is not False)
        )
        for query, document in zip(queries * each_query, documents, strict=True):
            jobs.add_pair(query, document)
    else:
        jobs = PoolingJobs(request, context, PoolingParams(activates=True))
        for inputs, prompt_name in ((queries, "query"), (documents, "document")):
            for each in inputs:
                jobs.add(each, assets.prompts.get(prompt_name, assets.default_prompt))

    def scores(results: list[bytes]) -> list[float]:
        vectors = [array("f", each) for each in results]
        if assets.task == "score":
            return [each[0] for each in vectors]
        pairs = zip(vectors[: len(queries)] * each_query, vectors[len(queries) :], strict=True)
        return [sum(map(mul, *pair)) for pair in pairs]

    return PoolingRenderer(jobs.prepared(), lambda results: render(scores(results)), prefix, request.request_id)


def _inputs(request: _PairsRequest, texts: list[str], param: str) -> list[Input]:
    return [Input(text, request.item_sent_as(param, index)) for index, text in enumerate(texts)]


def prepare_rerank(request: RerankRequest, context: ModelContext) -> PoolingRenderer:
    def render(scores: list[float]) -> Json:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n or None]
        results: list[Json] = [{"index": index, "relevance_score": scores[index]} for index in best]
        for each in results if request.return_documents else ():
            each["document"] = {"text": request.documents[each["index"]]}
        return {"results": results}

    documents = _inputs(request, request.documents, "documents")
    return _prepare(request, context, [Input(request.query, "query")], documents, render, "rerank")


def prepare_score(request: ScoreRequest, context: ModelContext) -> PoolingRenderer:
    def render(scores: list[float]) -> Json:
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
        return {"object": "list", "created": int(time.time()), "data": data}

    if len(request.text_1) not in (1, len(request.text_2)):
        raise ApiError(400, "text_1 must have one text, or as many as text_2.", param="text_1")
    queries, documents = _inputs(request, request.text_1, "text_1"), _inputs(request, request.text_2, "text_2")
    return _prepare(request, context, queries, documents, render, "score")


async def _serve(handler: RequestHandler, request: _PairsRequest, prepare: Callable[..., PoolingRenderer]) -> None:
    context = handler.resolve(request, ("score", "embed"))
    # A short body can still make many long jobs, since the query is in each.
    renderer = await on_tenant_thread(prepare, request, context)
    handler.trace.response_id = renderer.id
    await send_collected(handler, renderer.prepared, renderer)


class RerankHandler(RequestHandler):
    async def serve(self) -> None:
        await _serve(self, await self.parse(RerankRequest), prepare_rerank)


class ScoreHandler(RequestHandler):
    async def serve(self) -> None:
        await _serve(self, await self.parse(ScoreRequest), prepare_score)
