"""What docs/compatibility.md promises. Lines are added to the pinned list, and never taken from it."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from lanewise.commands import _in_our_spelling, app
from tests.public.surface import pinned, surface

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text("utf-8") for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


@pytest.fixture(scope="module")
def present():
    return surface()


def test_nothing_that_was_promised_has_gone(present):
    assert sorted(pinned() - present) == []


def test_all_that_is_public_is_pinned(present):
    assert sorted(present - pinned()) == []


def test_every_flag_route_and_metric_is_in_the_manual():
    manual, lines = "\n".join(PAGES.values()), [line.split() for line in pinned()]
    names = {words[2] for words in lines if words[0] == "command"}
    names |= {words[1].partition("{")[0] for words in lines if words[0] == "route"}
    names |= {re.sub("^lanewise_|_(bucket|count|sum)$", "", words[1]) for words in lines if words[0] == "metric"}
    assert sorted(name for name in names if not re.search(rf"{re.escape(name)}(?![a-z_-])", manual)) == []


def test_every_command_line_in_the_manual_is_understood():
    manual, commands = "\n".join(PAGES.values()).replace("\\\n", ""), typer.main.get_group(app).commands
    lines = re.findall(r"^(?:git diff \| )?lanewise (.+)", manual, re.MULTILINE)
    assert len(lines) > 30
    for line in lines:
        name, *arguments = _in_our_spelling(shlex.split(line, comments=True))
        assert commands[name].make_context(name, arguments).args == [], line


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", PAGES.get(page, ""), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}

    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or anchor not in anchors(target):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
