"""How a newcomer finds the routes: /, /openapi.json, and the reply for a route that does not exist."""

import pytest

from tests.support.cluster import MODEL


def example_of(cluster, path):
    """Returns the JSON body that /docs fills in for a route."""
    operation = cluster.http.get("/openapi.json").json()["paths"][path]["post"]
    return operation["requestBody"]["content"]["application/json"]["example"]


def test_the_root_points_to_the_pages(whole):
    links = whole.http.get("/").json()
    for name in ("ui", "docs"):
        assert f'href="{name}"' in whole.http.get("/", headers={"accept": "text/html,*/*"}).text
        reply = whole.http.get(links[name])
        assert reply.headers["content-type"].startswith("text/html")
        assert reply.headers["content-security-policy"].startswith("default-src 'self';")
        assert "unsafe" not in reply.headers["content-security-policy"]
    for name in ("nothing.js", "..%2Fapp.py", "%00.js", "__init__.py"):
        assert whole.http.get(f"/ui/{name}").status_code == 404


def test_every_operation_is_described_and_every_body_has_an_example(whole):
    paths = whole.http.get("/openapi.json").json()["paths"]
    operations = [operation for methods in paths.values() for operation in methods.values()]
    assert len(operations) >= 46
    for operation in operations:
        assert 0 < len(operation["summary"]) < 50
        assert operation["description"].endswith((".", ".**")), operation["summary"]
        assert "422" not in operation["responses"]  # a bad parameter gets a 400
        if body := operation.get("requestBody"):
            assert "example" in body["content"]["application/json"], operation["summary"]


def test_the_examples_are_answered(new_cluster):
    cluster = new_cluster.with_workers("decode")
    paths = ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize", "/v1/responses"]
    paths += ["/v1/responses/input_tokens", "/flush_cache", "/abort_request", "/release_memory", "/resume_memory"]
    for path in paths:
        example = example_of(cluster, path)
        assert example["model"] == MODEL
        reply = cluster.http.post(path, json=example)
        assert reply.status_code == 200, reply.text
        if path == "/release_memory":
            assert "/resume_memory" in cluster.http.get("/cluster").json()["problems"][0]


@pytest.mark.parametrize(
    ("method", "path", "advice"),
    [
        ("POST", "/v1/responses/compact", "does not compact conversations"),
        ("POST", "/responses/compact", "does not compact conversations"),
        ("GET", "/v1/uploads/upload-1/parts", "takes no uploads in parts"),
        ("POST", "/pooling", "use /v1/embeddings"),
        ("POST", "/v1/videos/edits", "does not edit videos"),
        ("POST", "/v1/chat/completion", "did you mean /v1/chat/completions?"),
        ("POST", "/v1/v1/chat/completions", "did you mean /v1/chat/completions?"),
        ("GET", "/nowhere", "/docs"),
    ],
)
def test_a_route_that_does_not_exist_is_named(whole, method, path, advice):
    reply = whole.http.request(method, path)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (404, "route_not_found")
    assert error["message"].startswith(f"There is no route {method} {path}")
    assert advice in error["message"]


def test_a_route_that_exists_names_its_method(whole):
    reply = whole.http.get("/v1/chat/completions")
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
    assert "use POST" in reply.json()["error"]["message"]
    assert whole.http.delete("/v1/models/tiny").status_code == 405


def test_a_browser_does_not_fetch_an_unchanged_file_again(whole):
    first = whole.http.get("/ui/swagger-ui-bundle.js")
    again = whole.http.get("/ui/swagger-ui-bundle.js", headers={"if-none-match": first.headers["etag"]})
    other = whole.http.get("/ui/main.js", headers={"if-none-match": first.headers["etag"]})
    assert (again.status_code, again.content, other.status_code) == (304, b"", 200)
