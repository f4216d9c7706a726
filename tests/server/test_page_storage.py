"""The conversations that the page keeps. conversations-1.json is never edited: every release must open it."""

import json
import random
import re
from pathlib import Path

from playwright.sync_api import expect

from tests.support.mutation import CASES, mutated
from tests.support.page import answer, open_tab, press, send, texts, visit

FORMAT_1 = Path(__file__).with_name("conversations-1.json")

# The database as the first release makes it.
PLANT = """([records, version]) => new Promise((resolve, reject) => {
    indexedDB.deleteDatabase("lanewise");
    const request = indexedDB.open("lanewise", version);
    request.onupgradeneeded = () => {
        for (const name of ["conversations", "turns"]) {
            const store = request.result.createObjectStore(name, {keyPath: "id"});
            if (name === "turns") store.createIndex("conversation", "conversation");
            for (const record of records[name]) store.add(record);
        }
    };
    request.onsuccess = () => resolve(request.result.close());
    request.onerror = reject;
})"""


def plant(page, records, address="#c", version=1):
    page.evaluate(PLANT, [records, version])
    page.evaluate("(address) => history.replaceState(null, '', address)", address)
    page.reload()
    expect(page.get_by_role("status")).to_have_text("Serving")


def exported(page):
    with page.expect_download() as download:
        press(page, "Export")
    return json.loads(download.value.path().read_text("utf-8"))


def stored_texts(page):
    """Waits for the database to have every reply's end."""
    read = "import('./static/storage/database.js').then((database) => database.everything())"
    while any(turn.get("end", "") is None for turn in page.evaluate(read)["turns"]):
        page.wait_for_timeout(20)
    return sorted(turn["text"] for turn in page.evaluate(read)["turns"])


def titles(page):
    return page.locator("#saved a")


def test_conversations_and_their_versions_outlive_a_reload_until_they_are_deleted(browser):
    with visit(browser) as (page, served):
        served.lanes.say(*(f"</think>{text}" for text in ("One", "Two", "Three")))
        answer(page, "First")
        press(page, "Regenerate")
        expect(page.locator(".assistant")).to_contain_text(re.compile("Two.*2/2.*seed", re.DOTALL))
        press(page, "Previous version")
        press(page, "New chat")
        answer(page, "Second")
        assert "First" not in served.lanes.prompt
        page.keyboard.insert_text("Not yet sent")
        assert stored_texts(page) == ["First", "One", "Second", "Three", "Two"]

        page.reload()
        expect(texts(page)).to_have_text(["Second", "Three"])
        expect(page.get_by_label("Message")).to_have_value("Not yet sent")
        expect(titles(page)).to_have_text(["Second", "First"])
        titles(page).last.click()
        expect(texts(page)).to_have_text(["First", "One"])
        page.keyboard.press("Shift+Tab")
        page.get_by_role("button", name="Next version").press("Enter")
        expect(texts(page)).to_have_text(["First", "Two"])
        expect(page.get_by_role("button", name="Next version")).to_be_focused()

        page.once("dialog", lambda dialog: dialog.accept())
        press(page, "Delete “First”")
        expect(titles(page)).to_have_text(["Second"])
        expect(texts(page)).to_have_count(0)
        assert stored_texts(page) == ["Second", "Three"]


def test_two_tabs_lose_nothing_of_each_others(browser):
    with visit(browser) as (page, served):
        served.lanes.say(*(f"</think>{text}" for text in "1234"))
        answer(page, "a")
        expect(titles(page)).to_have_count(1)
        page.context.add_init_script("BroadcastChannel.prototype.addEventListener = () => {}")  # the worst timing
        deaf = open_tab(page.context, page.url)
        answer(page, "b")
        answer(deaf, "c")
        expect(page.locator(".user .versions").last).to_have_text("1/2")
        assert stored_texts(page) == [*"123abc"]

        page.once("dialog", lambda dialog: dialog.accept())
        press(page, "Delete “a”")
        expect(titles(page)).to_have_count(0)
        answer(deaf, "d")
        titles(page).click()
        expect(texts(page)).to_have_text([*"a1c3d4"])


def test_a_full_store_is_told_and_what_it_refused_is_exported_and_saved_later(browser):
    with visit(browser) as (page, served):
        served.lanes.say("</think>One", "</think>Two")
        quota, origin = page.context.new_cdp_session(page), {"origin": served.url}
        quota.send("Storage.overrideQuotaForOrigin", origin | {"quotaSize": 1})
        text = random.Random(0).randbytes(500).hex()
        answer(page, text)
        expect(page.get_by_role("alert")).to_contain_text("Not saved. The browser's storage is full.")
        press(page, "New chat")
        expect(titles(page)).to_have_count(1)
        assert [turn["text"] for turn in exported(page)["turns"]] == [text, "One"]

        quota.send("Storage.overrideQuotaForOrigin", origin)
        page.get_by_label("Message").focus()
        answer(page, "Later")
        expect(page.get_by_role("alert")).to_have_count(0)
        assert stored_texts(page) == sorted([text, "One", "Later", "Two"])


