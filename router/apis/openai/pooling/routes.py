"""The routes of models that give embeddings or scores."""

from typing import Literal

from fastapi import APIRouter
from fastapi.responses import Response

from baton.router.apis.openai.pooling.embeddings import EmbeddingHandler, EmbeddingRequest
from baton.router.apis.openai.pooling.scores import RerankHandler, RerankRequest, ScoreHandler, ScoreRequest
from baton.router.apis.openapi import OpenApiDocs
from baton.router.apis.replies import Reply
from baton.router.http.state import AppState


class _Pooled(Reply):
    id: str
    model: str
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


class Embedding(Reply):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(_Pooled):
    object: Literal["list"]
    created: int
    data: list[Embedding]


class RankedDocument(Reply):
    index: int
    relevance_score: float
    document: dict[Literal["text"], str] | None = None


class Ranking(_Pooled):
    results: list[RankedDocument]


class Score(Reply):
    object: Literal["score"]
    index: int
    score: float


class Scores(_Pooled):
    object: Literal["list"]
    created: int
    data: list[Score]


def add_pooling_routes(routes: APIRouter, app_state: AppState, docs: OpenApiDocs) -> None:
    @routes.post("/embeddings", **docs.of(Embeddings, EmbeddingRequest))
    async def embed() -> Response:
        """Embed texts

        OpenAI's embeddings, for up to 2,048 texts or lists of token ids.
        """
        return EmbeddingHandler(app_state)

    @routes.post("/rerank", **docs.of(Ranking, RerankRequest))
    async def rerank() -> Response:
        """Rank documents for a query

        Gives the documents with their scores, the best first, as vLLM, Jina and Cohere do.
        """
        return RerankHandler(app_state)

    @routes.post("/score", **docs.of(Scores, ScoreRequest))
    async def score() -> Response:
        """Score pairs of texts

        Gives a cross-encoder's score for each pair, or with an embedding model, their cosine similarity.
        """
        return ScoreHandler(app_state)
