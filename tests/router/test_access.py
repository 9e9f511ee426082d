"""Keys, origins and TLS in front of the HTTP routes."""

import re
import socket
import ssl
from argparse import Namespace
from pathlib import Path
from unittest.mock import Mock

import httpx
import openai
import psutil
import pytest
from starlette.datastructures import Headers
from starlette.requests import Request

from baton.router.errors import ApiError
from baton.router.http.auth import AccessControl
from baton.router.http.key_file import parse_keys
from baton.router.settings import AccessSettings, HttpSettings
from baton.router.tenancy import Caller
from baton.runtime.flags import read
from baton.runtime.startup import StartupError
from tests.support.certificates import Certificates
from tests.support.cluster import MODEL, Cluster, request
from tests.support.servers import Nginx
from tests.support.serving import serving


@pytest.fixture
def cluster(tmp_path, whole):
    """For routers of the test's own, in front of a shared worker."""
    with Cluster(tmp_path, None, state_dir=whole.state_dir) as cluster:
        cluster.router = whole.router  # so that the check for held blocks needs no key
        cluster.http = whole.http
        yield cluster


def ready(cluster, **options):
    router = cluster.add_router(**options)
    router.wait_for_log("ready to serve")
    return router


def status(router, key, path="/v1/models"):
    return httpx.get(router.url + path, headers={"authorization": f"Bearer {key}"}).status_code


def test_api_keys_guard_inference_and_the_admin_key_guards_the_cluster(cluster):
    router = ready(cluster, api_key="one,two", admin_key="boss")

    def complete(key):
        return openai.OpenAI(base_url=f"{router.url}/v1", api_key=key).completions.create(model=MODEL, prompt="a")

    assert complete("one").choices
    assert complete("two").choices
    with pytest.raises(openai.AuthenticationError, match="valid API key"):
        complete("one,two")
    for path in ("/v1/completions", "/v1/chat/completions"):
        assert httpx.post(router.url + path, json=request("a")).headers["www-authenticate"] == "Bearer"
    assert [status(router, key) for key in ("two", "boss", "tw")] == [200, 401, 401]
    assert [status(router, key, "/cluster") for key in ("two", "boss")] == [401, 200]
    assert {httpx.get(router.url + path).status_code for path in ("/health", "/live", "/metrics")} == {200}


def test_the_key_file_is_read_again_and_a_bad_line_costs_only_itself(cluster, tmp_path):
    (keys := tmp_path / "keys").write_text("old-key\n")
    router = ready(cluster, api_key_file=keys)
    assert [status(router, key) for key in ("old-key", "new-key")] == [200, 401]
    keys.write_text("new-key\n")
    assert [status(router, key) for key in ("old-key", "new-key")] == [401, 200]
    keys.write_text('fourth-key name="Blue Team"\nthird-key limit=many\n')
    assert [status(router, key) for key in ("new-key", "third-key", "fourth-key")] == [401, 401, 200]
    keys.unlink()
    assert status(router, "fourth-key") == 200
    keys.write_text("# nobody\n")
    assert status(router, "fourth-key") == 401
    assert router.log.count("line 2") == router.log.count("No such file") == 1
    assert "-key" not in router.log


def test_a_key_file_that_could_not_be_read_is_tried_again(tmp_path, monkeypatch):
    (keys := tmp_path / "keys").write_text("revoked\n")
    access, headers = (
        AccessControl(AccessSettings(api_key_file=str(keys)), "::1"),
        Headers({"authorization": "Bearer revoked"}),
    )
    keys.write_text("other\n")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", Mock(side_effect=OSError(24, "Too many open files")))
        assert access.caller(headers)
    with pytest.raises(ApiError):
        access.caller(headers)


def test_an_empty_variable_does_not_switch_a_guard_off():
    with pytest.raises(StartupError, match="BATON_API_KEY is empty"):
        read(AccessSettings, Namespace(), {"BATON_API_KEY": ""})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_key_file_reads_the_same_however_it_was_saved(encoding):
    text = '# team\r\n\r\n  sk-a\tNAME=Zoë limit=4  # ours\r\n"b/c+d=="'
    assert parse_keys(text.encode(encoding)) == ([Caller.of("sk-a", "Zoë", limit=4), Caller.of("b/c+d==")], [])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_key_file_in_utf16_gives_no_key_and_says_why(encoding, tmp_path):
    (keys := tmp_path / "keys").write_text("# 上上上\nsk-a\n", encoding)  # in UTF-16, 上 has the bytes of "N\n"
    assert parse_keys(keys.read_bytes()).callers == []
    with pytest.raises(StartupError, match=f"{keys}.*UTF-16.*save it as UTF-8"):
        AccessControl(AccessSettings(api_key_file=str(keys)), "::1")


def test_a_line_in_latin1_is_left_out_and_the_other_keys_count():
    callers, (problem,) = parse_keys("sk-a name=Zoë\nsk-b\n".encode("latin-1"))
    assert callers == [Caller.of("sk-b")]
    assert re.fullmatch("line 1 .*Latin-1; save the file as UTF-8", problem)


@pytest.mark.parametrize(
    "line",
    [
        "secret alice",
        "secret limit=0",
        "secret,other",
        "secret name=a name=b",
        "secret weight=0.0",
        "secret weight=1,5",
        "secret models=",
        "secret models=a,,b",
        "secret tokens_per_minute=1k",
        'secret name="a',
        "ok limit=2",
    ],
)
def test_a_bad_line_is_named_and_not_quoted(line):
    callers, (problem,) = parse_keys(f"ok\n{line}\n".encode())
    assert callers == [Caller.of("ok")]
    assert problem.startswith("line 2")
    assert "secret" not in problem


