"""/docs in a real browser that has no network."""

import json

import pytest
from playwright.sync_api import expect

from tests.deploy.browser import MARKUP, PHONE, sticking_out
from tests.support.cluster import Cluster

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny_model):
    """It serves two models, so a request has to name one."""
    with Cluster(tmp_path_factory.mktemp("guarded"), tiny_model) as cluster:
        cluster.add_router(api_key="user", admin_key="boss")
        cluster.add_worker("decode")
        yield cluster.with_workers("decode", served_model_name=MARKUP)


def execute(page, path):
    """Opens a route and sends its prefilled request, all by keyboard. Returns the reply that the page shows."""
    operation = page.locator(".opblock").filter(has=page.locator(f'[data-path="{path}"]'))
    operation.locator(".opblock-summary-control").press("Enter")
    with page.expect_response(f"**{path}") as answered:
        operation.get_by_role("button", name="Execute").press("Enter")
    assert answered.value.status == 200, answered.value.text()
    return json.loads(operation.locator(".live-responses-table pre").first.inner_text())


def test_the_prefilled_requests_are_answered_with_each_kind_of_key(guarded, page):
    page.goto(guarded.router.url)
    page.get_by_role("link", name="/docs").click()
    page.get_by_role("button", name="Authorize", exact=True).click()
    for name, key in (("key", "user"), ("admin_key", "boss")):
        form = page.locator(".auth-container").filter(has=page.get_by_text(name, exact=True))
        form.get_by_role("textbox").fill(key)
        form.get_by_role("textbox").press("Enter")
    page.get_by_role("button", name="Close").first.click()
    assert execute(page, "/v1/chat/completions")["model"] == MARKUP
    assert len(execute(page, "/cluster")["workers"]) == 2


def test_it_fits_on_a_phone(guarded, page):
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="dark")
    page.goto(f"{guarded.router.url}/docs")
    paths = guarded.http.get("/openapi.json").json()["paths"]
    expect(page.locator(".opblock")).to_have_count(sum(map(len, paths.values())))
    page.get_by_text("Get a response", exact=True).click()
    expect(page.get_by_role("button", name="Execute")).to_be_visible()
    assert not sticking_out(page, ".opblock, .opblock-summary *, .execute, input")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
