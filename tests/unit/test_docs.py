"""The manual's links lead somewhere, and it lists every flag and guard."""

import re

from harness import ROOT
from manual import PAGES

from launch_safe.cli.flags import FLAGS
from launch_safe.guards import GUARDS


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)


def test_flags_and_guards_are_listed():
    reference, guards = ((ROOT / "docs" / f"{n}.md").read_text() for n in ("reference", "guards"))
    assert [flag.spelling for flag in FLAGS if f"| `{flag.spelling}" not in reference] == []
    assert [guard for guard in GUARDS if f"| `{guard}` |" not in guards] == []
