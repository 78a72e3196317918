"""A format-independent table of formatted text, and its plain-text, Markdown and LaTeX renderers.

templates/tables.html renders the same table as HTML. pandas's renderers are not used: they neither
wrap text cells nor keep a group of columns together when splitting a wide table, Markdown needs
another dependency, and `nrsim status` starts without importing pandas.
"""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len, chop_cells

# Widths and gaps are in terminal columns.
TERMINAL_WIDTH = 100
COLUMN_GAP = 2
GROUP_GAP = 4
_MARKDOWN_WIDTH = 120
_LATEX_WIDTH = 96  # about the text width of the article class, at \footnotesize
_MIN_TEXT_COLUMN_WIDTH = 8
_MAX_GROUP_HEADING_WIDTH = 20  # a longer heading wraps instead of widening its group

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|$&~#@]|:(?=\S)|(?<=www)\.")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # Braces prevent ligatures, and stop `\\` from reading these as its options.
    | {character: f"{{{character}}}" for character in "[]*-`'"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
    }
)


class TableCell(NamedTuple):
    """One line of printable text, and optionally its formatted MCSE, such as "(0.12)"."""

    value: str
    mcse: str = ""


class TableColumn:
    """A heading and its cells.

    Attributes:
        is_text: Text is left-aligned and may wrap. Numbers are right-aligned and never wrap.
        padded_cells: Each cell as one string, with MCSEs padded so that decimal points align.
        width: The width of the widest cell or heading line.
    """

    def __init__(self, heading: str, cells: list[TableCell], is_text: bool = False) -> None:
        self.heading = heading
        self.cells = cells
        self.is_text = is_text
        mcse_width = max((len(cell.mcse) for cell in cells), default=0)
        self.padded_cells = [
            f"{value} {mcse:>{mcse_width}}" if mcse_width else value for value, mcse in cells
        ]
        measure_width = cell_len if is_text else len
        self.width = max(map(measure_width, [*heading.split("\n"), *self.padded_cells]))


class ColumnGroup(NamedTuple):
    """Adjacent columns under one spanning heading, such as a scenario's name."""

    heading: str
    columns: list[TableColumn]

    @property
    def width(self) -> int:
        heading_width = min(cell_len(self.heading), _MAX_GROUP_HEADING_WIDTH)
        return max(_compute_total_width(self.columns), heading_width)


class DisplayTable(NamedTuple):
    """A table to be rendered.

    Attributes:
        columns: The leading, ungrouped columns. If there are `groups`, these are the row labels.
        groups: The column groups that follow them.
        title: The caption, if any.
    """

    columns: list[TableColumn]
    groups: tuple[ColumnGroup, ...] = ()
    title: str = ""

    @property
    def all_columns(self) -> list[TableColumn]:
        return [*self.columns, *(column for group in self.groups for column in group.columns)]

    def split_to_width(self, max_width: int) -> list[DisplayTable]:
        """Divide the groups among tables of about `max_width`, each with the row labels."""
        subtable_groups: list[list[ColumnGroup]] = [[]]
        available_width = remaining_width = max_width - _compute_total_width(self.columns)
        for group in self.groups:
            if subtable_groups[-1] and GROUP_GAP + group.width > remaining_width:
                subtable_groups.append([])
                remaining_width = available_width
            subtable_groups[-1].append(group)
            remaining_width -= GROUP_GAP + group.width
        return [self._replace(groups=tuple(groups)) for groups in subtable_groups]


def render_text_table(table: DisplayTable) -> str:
    """Render `table` as plain text within `TERMINAL_WIDTH`.

    rich's tables are not used, because they cannot group columns and are much slower.
    """
    if table.groups:  # omit the heading of the row labels, to save width
        label_columns = [TableColumn("", column.cells, column.is_text) for column in table.columns]
        table = table._replace(columns=label_columns)
    text = "\n\n".join(
        "\n".join(_iter_text_lines(subtable)) for subtable in table.split_to_width(TERMINAL_WIDTH)
    )
    return f"{table.title}\n{text}" if table.title else text


def render_markdown_table(table: DisplayTable) -> str:
    """Render `table` as pipe tables, with each group's heading prefixed to its columns'."""
    blocks = [f"**{escape_markdown(table.title).strip()}**"]
    for subtable in table.split_to_width(_MARKDOWN_WIDTH):
        headings = [column.heading for column in subtable.columns]
        for group in subtable.groups:
            prefix = escape_markdown(group.heading)
            headings += [f"{prefix}: {column.heading}" for column in group.columns]
        alignments = [":--" if column.is_text else "--:" for column in subtable.all_columns]
        rows = [headings, alignments, *_iter_escaped_rows(subtable, escape_markdown, str)]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(blocks)


