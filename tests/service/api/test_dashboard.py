"""The dashboard, in a real browser. Set SCREENSHOT to a path to keep a picture of it."""

import os
import re
import shutil
import time

import numpy as np
import pytest

import tapewire as tw
from tests.support import servers

pytestmark = pytest.mark.ecosystem
_OFFLINE = ["quic", "background-networking", "component-update", "sync"]
_NO_LOOKUPS = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture
def page():
    """It fails the test on any error in the page, and on any request beyond loopback."""
    global expect
    from playwright.sync_api import expect, sync_playwright

    program, faults = shutil.which("chromium") or shutil.which("google-chrome"), []
    assert program, "these tests need Chromium on the PATH"
    with sync_playwright() as driver:
        flags = [_NO_LOOKUPS, *(f"--disable-{x}" for x in _OFFLINE)]
        browser = driver.chromium.launch(executable_path=program, args=flags)
        page = browser.new_page(viewport={"width": 1180, "height": 800})
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda x: "Security Policy" in x.text and faults.append(x.text))
        page.on("request", lambda x: "//127.0.0.1:" in x.url or faults.append(x.url))
        yield page
        browser.close()
    assert faults == []


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Open").click()


def test_it_shows_a_server_at_work(page):
    @tw.function
    def layer(x, w):
        h = np.tanh(x @ w)
        return (h * h).sum(axis=1)

    with servers.in_thread(devices="cpu:0,cpu:1") as server:
        token = servers.create_token(server.directory, "ada", "admin")
        other = servers.create_token(server.directory, "ben")
        with tw.connect(server.url, token=other), tw.connect(server.url, token=token):
            kept, w = [], tw.Variable(np.ones((512, 512), "f4"))
            tw.Feed("batches").fill([np.ones((256, 512), "f4")] * 20, close=False).result()
            for i in range(8 if "SCREENSHOT" in os.environ else 1):
                with tw.device(f"cpu:{i % 2}"):
                    kept[i % 5 :] = [tw.asarray(np.ones((256 * (1 + i % 3), 512), "f4"))]
                    time.sleep(1)
            tw.wait([layer(np.ones((256, 512), "f4"), w) for _ in range(30)])
            with tw.connect(server.url, token=other) as waiter:
                tw.function(tw.Feed("rollouts", tw.TensorSpec((), "int64")).dequeue)()
                page.goto(server.url)
                sign_in(page, "wrong")
                expect(page.get_by_role("alert")).to_contain_text("wrong or revoked")
                expect(page.locator("main")).to_be_hidden()
                sign_in(page, token)
                expect(page.locator("#devices svg")).to_have_count(2)
                expect(page.locator("#sessions tr")).to_have_count(4)
                expect(page.locator("#feeds")).to_contain_text(
                    re.compile("20 of 32.*rollouts.*ben .*for items")
                )
                expect(
                    page.locator("#functions tr", has_text="layer").locator("td").nth(3)
                ).to_have_text("30")
                page.get_by_role("button", name="layer").click()
                images = page.locator("#drawings img")
                expect(images).to_have_count(2)
                servers.until(
                    lambda: images.evaluate_all("all => all.every(x => x.naturalHeight > 200)")
                )
                if "SCREENSHOT" in os.environ:
                    page.screenshot(path=os.environ["SCREENSHOT"], full_page=True)
                waiter.cancel()
                expect(page.locator("#feeds")).not_to_contain_text("for items")
            page.get_by_role("button", name="Forget").click()
            expect(page.get_by_label("Token")).to_be_visible()
            sign_in(page, other)
            expect(page.locator("#feeds")).to_contain_text("rollouts")
            expect(page.locator("main")).not_to_contain_text(re.compile("ada|batches|layer"))
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_names_are_text_and_an_open_server_asks_for_nothing(page):
    name = "<img src=x onerror=alert(1)>"
    with servers.in_thread(devices="cpu:0") as server, tw.connect(server.url):
        tw.Feed(name)
        tw.wait(tw.function(np.sin, input_signature=[tw.TensorSpec((), "float64", name)])(1))
        page.goto(server.url)
        for part in ("#feeds", "#functions"):
            expect(page.locator(part)).to_contain_text(name)
        expect(page.locator("img")).to_have_count(0)
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
