"""/ui in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.cluster import Cluster, request
from tests.support.engines import random_tokens
from tests.support.programs import unavailable

pytestmark = pytest.mark.deploy

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny_model):
    with Cluster(tmp_path_factory.mktemp("guarded"), tiny_model) as cluster:
        cluster.add_router(api_key="user", admin_key="boss")
        cluster.http.headers["authorization"] = "Bearer boss"
        yield cluster.with_workers("prefill", "decode", "decode", served_model_name=MARKUP)


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("google-chrome") or unavailable("Chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"]).new_page()
        page.asked, errors = [], []
        page.on("request", lambda asked: page.asked.append(asked.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
        assert not errors
        assert page.locator("img, b").count() == 0


def test_it_shows_nothing_without_the_keys_and_everything_as_text_with_them(guarded, page):
    headers = {"authorization": "Bearer user", "x-request-id": MARKUP}
    assert guarded.post(random_tokens(300, 0), headers, model=MARKUP).is_success
    page.goto(f"{guarded.router.url}/ui")
    expect(page.locator("#problem")).to_have_text("Enter a valid admin key above.")
    page.get_by_label("Message").fill(MARKUP)
    page.get_by_label("Message").press("Enter")
    expect(page.locator("#chat-problem")).to_have_text("Enter a valid API key above.")
    expect(page.get_by_label("Message")).to_have_value(MARKUP)
    assert guarded.workers[0].id not in page.content()

    page.get_by_label("Admin key").fill("boss")
    page.get_by_label("API key").fill("user")
    expect(page.locator("#pools h3")).to_have_text(MARKUP)
    expect(page.locator("#pools .role")).to_have_text(["prefill", "decode", "decode"])
    page.get_by_role("button", name=MARKUP).click()
    expect(page.locator("#requests .part:visible").filter(has_text="transfer")).to_contain_text(guarded.workers[0].id)

    guarded.http.post("/flip", params={"worker": guarded.workers[1].id, "role": "prefill"})
    expect(page.locator("#pools tr").filter(has_text=guarded.workers[1].id)).to_contain_text("prefill (flipped)")

    expect(page.get_by_label("Model")).to_have_value(MARKUP)
    with page.expect_response("**/v1/chat/completions") as answered:
        page.get_by_role("button", name="Send").click()
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator(".assistant")).not_to_be_empty()
    page.get_by_label("Request id").fill(request_id := answered.value.headers["x-request-id"])
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#requests .id")).to_have_text([request_id])
    assert all(url.startswith(guarded.router.url) for url in page.asked)


def test_the_chat_keeps_the_conversation_and_shows_what_the_model_wrote(qwen, page):
    sent = []

    def dictate(route):
        sent.append(route.request.post_data_json)
        route.continue_(post_data=sent[-1] | qwen.say(f"<think>\nhm\n</think>\n\n{MARKUP}<|im_end|>"))

    page.route("**/v1/chat/completions", dictate)
    page.goto(f"{qwen.router.url}/ui")  # on loopback it needs no key
    expect(page.get_by_label("Model")).to_have_value(request("")["model"])
    for number, question in enumerate(["one", "two"], 1):
        page.get_by_label("Message").fill(question)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".assistant")).to_have_text([MARKUP] * number)
    expect(page.locator(".thinking")).to_have_text(["hm"] * 2)
    assert [message["content"] for message in sent[1]["messages"]] == ["one", MARKUP, "two"]
    expect(page.locator("#pools .role")).to_have_text(["prefill", "decode"])
