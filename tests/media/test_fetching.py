"""Media at URLs. Every host here is a server of the test's own, on loopback."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import httpx
import pytest

from baton.router.errors import ApiError
from baton.router.serving.attachments import _check_allowed
from baton.router.settings import RouterMediaSettings
from tests.media.files import random_image, saved
from tests.media.requests import answer, chat_body, post_chat, refusal
from tests.support.processes import wait_for

IMAGE = saved(random_image(0))


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        name, _, target = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(name, 200))
        self.send_header("location", unquote(target) or self.path)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(IMAGE)
            while name in ("endless", "slow"):
                self.wfile.write(bytes(1 << 20 if name == "endless" else 1))
                time.sleep(0.1 * (name == "slow"))

    def log_message(self, *_):
        pass


@contextmanager
def running_site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def site():
    with running_site() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(bare, vision_model, site):
    bare.model = vision_model
    bare.add_router(allowed_media_domains=site.host, media_fetch_timeout=2)
    return bare.with_workers("decode")


def at(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_an_allowed_host_is_fetched_from(cluster, site):
    for path in ("image", "to?/image", f"to?{quote('/to?/image')}"):
        assert answer(cluster, at(f"http://{site.host}/{path}"), "what") == answer(cluster, IMAGE, "what")


def test_no_other_host_is_ever_asked(cluster, site):
    with running_site() as other:
        direct = f"http://{other.host}/image"
        for url in (direct, f"http://{site.host}/to?{direct}", f"http://{site.host}@{other.host}/image"):
            assert f"{other.host} is not in --allowed-media-domains" in refusal(post_chat(cluster, at(url)))
        refusal(post_chat(cluster, at(f"http://{site.host}/to?file://{__file__}")))
        plain = cluster.add_router()
        wait_for(lambda: httpx.get(f"{plain.url}/health").is_success, "the router")
        reply = httpx.post(f"{plain.url}/v1/chat/completions", json=chat_body(at(direct)))
        assert "--allowed-media-domains" in refusal(reply)
        assert other.asked == []


@pytest.mark.parametrize(
    ("path", "words"),
    [("missing", "status 404"), ("loop", "more than 3 times"), ("endless", "25 MiB"), ("slow", "over 2 s")],
)
def test_limits(cluster, site, path, words):
    assert words in refusal(post_chat(cluster, at(f"http://{site.host}/{path}")))


def test_a_stored_response_needs_its_url_only_once(cluster, site):
    content = [{"type": "input_image", "image_url": f"http://{site.host}/once"}]
    options = {"model": "tiny", "max_output_tokens": 4}
    first = cluster.client.responses.create(input=[{"role": "user", "content": content}], **options)
    second = cluster.client.responses.create(input="and?", previous_response_id=first.id, **options)
    assert second.usage.input_tokens > first.usage.input_tokens
    assert site.asked.count("/once") == 1


def test_how_names_are_matched():
    """Only the check runs, which asks no host anything."""

    def is_allowed(url):
        with suppress(ApiError):
            settings = RouterMediaSettings(allowed_media_domains=("a.test", "*.B.test", "c.test:8443"))
            return not _check_allowed(httpx.URL(url), "url", settings)

    allowed = ["http://a.test/", "https://A.test:443/", "https://x.y.b.test/", "https://c.test:8443/"]
    others = ["http://x.a.test/", "http://a.test:81/", "http://xb.test/", "http://b.test.x.test/", "https://c.test/"]
    assert list(filter(is_allowed, allowed + others + ["ftp://a.test/"])) == allowed