def render_latex_tables(table: DisplayTable, caption: str, notes: str) -> Iterator[str]:
    """Yield `table` as LaTeX floats that need no package, each with `caption` and `notes`."""
    for subtable in table.split_to_width(_LATEX_WIDTH):
        columns = subtable.all_columns
        alignments = "".join("l" if column.is_text else "r" for column in columns)
        lines = [
            r"\begin{table}[htbp]\centering\footnotesize\setlength{\tabcolsep}{3pt}",
            r"\renewcommand{\arraystretch}{1.2}",
            rf"\caption{{{escape_latex(caption)}}}\medskip",
            rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}\hline",
        ]
        for group in subtable.groups:
            heading = r" \\ ".join(map(escape_latex, wrap_text(group.heading, group.width)))
            stacked_heading = rf"\shortstack{{\strut {heading}}}"
            lines.append(rf" & \multicolumn{{{len(group.columns)}}}{{c}}{{{stacked_heading}}}")
        headings = " & ".join(escape_latex(column.heading) for column in columns)
        lines += [r"\\", headings + r" \\ \hline"]
        for row in _iter_escaped_rows(subtable, escape_latex, _escape_latex_number):
            lines.append(" & ".join(row) + r" \\")
        lines += [r"\hline\end{tabular}", rf"\par\medskip {escape_latex(notes)}", r"\end{table}"]
        yield "\n".join(lines)


def escape_markdown(text: str) -> str:
    """Escape what Markdown would read as markup, HTML, math or an automatic link."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)


def escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def wrap_text(text: str, width: int) -> list[str]:
    """Wrap `text` into lines of at most `width` terminal columns; a CJK character takes two."""
    if cell_len(text) <= width:
        return [text]
    lines = textwrap.wrap(text, width)
    return [segment for line in lines for segment in chop_cells(line, width)] or [""]


def _escape_latex_number(number: str) -> str:
    return number.replace("-", "$-$")


def _iter_escaped_rows(
    table: DisplayTable, escape_text: Callable[[str], str], escape_number: Callable[[str], str]
) -> Iterator[tuple[str, ...]]:
    """Yield the body rows, with each cell escaped according to its column's type."""
    columns = []
    for column in table.all_columns:
        escape = escape_text if column.is_text else escape_number
        columns.append([escape(" ".join(cell).rstrip()) for cell in column.cells])
    return zip(*columns, strict=True)


def _compute_total_width(columns: list[TableColumn]) -> int:
    return sum(column.width + COLUMN_GAP for column in columns) - COLUMN_GAP


def _iter_text_lines(table: DisplayTable) -> Iterator[str]:
    """Yield the plain-text lines of a table whose groups already fit the terminal."""
    columns = table.all_columns
    widths = _fit_column_widths(table.columns)
    ungrouped_width = sum(widths) + COLUMN_GAP * (len(widths) - 1)
    for group in table.groups:
        # A group's first column absorbs the wider gap, and any extra width for the heading.
        later_widths = [column.width for column in group.columns[1:]]
        first_width = group.width + GROUP_GAP - COLUMN_GAP * len(group.columns) - sum(later_widths)
        widths += [first_width, *later_widths]
    if table.groups:
        group_widths = [ungrouped_width, *(group.width for group in table.groups)]
        group_headings = [
            [*wrap_text(group.heading, group.width), "-" * group.width] for group in table.groups
        ]
        yield from _iter_row_lines(
            _align_bottom([[], *group_headings]),
            group_widths,
            [True] * len(group_widths),
            GROUP_GAP,
        )
    is_left_aligned = [column.is_text for column in columns]
    headings = _align_bottom([column.heading.split("\n") for column in columns])
    yield from _iter_row_lines(headings, widths, is_left_aligned)
    if not table.groups:
        yield "─" * ungrouped_width
    wrapped_columns = (
        [wrap_text(text, width) if width < column.width else [text] for text in column.padded_cells]
        for column, width in zip(columns, widths, strict=True)
    )
    for row in zip(*wrapped_columns, strict=True):
        yield from _iter_row_lines(row, widths, is_left_aligned)


def _fit_column_widths(columns: list[TableColumn]) -> list[int]:
    """Return the widths of `columns`, narrowing the widest text columns to fit the terminal."""
    widths = [column.width for column in columns]
    if text_indices := [index for index, column in enumerate(columns) if column.is_text]:
        for _ in range(_compute_total_width(columns) - TERMINAL_WIDTH):
            widest_index = max(text_indices, key=widths.__getitem__)
            if widths[widest_index] > _MIN_TEXT_COLUMN_WIDTH:
                widths[widest_index] -= 1
    return widths


def _align_bottom(headings: list[list[str]]) -> list[list[str]]:
    """Pad multi-line `headings` at the top, to the same number of lines."""
    line_count = max(map(len, headings))
    return [[""] * (line_count - len(lines)) + lines for lines in headings]


def _iter_row_lines(
    cells: Sequence[list[str]],
    widths: list[int],
    is_left_aligned: list[bool],
    gap: int = COLUMN_GAP,
) -> Iterator[str]:
    """Yield the lines of one row, whose `cells` are each a list of lines."""
    for texts in zip_longest(*cells, fillvalue=""):
        padded_texts = (
            text + " " * (width - cell_len(text)) if is_left else text.rjust(width)
            for text, width, is_left in zip(texts, widths, is_left_aligned, strict=True)
        )
        yield (" " * gap).join(padded_texts).rstrip()
