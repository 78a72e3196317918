"""Escaping of text that a spreadsheet would evaluate as a formula (CSV injection)."""

import re

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_FORMULA_PREFIX = re.compile(r"[\t\r]|\s*[=+\-@]")
_SIGNED_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def escape_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of `frame` with an apostrophe before every formula-like cell or label."""
    escaped = frame.copy()
    for index, (_, column) in enumerate(frame.items()):
        if column.dtype.kind in "OU" and any(map(_is_formula, column.dropna().unique())):
            escaped.isetitem(index, column.astype(object).map(_escape_cell).to_numpy())
    escaped = escaped.rename(columns=_escape_cell)
    escaped = escaped.rename_axis(index=_escape_cell, columns=_escape_cell)
    if isinstance(escaped.index, pd.RangeIndex):
        return escaped
    return escaped.rename(index=_escape_cell)


def escape_formula_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the text array `cells` with an apostrophe before every formula-like value."""
    # For speed, test in Python only the distinct values that start with no letter or digit.
    candidates = cells.filter(pc.match_substring_regex(cells, r"^[^\pL\pN]"))
    formulas = pa.array(filter(_is_formula, pc.unique(candidates).to_pylist()), cells.type)
    prefixed = pc.utf8_replace_slice(cells, 0, 0, "'")
    return pc.if_else(pc.is_in(cells, formulas), prefixed, cells)


def _is_formula(cell: object) -> bool:
    return (
        isinstance(cell, str)
        and bool(_FORMULA_PREFIX.match(cell))
        and not _SIGNED_NUMBER.fullmatch(cell)
    )


def _escape_cell(cell: object) -> object:
    return f"'{cell}" if _is_formula(cell) else cell
