"""Requests made up from /openapi.json, both valid and not."""

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.support.cluster import Cluster
from tests.support.pooling_models import save_encoder

pytestmark = pytest.mark.slow
NEEDED = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "the fox"}]},
    "/v1/responses": {"input": "the fox"},
    "/v1/messages": {"messages": [{"role": "user", "content": "the fox"}]},
    "/v1/embeddings": {"input": "the fox"},
    "/v1/rerank": {"query": "fox", "documents": ["the fox"]},
    "/v1/score": {"text_1": "fox", "text_2": "the fox"},
    "/v1/conversations": {},
    "/detokenize": {"tokens": [5]},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_model):
    with Cluster(tmp_path_factory.mktemp("schema"), tiny_model) as running:
        running.add_router(trust_request_chat_template=True)
        running.add_worker("prefill", save_encoder(running.folder / "embedder"), served_model_name="embedder")
        yield running.with_workers("prefill", "decode", max_model_len=64)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", list(GenerationMode), ids=lambda mode: mode.value)
@pytest.mark.parametrize("path", ["/v1/completions", "/tokenize", *NEEDED])
def test_no_request_gets_a_500(cluster, path, mode):
    operation, statuses = schemathesis.openapi.from_url(f"{cluster.router.url}/openapi.json")[path]["POST"], []

    def check(case):
        reply = case.call()
        statuses.append(reply.status_code)
        case.validate_response(reply, checks=[not_a_server_error, response_schema_conformance])

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy(generation_mode=mode))
    def run(case):
        check(case)
        # One bad field would hide all the others, so each is also sent alone, in a request that is otherwise good.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            needed = NEEDED.get(path, {"prompt": "the fox"})
            check(operation.Case(body=needed | {"max_tokens": 2, name: value}, media_type="application/json"))

    run()
    # A conversation that fits the schema is refused only by chance, for an item that it refers to.
    is_always_good = (path, mode) == ("/v1/conversations", GenerationMode.POSITIVE)
    assert ({200} if is_always_good else {200, 400}) <= set(statuses)
