"""Every public name is on the API page, and the examples of the losses are true."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import metaopt
from metaopt import losses

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "reference" / "api.md").read_text(encoding="utf-8")
LISTED = [
    f"{module}.{name}"
    for module, names in re.findall(r"^- \[`([\w.]+)`\]\S+ (.*(?:\n  .*)*)", PAGE, re.MULTILINE)
    for name in re.findall(r"`(\w+)`", names)
]


def test_the_api_page_lists_every_public_name():
    names = [f"{x.__name__}.{name}" for x in (metaopt, losses) for name in x.__all__]
    assert [name for name in names if name not in LISTED] == []


def test_the_api_page_lists_every_name_of_the_last_release():
    lines = (DOCS.parent / "tests" / "release" / "documented_names.txt").read_text().splitlines()
    pairs = [line.split(": ") for line in lines]
    names = [f"{module}.{name}" for module, names in pairs for name in names.split()]
    shown = {path.rsplit(".", cut)[0] for path in LISTED for cut in range(4)}
    assert [name for name in names if name not in shown and f"`{name}`" not in PAGE] == []


def test_the_api_page_lists_every_name_that_the_manual_imports():
    manual = "".join(page.read_text(encoding="utf-8") for page in DOCS.rglob("*.md"))
    imports = re.findall(r"^from (metaopt\S*) import (.+)", manual, re.MULTILINE)
    names = {f"{module}.{name}" for module, line in imports for name in line.split(", ")}
    assert names - {*LISTED, *(path.rpartition(".")[0] for path in LISTED)} == set()


def test_public_functions_describe_their_arguments_and_results_with_an_example():
    public = [getattr(module, name) for module in (metaopt, losses) for name in module.__all__]
    lacking = [
        (function.__name__, section)
        for function in filter(inspect.isfunction, public)
        for section in ("Args:", "Returns:", "Example:")
        if section not in function.__doc__
    ]
    assert lacking == []


@pytest.mark.parametrize("module", [losses.ais, losses.returns])
def test_the_examples_of_the_losses_give_what_they_show(module):
    results = doctest.testmod(module)
    assert results.attempted and not results.failed