@pytest.mark.parametrize(
    "heading",
    [
        "key\n---",
        "key",
        "API_KEYS",
        "api-key",
        "Keys:",
        "Production",
        "staging\n=====",
        "***",
        "**keys**",
        "Team-A\n------",
        "|key|\n|---|",
        "name",
    ],
)
def test_a_heading_or_a_rule_is_never_a_key(heading):
    assert parse_keys(f"{heading}\nsk-1\n---\n".encode()).callers == [Caller.of("sk-1")]


@pytest.mark.parametrize("name", ['"Blue # Team"', "'Blue # Team'", "“Blue # Team”"])
def test_a_name_may_be_quoted(name):
    assert parse_keys(f"sk-1 name={name} # ours".encode()).callers == [Caller.of("sk-1", "Blue # Team")]


def test_behind_nginx_the_admin_routes_need_the_admin_key(cluster, tmp_path):
    def release(url, **headers):
        return httpx.post(f"{url}/release_memory", json={}, headers=headers).status_code

    keyed, keyless = ready(cluster, api_key="one", admin_key=None), ready(cluster)
    assert release(keyed.url) == release(keyed.url, authorization="Bearer one") == 403
    assert release(keyless.url, **{"x-forwarded-for": "127.0.0.1"}) == 403
    with Nginx(tmp_path, [keyed.url, keyless.url]) as nginx:
        assert {release(nginx.url) for _ in range(2)} == {403}
        assert release(nginx.url, host="localhost") == 403
    assert httpx.get(f"{keyless.url}/health").is_success


def test_the_metrics_name_keys_only_to_the_admin(cluster, tmp_path):
    (keys := tmp_path / "keys").write_text("sk-1 name=alice\n")
    router = ready(cluster, api_key_file=keys, admin_key="boss")
    headers = {"authorization": "Bearer sk-1"}
    assert httpx.post(f"{router.url}/v1/completions", json=request("a"), headers=headers).is_success
    for key in ("none", "sk-1", "boss"):
        text = httpx.get(f"{router.url}/metrics", headers={"authorization": f"Bearer {key}"}).text
        assert ("baton_completion_tokens_total{" in text, "alice" in text) == (True, key == "boss")


def test_without_an_admin_key_the_cluster_is_hidden_from_other_sites(whole):
    def code(**headers):
        return whole.http.get("/cluster", headers={k.replace("_", "-"): v for k, v in headers.items()}).status_code

    assert code() == code(origin=whole.router.url, sec_fetch_site="same-origin") == 200
    assert code(origin="http://site.example") == code(origin="null") == code(origin="http://127.0.0.1:1") == 403
    assert code(sec_fetch_site="cross-site") == code(host="rebound.example") == 403


def test_without_an_admin_key_the_cluster_is_hidden_beyond_loopback():
    with pytest.raises(ApiError, match="set --admin-key"):
        AccessControl(AccessSettings(), "0.0.0.0").require_admin(
            Request({"type": "http", "headers": [], "http_version": "1.1"})
        )


def test_only_allowed_origins_get_cors_headers(cluster):
    router = ready(cluster, allowed_origins="https://app.example/", api_key="one", admin_key=None)

    def preflight(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        headers["access-control-request-headers"] = "authorization"
        return httpx.options(f"{router.url}/v1/completions", headers=headers).headers.get("access-control-allow-origin")

    assert (preflight("https://app.example"), preflight("https://other.example")) == ("https://app.example", None)
    refused = httpx.post(f"{router.url}/v1/completions", headers={"origin": "https://app.example"})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "https://app.example")
    assert httpx.get(f"{router.url}/cluster", headers={"origin": "https://app.example"}).status_code == 403


def test_https_with_client_certificates(cluster, tmp_path):
    certificates = Certificates(tmp_path / "tls")
    certificate, key = certificates.issue("router")
    router = ready(cluster, ssl_certfile=certificate, ssl_keyfile=key, ssl_ca_certs=certificates.authority)
    assert router.url.startswith("https://")
    context = ssl.create_default_context(cafile=certificates.authority)
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{router.url}/health", verify=context)
    context.load_cert_chain(*certificates.issue("client"))
    assert httpx.post(f"{router.url}/v1/completions", json=request("a"), verify=context).is_success
    keyless = cluster.start("router", port=0, ssl_certfile=certificate)
    assert keyless.wait() == 1
    assert re.fullmatch(r"baton: cannot use the --ssl-\* files .*\n", keyless.log)


def test_keep_alive_outlasts_a_load_balancer_and_can_be_set(cluster):
    assert HttpSettings().timeout_keep_alive > 60
    url = httpx.URL(ready(cluster, timeout_keep_alive=1).url)
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        connection.sendall(b"GET /live HTTP/1.1\r\nhost: x\r\n\r\n")
        assert connection.makefile("rb").read().endswith(b'{"status":"ok"}')


def test_secrets_stay_out_of_logs_and_of_the_childrens_command_lines(tmp_path, tiny_model):
    secrets = {"--api-key": "hush-api", "--admin-key": "hush-admin", "--cluster-secret": "hush-hush-cluster"}
    flags = [word for pair in secrets.items() for word in pair]
    with serving(tmp_path, tiny_model, *flags, "--encrypt-kv", "--split", "always", "--log-level", "debug") as server:
        body, url = request("a", model=None), f"{server.url}/v1/completions"
        assert httpx.post(url, json=body, headers={"authorization": "Bearer hush-wrong"}).status_code == 401
        assert httpx.post(url, json=body, headers={"authorization": "Bearer hush-api"}).is_success
        children = psutil.Process(server.process.pid).children()
        assert len(children) == 3
        assert "hush" not in server.log.read_text() + "".join(word for child in children for word in child.cmdline())
