"""The page of a scripted server in a browser, and what a user does with it."""

from contextlib import contextmanager

from playwright.sync_api import expect

from lanewise.core.messages.summary import CostTable
from lanewise.families.qwen35.chat import markup
from tests.support.chat_models import chat_tokenizer
from tests.support.chat_templates import TAGGED
from tests.support.operation import scripted, serving

COSTS = CostTable({1: {1: 9.0, 8: 10.0, 32: 12.0}, 8: {8: 10.0, 64: 17.0}}, {1: 0.0, 8: 0.0})


@contextmanager
def visit(browser, access=None, context=100_000, **settings):
    """The page of a new server. No tab may ask for anything from elsewhere, or break the page's own policy."""
    lanes = scripted(chat_tokenizer(TAGGED, markup), costs=COSTS, context=context)
    with serving(lanes, access) as served, browser.new_context(**settings) as profile:
        urls, faults = [], []
        profile.on("request", lambda request: urls.append(request.url))
        profile.on("weberror", lambda error: faults.append(error.error))
        profile.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        yield open_tab(profile, served.url), served
    assert all(url.startswith(f"{served.url}/") for url in urls)
    assert not faults


def open_tab(profile, url):
    page = profile.new_page()
    assert page.goto(url).headers["content-security-policy"].startswith("default-src 'none';")
    expect(page.get_by_role("status")).to_have_text("Serving")
    return page


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def send(page, text):
    """Type where the focus is, and return the reply."""
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def answer(page, text):
    """The same, once the reply is whole."""
    reply = send(page, text)
    expect(reply.locator(".figures")).to_contain_text("seed")
    return reply


def texts(page):
    return page.locator(".bubble, .assistant > .markdown")


def shown(page):
    return [text.strip() for text in texts(page).all_text_contents()]
