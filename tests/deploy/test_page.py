"""/ui in a real browser."""

import re
import threading
from contextlib import contextmanager
from itertools import count

import pytest
from playwright.sync_api import expect

from tests.deploy.browser import MARKUP, PHONE, sticking_out
from tests.support.cluster import Cluster, request
from tests.support.engines import random_tokens
from tests.support.processes import free_ports

pytestmark = pytest.mark.deploy

USER = {"authorization": "Bearer user"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny_model):
    with Cluster(tmp_path_factory.mktemp("guarded"), tiny_model) as cluster:
        cluster.add_router(api_key="user", admin_key="boss")
        cluster.http.headers["authorization"] = "Bearer boss"
        yield cluster.with_workers("prefill", "decode", "decode", served_model_name=MARKUP)


@contextmanager
def traffic(cluster):
    """Sends some twenty requests a second, with the ids traffic-0, traffic-1 and so on."""
    stop = threading.Event()

    def send():
        for number in count():
            cluster.post("the fox", {"x-request-id": f"traffic-{number}"}, max_tokens=2).raise_for_status()
            if stop.wait(0.05):
                return

    (sender := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        stop.set()
        sender.join()


def row_of(page, request_id):
    return page.locator("#requests tbody").filter(has=page.get_by_role("button", name=request_id, exact=True))


def ask(page, question, **fields):
    """Sends a message from the chat box, with more fields in its request."""
    page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | fields),
        times=1,
    )
    page.get_by_label("Message").fill(question)
    page.get_by_label("Message").press("Enter")


def wait_for_polls(page, number=2):
    for _ in range(number):
        page.wait_for_event("requestfinished", lambda asked: "state=finished" in asked.url)


def test_it_shows_nothing_without_the_keys_and_everything_as_text_with_them(guarded, page):
    assert guarded.post(random_tokens(300, 0), USER | {"x-request-id": MARKUP}, model=MARKUP).is_success
    assert guarded.post("a", USER, model=f"{MARKUP}?").status_code == 404
    page.goto(f"{guarded.router.url}/ui")
    expect(page.locator("#problem")).to_have_text("Enter the admin key above.")
    page.get_by_label("Message").fill(MARKUP)
    with page.expect_response("**/v1/chat/completions"):
        page.get_by_label("Message").press("Enter")
    expect(page.locator("#chat-problem")).to_have_text("Enter the API key above.")
    expect(page.get_by_label("Message")).to_have_value(MARKUP)
    page.get_by_label("Admin key").fill("user")
    expect(page.locator("#problem")).to_have_text("The router does not accept this admin key.")
    assert guarded.workers[0].id not in page.content()

    page.get_by_label("Admin key").fill("boss")
    page.get_by_label("API key").fill("user")
    expect(page.locator("#pools h3")).to_have_text(MARKUP)
    expect(page.locator("#pools .role")).to_have_text(["prefill", "decode", "decode"])
    expect(page.locator("#requests .error")).to_contain_text(f"No model is named '{MARKUP}?'")
    page.get_by_role("button", name=MARKUP).click()
    expect(page.locator("#requests .part").filter(has_text="transfer")).to_contain_text(guarded.workers[0].id)

    guarded.http.post("/flip", params={"worker": guarded.workers[1].id, "role": "prefill"})
    expect(page.locator("#pools tr").filter(has_text=guarded.workers[1].id)).to_contain_text("prefill (flipped)")

    expect(page.get_by_label("Model")).to_have_value(MARKUP)
    ask(page, MARKUP, max_tokens=20, ignore_eos=True)
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator(".assistant")).not_to_be_empty()

    page.get_by_label("Admin key").fill("")
    expect(page.locator("#requests tbody, #pools tbody")).to_have_count(0)


def test_an_error_about_a_key_says_what_is_wrong_and_ends_when_it_is_corrected(guarded, page):
    page.goto(f"{guarded.router.url}/ui")
    for label, notice, key in (("Admin key", "#problem", "boss"), ("API key", "#chat-problem", "user")):
        for wrong, words in (("wrong", "does not accept this"), ("ключ", "a character that HTTP cannot send")):
            page.get_by_label(label).fill(wrong)
            expect(page.locator(notice)).to_contain_text(words)
        page.get_by_label(label).fill(key)
        expect(page.locator(notice)).to_be_hidden()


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


