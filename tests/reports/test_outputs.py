import base64
import io

import pytest
from matplotlib.figure import Figure

from metaopt import report
from metaopt._utils.checks import UsageError
from metaopt.reports import outputs, plotting
from metaopt.reports.page import Page
from metaopt.runs import folders

RESULTS = {"format": 1, "experiment": "coin"}
ROWS = [{"task": "coin", "measure": "gap", "episodes": 5, "agent": "network"}]


def small_figure():
    return Figure(figsize=(1, 1), layout="constrained").add_subplot().figure


def unmarked(suffix, **metadata):
    content = io.BytesIO()
    small_figure().savefig(content, format=suffix, metadata=metadata)
    return content.getvalue()


def write(folder):
    page = Page("A report")
    page.figure("curves", small_figure(), "A caption.")
    return page.write(folder, RESULTS, ROWS)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("beside_ours", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("results.csv", lambda: b"task,measure,value\n"),
        ("results.json", lambda: b'{"format": 1}'),
        ("report.html", lambda: b"<!doctype html>\n<html>"),
        ("figures/curves.png", lambda: unmarked("png")),
        ("figures/curves.pdf", lambda: unmarked("pdf")),
    ],
)
def test_a_users_file_is_refused_and_nothing_is_written(tmp_path, name, content, beside_ours):
    (tmp_path / "figures").mkdir()
    if beside_ours:
        write(tmp_path)
    (tmp_path / name).write_bytes(content())
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=f"would replace .*{name}"):
        write(tmp_path)
    assert contents(tmp_path) == before


def test_our_own_report_is_replaced_also_with_unmarked_figures(tmp_path):
    page = write(tmp_path)
    first, png = contents(tmp_path), tmp_path / "figures" / "curves.png"
    write(tmp_path)
    png.write_bytes(unmarked("png"))
    png.with_suffix(".pdf").write_bytes(unmarked("pdf", CreationDate=None))
    page.write_bytes(first[page].replace(*map(base64.b64encode, (first[png], png.read_bytes()))))
    write(tmp_path)
    assert contents(tmp_path) == first


def test_a_pdf_has_its_fonts_and_no_date_and_is_known_at_any_size(tmp_path):
    with plotting.style():
        content = plotting.as_file(small_figure(), "pdf")
    assert b"/FontFile2" in content and b"/Type3" not in content and b"Date" not in content
    (tmp_path / "large.pdf").write_bytes(content[:9] + bytes(2**23) + content[9:])
    assert outputs.is_replaceable(tmp_path / "large.pdf")


def test_only_our_own_summary_pdf_goes_when_a_run_changes(tmp_path):
    for content, stays in (unmarked("pdf"), True), (plotting.as_file(small_figure(), "pdf"), False):
        (tmp_path / "summary.pdf").write_bytes(content)
        folders.remove_results(tmp_path)
        assert (tmp_path / "summary.pdf").exists() == stays


def test_a_report_is_refused_before_any_run_is_opened(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    for runs in "absent", ["absent", "other"]:
        with pytest.raises(UsageError, match="would replace"):
            report(runs, output=tmp_path)
