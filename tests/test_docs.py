"""Every Python block in the manual runs, and every link in it leads to a file or heading."""

import collections
import re
import urllib.parse
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "BUILD_NOTES.md", *sorted((ROOT / "docs").rglob("*.md"))]
LONG_PAGES = "tutorial extend score-a-model own-prior analyse baselines rank-a-memory"
BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] if page.stem in LONG_PAGES.split() else [])
        for page in PAGES
        if "```python" in page.read_text(encoding="utf-8")
    ],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, run_examples):
    run_examples(page.read_text(encoding="utf-8"), page.name)


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(text):
    """As GitHub names headings: lower case, without punctuation, and repeats numbered."""
    found, seen = set(), collections.Counter()
    for heading in re.findall(r"^#{1,6} +(.+?) *$", text, re.MULTILINE):
        words = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading).lower()
        name = re.sub(r"[^\w\- ]|[²³¹]", "", words).replace(" ", "-")
        found.add(f"{name}-{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return found


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:|mailto:)([^)\s]+)", prose(page)):
        file, _, anchor = urllib.parse.unquote(link).partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(prose(target))):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_link_to_a_missing_heading_is_found(tmp_path):
    (tmp_path / "a.md").write_text("# The `gap`, again\n## Use\n## Use\n```sh\n# Comment\n```\n")
    good = "[x](a.md#the-gap-again) [x](a.md#use-1) [x](#here) [x](https://example.org/#no)"
    bad = ["a.md#comment", "a.md#use-2", "#use", "c.md"]
    (tmp_path / "b.md").write_text(f"# Here\n{good} " + " ".join(f"[x]({link})" for link in bad))
    assert broken_links(tmp_path / "b.md") == bad
