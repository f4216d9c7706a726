"""The page's chat and lanes, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from lanewise.core.messages.stats import CacheUse, Lane, Stats, Totals
from lanewise.server.access import Access
from tests.support.operation import CHAT, COMPLETIONS, Turnstile, serving
from tests.support.page import answer, press, send, shown, visit
from tests.support.scripted_lanes import eventually

MARKUP = '<img src="static/icon.svg"><b>bold</b>'
CODE = 'def f():\n    return """\n```\n<b>"""'
MARKDOWN = f"""Hm, {MARKUP}</think>Look: {MARKUP}

````python
{CODE}
````

3. **one**
4. [two](http://localhost/two), [no](javascript:f()), [nor](/health)

| a | b |
|--:|---|
| ![cat](http://localhost/cat.png) | main.py |"""

PASTE = """async ([width, type]) => {
    const canvas = new OffscreenCanvas(width, 10);
    canvas.getContext("2d");
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([width ? await canvas.convertToBlob() : "words"], "pasted", {type}));
    document.activeElement.dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
}"""
SELECT = """(node) => {
    const text = document.createTreeWalker(node, NodeFilter.SHOW_TEXT).nextNode();
    getSelection().setBaseAndExtent(text, 0, text, 3);
}"""
GAP = "scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight"


def sent(page, action):
    """The messages of the request that an action makes."""
    with page.expect_request(f"**{CHAT}") as request:
        action()
    return request.value.post_data_json["messages"]


def test_markdown_is_drawn_and_copied_but_never_runs_or_fetches(browser):
    with visit(browser, permissions=["clipboard-read", "clipboard-write"]) as (page, served):
        served.lanes.say(MARKDOWN)
        reply = answer(page, MARKUP)
        expect(page.locator(".bubble")).to_have_text(MARKUP)
        expect(reply.locator("p").first).to_have_text(f"Look: {MARKUP}")
        expect(reply.locator(".hljs-keyword")).to_have_text(["def", "return"])
        expect(reply.locator("ol[start='3'] strong")).to_have_text("one")
        expect(reply.locator("td[align=right]")).to_have_text("Image: cat")
        links = reply.locator("a").evaluate_all("links => links.map(link => [link.href, link.rel])")
        assert links == [["http://localhost/two", "noreferrer"], ["http://localhost/cat.png", "noreferrer"]]
        figures = r"\d+ tokens · [\d,]+ tok/s · 0 of \d+ prompt tokens cached · 2 of 3 drafts accepted · seed "
        expect(reply.locator(".figures")).to_have_text(re.compile(f"{figures}{served.lanes.requests[0].sampling.seed}"))

        expect(reply.locator(".reasoning")).to_have_text("Reasoning")
        reply.locator("summary").click()
        expect(reply.locator(".reasoning p")).to_have_text(f"Hm, {MARKUP}")
        assert page.locator("#turns img, #turns b").count() == 0

        for button, text in {".code .copy": CODE, "footer [title=Copy]": MARKDOWN.partition("</think>")[2]}.items():
            reply.locator(button).click()
            expect(reply.locator(button)).to_have_attribute("data-copied", "")
            assert page.evaluate("navigator.clipboard.readText()") == text
            page.evaluate("navigator.clipboard.writeText = undefined")  # as on plain HTTP


def test_a_selection_outlives_the_growth_of_its_own_block(browser):
    with visit(browser) as (page, served):
        served.lanes.say("</think>- Hello world, and **more** of it\n\n- the end")
        rounds = Turnstile(served.lanes)
        reply = send(page, "Hi")
        while "Hello" not in reply.inner_text():
            rounds.turn()
            page.wait_for_timeout(50)
        assert "more" not in reply.inner_text()
        reply.locator("li p").evaluate(SELECT)
        rounds.open()
        expect(reply.locator(".figures")).to_contain_text("seed")
        assert page.evaluate("getSelection().toString()") == "Hel"


def test_the_view_follows_a_reply_until_the_reader_scrolls_up(browser):
    def grow():
        page.wait_for_function(f"() => scroller.scrollHeight > {page.evaluate('scroller.scrollHeight') + 600}")

    with visit(browser) as (page, served):
        served.lanes.say("</think>" + "a\n" * 40_000)
        send(page, "Hi")
        grow()
        assert page.evaluate(GAP) <= 1
        page.locator("#scroller").hover()
        page.mouse.wheel(0, -10_000_000)
        page.wait_for_function(f"() => ({GAP}) > 600")
        page.mouse.wheel(0, -10_000_000)  # the first falls short by as much as the view had just followed
        page.wait_for_function("() => scroller.scrollTop === 0")
        grow()
        assert page.evaluate("scroller.scrollTop") == 0
        press(page, "Go to the end")
        grow()
        assert page.evaluate(GAP) <= 1


def test_double_clicks_act_once_and_the_model_gets_the_turns_that_are_shown(browser):
    with visit(browser) as (page, served):
        page.keyboard.insert_text("Go on")
        page.get_by_role("button", name="Send").dblclick(delay=30)
        reply = page.locator(".assistant")
        reply.locator("summary").click()
        expect(reply).to_contain_text("Go on")  # the script repeats its prompt, without end
        page.get_by_label("Message").fill("Next")
        page.get_by_role("button", name="Stop").dblclick(delay=30)
        expect(reply.locator(".ending")).to_contain_text("You stopped this reply.")
        eventually(lambda: not served.lanes.busy)
        assert len(served.lanes.requests) == 1

        served.lanes.say("</think>Partly" + " so" * 30_000)
        page.get_by_label("Message").press("Enter")
        expect(reply.last).to_contain_text("Partly so")
        page.keyboard.press("Escape")
        expect(reply.last.locator(".ending")).to_contain_text("You stopped this reply.")
        messages = sent(page, lambda: send(page, "Last"))
        assert [message["content"].strip() for message in messages] == shown(page)[:5]
        assert "Go on" in messages[1]["reasoning_content"]


def test_a_failure_names_its_cause_keeps_the_text_and_is_retried_in_a_click(browser):
    access = Access(["key"])
    with visit(browser, access, 300, http_credentials={"username": "", "password": "key"}) as (page, served):
        served.lanes.say("</think>Back", "</think>Short")
        page.context.set_offline(True)
        expect(send(page, "Hello?").get_by_role("alert")).to_contain_text("The server cannot be reached.")
        page.context.set_offline(False)
        press(page, "Retry")
        expect(page.locator(".figures")).to_contain_text("seed")
        assert shown(page) == ["Hello?", "Back"]
        expect(page.locator(".versions:visible")).to_have_count(0)

        expect(send(page, "z" * 400).get_by_role("alert")).to_contain_text("does not fit the model's context")
        press(page, "Edit")
        expect(page.get_by_label("Edited message")).to_have_value("z" * 400)
        page.get_by_label("Edited message").fill("z")
        page.keyboard.press("Enter")
        expect(page.locator(".assistant").last).to_contain_text("seed")
        assert shown(page) == ["Hello?", "Back", "z", "Short"]

        served.engine.close()
        page.get_by_label("Message", exact=True).focus()
        expect(send(page, "Now?").get_by_role("alert")).to_contain_text("cannot answer now: the engine was closed")
        expect(page.get_by_role("status")).to_have_text("Engine failed")

        vars(access).update(vars(Access(["another"])))
        expect(page.get_by_role("status")).to_have_text("Key refused")
        press(page, "Retry")
        expect(page.get_by_role("alert")).to_contain_text("The server refused the API key.")
        assert page.reload().status == 401
        expect(page.locator("body")).to_contain_text("give the key as the password")


def test_settings_reach_the_model_and_a_check_repeats_a_reply_plainly(browser):
    with visit(browser) as (page, served):
        press(page, "Settings")
        for label, value in {"System prompt": "Be brief", "Temperature": "0", "Top-k": "7", "Top-p": "2"}.items():
            page.get_by_label(label).fill(value)
        page.get_by_label("Reasoning").select_option("Off")
        press(page, "Save")
        page.get_by_label("Top-p").fill("0.5")  # the dialog has refused the first value
        press(page, "Save")
        page.get_by_label("Message").focus()
        served.lanes.say("Yes", "Yes", "Yes, but", "Ye")
        reply = answer(page, "Hi")
        assert re.search(r"Be brief.*Hi.*</think>", served.lanes.prompt, re.DOTALL)

        press(page, "Settings")
        press(page, "Clear all")
        press(page, "Save")
        for verdict in ("identical", "different", "different"):
            with page.expect_response(f"**{CHAT}"):
                press(page, "Check")
            expect(reply).to_have_attribute("aria-busy", "false")
            expect(reply.locator(".verdict")).to_have_attribute("data-verdict", verdict)
        first, again, *_ = served.lanes.requests
        assert (first.sampling.temperature, first.sampling.top_k, first.sampling.top_p) == (0, 7, 0.5)
        assert (again.prompt, again.sampling) == (first.prompt, first.sampling)
        assert (first.draft, first.cache, again.draft, again.cache) == (True, True, False, False)


def test_a_pasted_image_is_sent_only_to_a_model_that_sees(browser):
    with visit(browser) as (page, _):
        page.evaluate(PASTE, [10, "image/png"])
        expect(page.get_by_role("alert")).to_have_text("This model takes no images.")

        page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"modalities": {"vision": True}}]}))
        page.reload()
        expect(page.get_by_role("button", name="Add an image")).to_be_enabled()
        for count, width in enumerate((10, 5000, 20), 1):
            page.evaluate(PASTE, [width, "image/png"])
            expect(page.locator("#attachments img")).to_have_count(count)
        page.evaluate(PASTE, [0, "image/png"])
        expect(page.get_by_role("alert")).to_contain_text("pasted is not an image")
        press(page, "Remove image 3")

        ((*images, text),) = (message["content"] for message in sent(page, lambda: send(page, "What is this?")))
        assert text == {"type": "text", "text": "What is this?"}
        files = [image["image_url"]["url"].split(";base64,") for image in images]
        assert [kind for kind, _ in files] == ["data:image/png", "data:image/jpeg"]
        for image, width in zip(page.locator(".user img").all(), (10, 2048), strict=True):
            expect(image).to_have_js_property("naturalWidth", width)


def test_the_lanes_follow_the_stats_and_fit_a_narrow_dark_window(browser):
    with visit(browser, viewport={"width": 340, "height": 700}, color_scheme="dark") as (page, served):
        press(page, "Lanes")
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
