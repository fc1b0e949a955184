"""Tell the files that we wrote from the user's, so that only ours are ever replaced.

A file is known by its content, which still holds after a folder is copied or a write is cut short.
"""

import base64
import os
import re
from collections.abc import Iterable
from pathlib import Path

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt._utils.files import is_marked, local_path
from metaopt.analysis.episodes import MAX_EPISODES

REPORT_FILES = ("report.html", "results.json", "results.csv")
_BEGINNINGS = {
    "report.html": rb'<!doctype html>\s+<html lang="en"><head><meta charset="utf-8"><meta name='
    rb'"viewport" content="width=device-width"><link rel="icon" href="data:,">',
    "results.json": rb'\{\s+"format": \d+,\s+"(experiment|scores|study|runs|task)": ',
    "results.csv": rb"task,measure,episodes,agent\b|player,gap,gap_stderr|\s*\Z",
    "gaps_by_trial.csv": rb"subject,episode,trial,row,step,horizon,status,",
    "gaps_by_episode.csv": rb"subject,episode,horizon,scored,forced,missed,",
    "gaps_by_subject.csv": rb"subject,episodes,scored,forced,missed,",
    "certificate.json": rb'\{\s+"format": \d+,\s+"experiment": ',
}
_HEAD_BYTES = 2**22


def check_request(output: str | os.PathLike[str], episodes: int | None) -> Path:
    """Refuse a bad request for a report before any work, and return the folder to write into."""
    if episodes is not None:
        checks.count(1, MAX_EPISODES, episodes=checks.whole("episodes", episodes))
    folder = local_path(output)
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, not a folder.")
    return folder


def check_report(folder: Path, others: Iterable[str] = ()) -> None:
    """Refuse a folder in which a report, with these `others` among its files, would do harm."""
    for path in folder, folder / "figures":
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is a file, where the report needs a folder.")
    for name in (*REPORT_FILES, *others):
        check_replaceable(folder / name)


def is_replaceable(path: Path) -> bool:
    return not path.exists() or (path.is_file() and _is_ours(path))


def check_replaceable(path: Path) -> None:
    if not is_replaceable(path):
        raise UsageError(
            f"This would replace {path}, which metaopt did not write. Move that file, or choose "
            "another place for the output."
        )


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if path.name in _BEGINNINGS:
        return bool(re.match(_BEGINNINGS[path.name], head))
    return is_marked(path) or _is_unmarked_figure(path, head)


def _is_unmarked_figure(path: Path, head: bytes) -> bool:
    """Run folders of formats 1 and 2 hold figures with no mark. Their neighbours vouch for them."""
    if path.name in ("summary.png", "certificate.png"):
        data = "evaluation.json" if path.name == "summary.png" else "certificate.json"
        return b"Matplotlib" in head and path.with_name(data).is_file()
    page = path.parent.parent / "report.html"
    if not (page.is_file() and _is_ours(page)):
        return False
    if path.suffix == ".png":
        return bool(head) and b"base64," + base64.b64encode(head) in page.read_bytes()
    is_shown = f'<figure id="{path.stem}">'.encode() in page.read_bytes()
    return is_shown and b"Matplotlib" in head and b"/CreationDate" not in head
