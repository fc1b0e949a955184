"""Turn a column of text into numbers, labels or flags. A fault is named with its row."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from metaopt._utils.checks import UsageError

MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", ".", "[]"])
TRUTH = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
OUTCOMES = TRUTH | {
    **dict.fromkeys(["win", "won", "reward", "rewarded", "success"], 1),
    **dict.fromkeys(["loss", "lose", "lost", "no reward", "unrewarded", "failure"], 0),
}
_COMMA_NUMBER = re.compile(r"[+-]?\d*,\d+(e[+-]?\d+)?")


def clean(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def folded(text: str) -> str:
    """Lower case, with typographic digits and minus signs made ordinary."""
    text = text if text.isascii() else unicodedata.normalize("NFKC", text).replace("−", "-")
    return text.casefold()


def label(text: str) -> str:
    """One spelling for labels that mean the same, such as `Left` and `left`, or `1.0` and `1`."""
    text = folded(text)
    if re.fullmatch(r"[+-]?\d{1,15}([.,]\d+)?(e[+-]?\d{1,2})?", text):
        number = float(text.replace(",", "."))
        return str(int(number)) if number.is_integer() else str(number)
    return text


def map_distinct(column: pd.Series, function: Callable[[str], Any]) -> pd.Series:
    """Call `function` once for each distinct text."""
    codes, texts = pd.factorize(column)
    values = np.array([function(text) for text in texts], object)
    return pd.Series(values[codes], column.index, dtype=object, name=column.name)


def refuse_first(column: pd.Series, wrong: Any, rule: str) -> None:
    if np.any(wrong):
        row, others = column.index[np.argmax(wrong)], np.sum(wrong) - 1
        holds = f"holds {column[row][:60]!r}" if column[row] else "is empty"
        more = f", with {others:,} more like it" if others else ""
        raise UsageError(f"In row {row}, the column {column.name!r} {holds}{more}. {rule}")


def numbers(
    column: pd.Series,
    rule: str,
    words: Mapping[str, int],
    separator: str | None,
    given_mark: str | None,
) -> tuple[np.ndarray, str]:
    """Finite numbers, with NaN where one is missing, and their decimal mark."""
    codes, distinct = pd.factorize(column)
    texts = pd.Series([folded(text) for text in distinct], dtype=object)
    mark = given_mark or _decimal_mark(column, codes, texts, separator)
    if given_mark:  # The other one then separates thousands.
        other = "." if mark == "," else ","
        grouped = texts.str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{other}]\d{{3}})+([{mark}]\d*)?")
        texts = texts.mask(grouped, texts.str.replace(other, ""))
    if mark == ",":
        refuse_first(column, _has_point(texts)[codes], "But commas mark the decimals.")
        texts = texts.str.replace(",", ".")
    values = pd.to_numeric(texts, errors="coerce").astype(float)
    values = values.fillna(texts[values.isna()].map(words).astype(float)).to_numpy()
    refuse_first(column, (~np.isfinite(values) & ~texts.isin(MISSING).to_numpy())[codes], rule)
    return values[codes], mark


def _decimal_mark(
    column: pd.Series, codes: np.ndarray, texts: pd.Series, separator: str | None
) -> str:
    has_comma = np.array(["," in text and bool(_COMMA_NUMBER.fullmatch(text)) for text in texts])
    has_point = _has_point(texts)
    advice = "Name the decimal mark with --decimal=. or --decimal=,"
    if has_comma.any() and has_point.any():
        rarer = min(has_comma[codes], has_point[codes], key=np.sum)
        refuse_first(column, rarer, f"The column mixes commas and points in its numbers. {advice}")
    mark, marked = (",", has_comma) if has_comma.any() else (".", has_point)
    if mark != ("," if separator == ";" else ".") and _could_group_thousands(texts[marked], mark):
        refuse_first(
            column, marked[codes], f"That {mark!r} may mark decimals or thousands. {advice}"
        )
    return mark


def _has_point(texts: pd.Series) -> np.ndarray:
    return np.array(["." in text[:-1] for text in texts])


def _could_group_thousands(texts: pd.Series, mark: str) -> bool:
    pattern = re.compile(rf"[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}")
    return all(pattern.fullmatch(text) for text in texts)