def test_format_1_opens_from_the_database_and_from_a_file(browser):
    def check_it(page):
        expect(texts(page)).to_have_text(["A river", "The Nile", "Another", "The Rh"])
        expect(page.locator("#system p")).to_have_text("Be brief")
        expect(page.locator(".user img")).to_have_js_property("naturalWidth", 1)
        figures = "11 tokens · 100 tok/s · 16 of 20 prompt tokens cached · 5 of 6 drafts accepted · seed 42"
        expect(page.locator(".figures").first).to_have_text(figures)
        expect(page.locator(".verdict").first).to_contain_text("Identical without drafts or cache, and 2.5")

    records = json.loads(FORMAT_1.read_text("utf-8"))
    with visit(browser) as (page, _):
        for content, cause in {"{": "not JSON", "[]": "not an export", '{"format": 99}': "a newer Lanewise"}.items():
            page.set_input_files("#importer", {"name": "a.json", "mimeType": "text/plain", "buffer": content.encode()})
            expect(page.get_by_role("alert")).to_contain_text(cause)
        page.set_input_files("#importer", FORMAT_1)
        titles(page).click()
        check_it(page)

        plant(page, records)
        check_it(page)
        press(page, "Next version")
        expect(page.locator(".ending")).to_contain_text("This reply is unfinished.")
        assert sorted(exported(page)["turns"], key=lambda turn: turn["created"]) == records["turns"]


def test_what_is_damaged_or_newer_is_shown_as_far_as_it_can_be_and_never_overwritten(browser):
    records = json.loads(FORMAT_1.read_text("utf-8"))
    header, (q1, r1, q2, r2, _) = records["conversations"][0], records["turns"]
    newer = {"id": "n", "format": 99, "title": "From the future", "shape": "unknown"}
    turns = [q1 | {"parent": "r2", "images": ["http://localhost/a.png", 3]}, r1 | {"text": None}, q2]
    turns.append(r2 | {"figures": {"tokens": "many"}, "check": 7, "settings": {"stream": False}, "reasoning": []})
    damaged = {"conversations": [header | {"title": 5, "settings": None, "leaf": {}}, newer], "turns": turns}
    with visit(browser) as (page, served):
        plant(page, damaged)
        expect(texts(page)).to_have_text(["A river", "Another", "The Rh"])
        expect(page.get_by_role("alert")).to_contain_text("1 damaged turn cannot be shown.")
        served.lanes.say("</think>Yes", "</think>Still")
        answer(page, "Go on")
        page.get_by_role("link", name="From the future").click()
        expect(page.get_by_role("alert")).to_contain_text("saved by a newer Lanewise")
        kept = exported(page)
        assert newer in kept["conversations"]
        assert all(turn in kept["turns"] for turn in turns)

        plant(page, records, "#", version=99)
        expect(page.get_by_role("alert")).to_contain_text("A newer Lanewise has used this browser.")
        expect(send(page, "Hello")).to_contain_text("Still")


def test_a_conversation_with_any_damage_opens_and_goes_on(browser):
    rng, sound, records = random.Random(0), json.loads(FORMAT_1.read_text("utf-8")), {"conversations": [], "turns": []}
    for case in range(CASES // 40):
        own = json.loads(re.sub(r'"(c|[qr]\d\w?)"', rf'"\1-{case}"', json.dumps(sound)))
        for name, stored in records.items():
            stored += [mutated(record, rng, ["user", "assistant"]) | {"id": record["id"]} for record in own[name]]
    records = json.loads(json.dumps(records), parse_constant=float, parse_int=float)
    with visit(browser) as (page, served):
        plant(page, records, "#")
        for header in records["conversations"]:
            if isinstance(header.get("format"), float) and header["format"] > 1:
                continue
            page.locator(f'#saved a[href="#{header["id"]}"]').click()
            expect(page.locator("#saved a[aria-current]")).to_have_attribute("href", f"#{header['id']}")
            page.get_by_label("Message").focus()
            served.lanes.replies.clear()
            reply = send(page, "Go on")
            expect(page.locator(".user .bubble").last).to_have_text("Go on")
            page.keyboard.press("Escape")
            expect(page.get_by_role("button", name="Stop", exact=True)).to_have_count(0)
            expect(reply).to_be_visible()
