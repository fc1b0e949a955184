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


def test_the_api_page_lists_every_public_name():
    names = [f"metaopt.{name}" for name in metaopt.__all__] + [f"`{n}`" for n in losses.__all__]
    assert [name for name in names if name not in PAGE] == []


def test_the_api_page_lists_every_name_that_the_manual_imports():
    manual = "".join(page.read_text(encoding="utf-8") for page in DOCS.rglob("*.md"))
    imports = re.findall(r"^from metaopt\S* import (.+)", manual, re.MULTILINE)
    names = {name for line in imports for name in line.split(", ")}
    assert {name for name in names if not re.search(rf"[`.]{name}\b", PAGE)} == set()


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