def test_focus_and_selection_stay_where_they_are_under_traffic(split, page):
    page.goto(f"{split.router.url}/ui")
    with traffic(split):
        expect(page.locator("#requests .id").nth(3)).to_contain_text("traffic-")
        page.get_by_role("button", name="Pause").focus()
        for key in ("Tab", "ArrowDown", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        focused = page.locator("#requests .id:focus")
        expect(focused).to_have_attribute("aria-expanded", "true")
        name, place = focused.inner_text(), focused.bounding_box()["y"]
        page.locator("#pools code").first.evaluate("code => getSelection().selectAllChildren(code)")
        selected = page.evaluate("getSelection().toString()")
        assert selected == split.workers[0].id
        expect(page.locator("#requests .id").nth(50)).to_be_attached()
        expect(page.locator("#requests .id").last).to_have_text(name)  # it is too old for the list, but is in use
        expect(focused).to_have_text(name)
        assert page.evaluate("getSelection().toString()") == selected
        assert focused.bounding_box()["y"] <= page.locator("#more").bounding_box()["y"]
        wait_for_polls(page)
        place = focused.bounding_box()["y"]
        wait_for_polls(page)
        assert focused.bounding_box()["y"] == pytest.approx(place, abs=2)

        page.get_by_role("button", name="Pause").press("Enter")
        paused = page.locator("#requests .id").all_inner_texts()
        wait_for_polls(page)
        assert page.locator("#requests .id").all_inner_texts() == paused
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#requests .id").nth(len(paused))).to_be_attached()


def test_a_chat_leads_to_its_request_while_that_runs_and_a_long_answer_can_be_scrolled(split, page):
    page.goto(f"{split.router.url}/ui")
    (brake := split.folder / "brake").touch()
    with traffic(split), page.expect_response("**/v1/chat/completions") as answered:
        ask(page, "the fox " * 400, max_tokens=3000, ignore_eos=True)
        expect(page.locator("#conversation .id")).to_have_text(re.compile("^[0-9a-f]{32}$"))
        request_id = page.locator("#conversation .id").inner_text()
        expect(row_of(page, request_id).locator(".cell-status")).to_have_text("running: decode")
        page.locator("#conversation .id").press("Enter")
        expect(page.locator("#requests .id")).to_have_text([request_id])
        expect(page.locator("#requests .details")).to_contain_text(split.workers[1].id)
    assert answered.value.headers["x-request-id"] == request_id

    conversation = page.get_by_label("Conversation")
    assert conversation.evaluate("log => log.scrollTop") > 0
    conversation.press("Home")
    page.wait_for_function("() => document.getElementById('conversation').scrollTop === 0")
    brake.unlink()
    expect(page.locator(".about")).to_contain_text("3,000 tokens")
    assert conversation.evaluate("log => log.scrollTop") == 0
    assert page.locator(".assistant").evaluate("answer => answer.childNodes.length") < 20
    expect(row_of(page, request_id).locator(".cell-status")).to_have_text("200 OK")
    expect(page.locator("#problem")).to_be_hidden()

    for typed in (f" {request_id[:17]}…", f'"{request_id.upper()}"', f"{request_id[:9]}..."):
        page.get_by_label("Request id").fill("nothing")
        expect(page.locator("#no-requests")).to_have_text("No request on record has such an id.")
        page.get_by_label("Request id").fill(typed)
        expect(page.locator("#requests .id")).to_have_text([request_id])


def test_failures_are_put_into_words_that_go_when_they_are_over(new_cluster, page):
    cluster, (port,) = new_cluster, free_ports(1)
    cluster.add_router(port=port, recovery_timeout=200)
    prefill, decode = cluster.with_workers("prefill", "decode").workers
    page.goto(f"{cluster.router.url}/ui")
    ask(page, "the fox", max_tokens=100_000)
    expect(page.locator("#chat-problem")).to_contain_text("maximum context length")
    expect(page.locator("#requests tbody").filter(has_text="400 invalid")).to_contain_text("maximum context length")

    (cluster.folder / "brake").touch()
    ask(page, "the fox", max_tokens=2000, ignore_eos=True)
    expect(page.locator(".assistant")).not_to_be_empty()
    decode.kill()
    expect(page.locator("#warnings")).to_contain_text("No decode worker is ready for tiny.")
    row = row_of(page, page.locator("#conversation .id").inner_text())
    expect(row).to_contain_text("running: recovery")
    row.get_by_role("button").click()
    expect(row.locator(".part").last).to_contain_text(f"because decode worker {decode.id} was lost")
    cluster.add_worker("decode")
    expect(page.locator("#warnings")).to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(row).to_contain_text("499 client left")
    expect(row).to_contain_text("The client disconnected")

    cluster.router.kill()
    expect(page.locator("#problem")).to_contain_text("The router cannot be reached.")
    ask(page, "the fox")
    expect(page.locator("#chat-problem")).to_contain_text("The router cannot be reached.")
    cluster.use(cluster.add_router(port=port))
    expect(page.locator(".notice:visible")).to_have_count(0)
    expect(page.locator("#pools")).to_contain_text(prefill.id)


def test_everything_fits_on_a_phone(split, page):
    split.post(random_tokens(300, "phone"), {"x-request-id": "a-very-long-id-" * 10})
    split.post("a", {"x-request-id": "refused"}, model="m" * 150)
    page.set_viewport_size(PHONE)
    page.goto(f"{split.router.url}/ui")
    expect(page.locator("#figures dd").first).to_be_visible()
    for figure in page.locator("#figures dd").all():
        expect(figure).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="a-very-long-id-").click()
    expect(page.locator(".details")).to_be_visible()
    for cell in ("pools .cell-kv", "pools .cell-rate", "requests .cell-latency", "requests .cell-timeline"):
        expect(page.locator(f"#{cell}").nth(1)).to_be_visible()
    assert not sticking_out(page, "body *")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
