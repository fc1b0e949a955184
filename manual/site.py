"""MkDocs hooks that turn the manual, which is written to be read in the repository, into a site.

The README, the changelog and the build notes become pages. A link to any other file of the
repository leads to a page that shows it, or to the API reference if its text or its title is a
name there.
"""

import functools
import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
API = "reference/api.md"
PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "BUILD_NOTES.md": "build-notes.md",
}
_LANGUAGES = {".py": "python", ".pyi": "python", ".toml": "toml", ".sh": "sh", ".sbatch": "sh"}
_LINK = re.compile(r'\[([^\[\]]*)\]\((?!https?:|#)([^)#\s]+)(#[^)\s]*)?(?:\s+"(\w+)")?\)')
_LISTED = re.compile(r"^- \[`([\w.]+)`\]\(\S+\): (.*(?:\n  .*)*)", re.MULTILINE)


def _listed_names(text: str) -> list[str]:
    """The import paths in the lists of the API page."""
    found = _LISTED.findall(text)
    return [f"{module}.{name}" for module, names in found for name in re.findall(r"`(\w+)`", names)]


@functools.cache
def _documented() -> list[str]:
    """A name that the package exports is shown there, and not again in its module."""
    paths = _listed_names((ROOT / "docs" / API).read_text(encoding="utf-8"))
    exported = {path.removeprefix("metaopt.") for path in paths if path.count(".") == 1}
    short = {path: path.rpartition(".")[2] for path in paths}
    # Two modules have an `evaluate` and a `solve` of their own.
    return [x for x in paths if x.count(".") == 1 or short[x] not in exported or "finite_mdp" in x]


def _origin(uri: str) -> str:
    return next((file for file, page in PAGES.items() if page == uri), f"docs/{uri}")


def _target(origin: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(origin), link))


def _source_page(file: str) -> str:
    text, kind = (ROOT / file).read_text(encoding="utf-8"), _LANGUAGES.get(Path(file).suffix, "")
    return f"---\nsearch:\n  exclude: true\n---\n# `{file}`\n\n````{kind}\n{text}````\n"


def _api_name(link: re.Match[str]) -> str | None:
    named = (x for x in _documented() if x.rpartition(".")[2] == (link[4] or link[1][1:-1]))
    return next(named, None) if link[2].endswith(".py") else None


def on_config(config: MkDocsConfig) -> None:
    """Name headings as GitHub does, so that one link serves both."""
    config.mdx_configs["toc"]["slugify"] = lambda text, dash: re.sub(
        r"[^\w\- ]", "", text.lower()
    ).replace(" ", dash)


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name, uri in PAGES.items():
        files.append(File.generated(config, uri, abs_src_path=str(ROOT / name)))
    linked = set()
    for page in files.documentation_pages():
        text = _LISTED.sub("", page.content_string) if page.src_uri == API else page.content_string
        for link in _LINK.finditer(text):
            target = _target(_origin(page.src_uri), link[2])
            if not (target.startswith("docs/") or target in PAGES or _api_name(link)):
                linked.add(target)
    for file in sorted(linked):
        if file.endswith(".ipynb"):  # It is offered for download.
            files.append(File.generated(config, f"source/{file}", abs_src_path=str(ROOT / file)))
        elif (ROOT / file).is_file():
            files.append(File.generated(config, f"source/{file}.md", content=_source_page(file)))


def on_page_markdown(text: str, page: Page, **_: Any) -> str:
    uri = page.file.src_uri
    if uri.startswith("source/"):
        return text

    def relink(match: re.Match[str]) -> str:
        label, target = match[1], _target(_origin(uri), match[2])
        if (ROOT / target).is_dir():
            return label
        if name := _api_name(match):
            return f"[{label}][{name}]"
        source = f"source/{target}" + ("" if target.endswith(".ipynb") else ".md")
        new = target.removeprefix("docs/") if target.startswith("docs/") else source
        relative = posixpath.relpath(PAGES.get(target, new), posixpath.dirname(uri) or ".")
        return f"[{label}]({relative}{match[3] or ''})"

    def docstrings(match: re.Match[str]) -> str:
        return "".join(f"\n::: {x}\n" for x in _listed_names(match[0]) if x in _documented())

    if uri == API:
        text = _LISTED.sub(docstrings, text)
    text = re.sub(r"<!-- file: (\S+) -->\n(```\w+)", r'\2 title="\1"', text)
    return _LINK.sub(relink, re.sub(r"<!-- (generated: \w+|end) -->", "", text))
