"""The page, in the Chromium that is on PATH."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from lanewise.core.messages.stats import CacheUse, Lane, Stats, Totals
from lanewise.core.messages.summary import CostTable
from lanewise.families.qwen35.chat import markup
from lanewise.server.access import Access
from tests.support.chat_models import chat_tokenizer
from tests.support.chat_templates import TAGGED
from tests.support.operation import COMPLETIONS, scripted, serving
from tests.support.scripted_lanes import eventually

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
COSTS = CostTable({1: {1: 9.0, 8: 10.0, 32: 12.0}, 8: {8: 10.0, 64: 17.0}}, {1: 0.0, 8: 0.0})
MARKUP = '<img src="static/icon.svg"><b>bold</b>'

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@contextmanager
def visit(browser, access=None, **settings):
    """The page of a new server. It must ask for nothing from elsewhere, and break none of its own policy."""
    lanes = scripted(chat_tokenizer(TAGGED, markup), costs=COSTS, context=100_000)
    with serving(lanes, access) as served, browser.new_context(**settings) as context:
        page, urls, faults = context.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        response = page.goto(served.url)
        assert response.headers["content-security-policy"].startswith("default-src 'none';")
        expect(page.get_by_role("status")).to_have_text("Serving")
        yield page, served
    assert all(url.startswith(f"{served.url}/") for url in urls)
    assert not faults


def send(page, text):
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def test_a_chat_by_keyboard_shows_reasoning_apart_its_figures_and_markup_as_text(browser):
    with visit(browser, Access(["key"]), http_credentials={"username": "", "password": "key"}) as (page, served):
        served.lanes.say(f"Hm, {MARKUP}</think>Look: {MARKUP}\n```html\n{MARKUP}\n```", "Again</think>Yes")
        reply = send(page, MARKUP)
        figures = r"\d+ tokens · [\d,]+ tok/s · 0 of \d+ prompt tokens cached · 2 of 3 drafts accepted"
        expect(reply.locator(".note")).to_have_text(re.compile(figures))
        expect(reply.locator(".reasoning p")).to_have_text(f"Hm, {MARKUP}")
        expect(reply.locator(".content")).to_have_text(f"Look: {MARKUP}{MARKUP}")
        expect(reply.locator("pre")).to_have_text(MARKUP)
        expect(page.locator(".user")).to_have_text(MARKUP)
        assert page.locator("#turns img, #turns b").count() == 0

        expect(send(page, "Sure?").locator(".note")).to_have_text(re.compile(r" [1-9]\d* of \d+ prompt tokens cached"))
        assert re.search(r"Look: .*Sure\?", served.lanes.prompt, re.DOTALL)


def test_stopping_frees_the_stream_and_errors_are_shown(browser):
    with visit(browser) as (page, served):
        for stop in (page.get_by_role("button", name="Stop").click, lambda: page.keyboard.press("Escape")):
            reply = send(page, "Go on")
            expect(reply).to_contain_text("Go on")  # the script repeats its prompt, without end
            stop()
            expect(reply.locator(".note")).to_have_text("Stopped")
            eventually(lambda: not served.lanes.busy)
        page.get_by_role("button", name="New chat").click()
        expect(page.locator(".user")).to_have_count(0)

        reply = send(page, "Once more")
        expect(reply).to_contain_text("Once more")
        assert "Go on" not in served.lanes.prompt
        served.engine.close()
        expect(reply.get_by_role("alert")).to_have_text("the engine was closed")
        expect(page.get_by_role("status")).to_have_text("Engine failed")
        expect(send(page, "Hello?").get_by_role("alert")).to_have_text("the engine was closed")


def test_the_lanes_follow_the_stats_and_fit_a_narrow_dark_window(browser):
    with visit(browser, viewport={"width": 340, "height": 700}, color_scheme="dark") as (page, served):
        lanes, cache = (Lane(7, 1000, 200, 500, 0, 0), Lane(8, 30, 0, 42, 0, 0)), CacheUse(2500, 3, 2**29)
        first = Stats(lanes, 5, Totals(), cache)
        served.lanes.stats = lambda: first
        expect(page.locator("#streams li")).to_have_text(["#7reading, 50%", "#830 + 12 tokens"])
        second = Stats(lanes, 5, Totals(100, 650, 1000, 200, 840, 400, 300), cache, at=first.at + 2)
        served.lanes.stats = lambda: second
        for name, text in {
            "speed": "420",
            "rows": "6.5",
            "acceptance": "75%",
            "occupancy": "2 of 8, 5 waiting",
        }.items():
            expect(page.locator(f"#{name}")).to_have_text(text)
        expect(page.locator("#cache-notes")).to_have_text(
            "3 prefixes kept · 20% of prompt tokens reused · 0.5 GiB on disk"
        )
        expect(page.locator("#cost-legend li")).to_have_text(["1 stream", "8 streams"])
        expect(page.locator("#costs .line")).to_have_count(2)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        expect(page.locator("body")).to_have_css("background-color", "rgb(19, 22, 24)")


@pytest.mark.parametrize("allowed", [False, True])
def test_another_origins_page_starts_a_generation_only_if_it_is_allowed(browser, allowed):
    script = "([url, mode]) => fetch(url, {method: 'POST', mode, body: JSON.stringify({prompt: 'a', max_tokens: 1})})"
    with (
        serving() as other,
        serving(access=Access(origins=[other.url] * allowed)) as served,
        browser.new_context() as context,
    ):
        page = context.new_page()
        page.goto(f"{other.url}/health")
        page.evaluate(script, [served.url + COMPLETIONS, "cors" if allowed else "no-cors"])
        assert len(served.lanes.requests) == allowed
