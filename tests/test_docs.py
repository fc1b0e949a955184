"""The manual's links and the code's references to it lead somewhere. The site has its own check."""

import collections
import re
import urllib.parse
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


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


def test_the_pages_that_the_code_names_exist():
    folders = ("metaopt", "experiments", "examples", "launch", "results", "benchmarks")
    kinds = ("py", "toml", "ipynb", "sh", "sbatch")
    files = [file for x in folders for kind in kinds for file in (ROOT / x).rglob(f"*.{kind}")]
    named = {page for file in files for page in re.findall(rb"docs/[\w/-]+\.md", file.read_bytes())}
    assert named and [page for page in named if not (ROOT / page.decode()).exists()] == []
