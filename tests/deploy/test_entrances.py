"""What the chart lets in from outside."""

from pathlib import Path

import pytest

from tests.deploy.kubernetes import CHART, helm, objects

pytestmark = pytest.mark.deploy


def test_the_entrances_lead_to_every_inference_route_and_to_no_other(whole):
    release = objects(helm("template", "baton", CHART, "-f", Path(__file__).with_name("everything.yaml")))
    (ingress,) = release["Ingress", "baton-router"]["spec"]["rules"][0]["http"]["paths"]
    (match,) = release["HTTPRoute", "baton-router"]["spec"]["rules"][0]["matches"]
    assert ingress["path"] == match["path"]["value"] == "/v1"
    paths = whole.http.get("/openapi.json").json()["paths"]
    inside = {path.split("/")[2] for path in paths if path.startswith("/v1/")}
    text = {"completions", "chat", "responses", "conversations", "messages", "embeddings", "rerank", "score"}
    assert inside == {"models", "files", "batches", "audio", "images", "videos", *text}
    for path in (path for path in paths if not path.startswith("/v1/") and "tokenize" not in path):
        assert whole.http.get(f"/v1{path}").status_code == 404
