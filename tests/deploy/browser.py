"""Chromium with no network but loopback."""

import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.programs import unavailable

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
PHONE = {"width": 390, "height": 844}
OFFLINE = ["--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def chromium():
    program = shutil.which("chromium") or shutil.which("google-chrome") or unavailable("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def page(chromium):
    """The page must raise no error, keep to its security policy, ask no other host, and show no text as markup."""
    with chromium.new_context() as context:
        page, hosts, errors = context.new_page(), set(), []
        page.set_default_timeout(60_000)
        page.on("request", lambda asked: asked.url.startswith("http") and hosts.add(urlsplit(asked.url).hostname))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
        assert not errors
        assert hosts == {"127.0.0.1"}
        assert page.locator("img[src=x], b:text('bold')").count() == 0


def sticking_out(page, selector):
    """Returns the text of the visible elements that reach past either side of the screen."""
    return page.locator(selector).evaluate_all(
        """elements => elements.filter(each => {
            const box = each.getBoundingClientRect();
            return box.width && (box.left < 0 || box.right > innerWidth);
        }).map(each => each.textContent)"""
    )
