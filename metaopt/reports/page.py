"""One HTML file that needs no other, with its figures and numbers beside it."""

import base64
import csv
import html
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from metaopt._utils.files import to_json, write_atomically
from metaopt.reports import outputs, plotting

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
       max-width: 64rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { line-height: 1.2 }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d0d7de }
.answer { font-size: 1.25rem }
.notice { background: #fff8e1; border-left: 4px solid #e69f00; padding: .5rem 1rem }
progress { display: block; width: 100% }
.table { overflow-x: auto; margin: 1rem 0; overflow-wrap: normal }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: left; border-bottom: 1px solid #e6e9ed }
td { white-space: nowrap }
th { border-bottom-color: #57606a; vertical-align: bottom }
figure { margin: 1.5rem 0 }
img { max-width: 100%; height: auto }
figcaption { color: #424a53; font-size: .9rem }
"""


def show(value: Any) -> str:
    """A value for people: three significant digits, and a dash for what is missing."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"
    return str(value)


def show_range(low: float | None, high: float | None) -> str:
    ends = show(low), show(high)
    return ends[0] if ends[0] == ends[1] else " to ".join(ends)


class Page:
    """Everything that is added is text, and is escaped."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._parts = [_tag("h1", title)]
        self._files: dict[str, bytes] = {}

    def heading(self, text: str) -> None:
        self._parts.append(_tag("h2", text))

    def paragraph(self, text: str) -> None:
        self._parts.append(_tag("p", text))

    def answer(self, text: str) -> None:
        self._parts.append(_tag("p", text, ' class="answer"'))

    def notice(self, text: str) -> None:
        self._parts.append(_tag("p", text, ' class="notice"'))

    def progress(self, text: str, done: int, total: int) -> None:
        bar = f'<progress value="{done:d}" max="{total:d}"></progress>'
        self._parts.append(f'<p class="notice">{html.escape(text)}{bar}</p>')

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]], folded: str = "") -> None:
        """Empty columns are left out. With `folded`, the table is behind a click on that text."""
        cells = [[show(cell) for cell in row] for row in rows]
        used = [index for index in range(len(header)) if any(row[index] for row in cells)]
        lines = ["".join(_tag("th", header[index]) for index in used)]
        lines += ["".join(_tag("td", row[index]) for index in used) for row in cells]
        body = "\n".join(f"<tr>{line}</tr>" for line in lines)
        table = f'<div class="table"><table>{body}</table></div>'
        self._parts.append(
            f"<details>{_tag('summary', folded)}{table}</details>" if folded else table
        )

    def figure(self, name: str, figure: Figure, caption: str) -> None:
        """`name` is that of its PNG and PDF files, and `caption` says how to read it."""
        self._files |= plotting.as_files(figure, name)
        data = base64.b64encode(self._files[f"{name}.png"]).decode()
        width, alt = round(100 * figure.get_figwidth()), name.replace("_", " ")
        image = f'<img alt="{alt}" width="{width}" src="data:image/png;base64,{data}">'
        self._parts.append(f'<figure id="{name}">{image}{_tag("figcaption", caption)}</figure>')

    def check(self, folder: Path) -> None:
        """Refuse a folder in which `write` would replace a file of the user's."""
        outputs.check_report(folder, [f"figures/{name}" for name in self._files])

    def write(self, folder: Path, results: Any, rows: Sequence[Mapping[str, Any]]) -> Path:
        """Write `report.html`, `results.json`, `results.csv` and `figures/`."""
        self.check(folder)
        (folder / "figures").mkdir(parents=True, exist_ok=True)
        for name, content in self._files.items():
            write_atomically(folder / "figures" / name, content)
        write_atomically(folder / "results.json", results_text(results))
        write_atomically(folder / "results.csv", _as_csv(rows))
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
            f'<link rel="icon" href="data:,">{_tag("title", self._title)}<style>{_STYLE}</style>'
        )
        body = "\n".join(self._parts)
        document = f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{body}</body></html>'
        write_atomically(folder / "report.html", document + "\n")
        return folder / "report.html"


def results_text(results: Any) -> str:
    return to_json(results, indent=1) + "\n"


def _tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{html.escape(text)}</{name}>"


def _as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return f"{value:.7g}" if math.isfinite(value) else ""
        # A spreadsheet would run such text as a formula.
        formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if formula else value

    content = io.StringIO()
    writer = csv.DictWriter(content, list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows({name: cell(value) for name, value in row.items()} for row in rows)
    return content.getvalue()
