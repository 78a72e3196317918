"""Render a run's summary as plain text, Markdown, LaTeX, CSV or JSON."""

import json
import math
import textwrap
from collections.abc import Callable
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from rich.cells import cell_len

from nrsim.base.text import sanitize_label
from nrsim.io.atomic import write_atomically
from nrsim.io.spreadsheet import escape_formulas
from nrsim.reporting.selection import select_for_tables
from nrsim.reporting.summary_tables import (
    SummaryTableBuilder,
    format_published_note,
    list_footnotes,
    list_marker_notes,
)
from nrsim.reporting.table import (
    TERMINAL_WIDTH,
    DisplayTable,
    escape_latex,
    escape_markdown,
    render_latex_tables,
    render_markdown_table,
    render_text_table,
)
from nrsim.reporting.weight_warnings import list_run_weight_warnings
from nrsim.results.summary import RunSummary

# The number of (scenario, estimand) pairs that a terminal or a notebook displays.
MAX_TERMINAL_PAIRS = 120
# LaTeX fails with "Too many unprocessed floats" unless they are flushed with \clearpage.
_MAX_PENDING_LATEX_FLOATS = 12


class SummaryDocument(NamedTuple):
    """The format-independent content of a printed summary.

    Attributes:
        title: The study's title.
        header_lines: The population and replication count, followed by any caveats.
        sections: A title and tables for each estimand.
        notes: Footnotes and warnings.
    """

    title: str
    header_lines: list[str]
    sections: list[tuple[str, list[DisplayTable]]]
    notes: list[str]


def build_summary_document(
    summary: RunSummary, brief: bool, max_pairs: int | None = None
) -> SummaryDocument:
    """Tabulate up to `max_pairs` (scenario, estimand) pairs; `brief` omits domains and coverage."""
    selection = select_for_tables(summary, max_pairs)
    include_intervals = not brief and bool(summary.measures["intervals"].any())
    if brief:
        estimands = summary.manifest.targets
        overall_indices = [i for i in selection.estimand_indices if estimands[i].domain == "all"]
        selection = selection._replace(estimand_indices=overall_indices)
    sections = []
    for estimand_index in selection.estimand_indices:
        builder = SummaryTableBuilder(summary, selection.scenario_indices, estimand_index)
        tables = builder.build_accuracy_tables()
        if include_intervals:
            tables += builder.build_interval_tables()
        sections.append((builder.title, tables))
    notes = []
    if published_note := format_published_note(summary):
        notes.append(published_note)
    notes += list_footnotes(summary, include_intervals)
    notes += list_marker_notes(summary, selection.scenario_indices)
    if omissions := selection.describe_omissions(summary):
        notes.append(f"{omissions} The csv and json formats include all of them.")
    notes += list_run_weight_warnings(summary)
    return SummaryDocument(
        title=sanitize_label(summary.manifest.title, 200),
        header_lines=[summary.describe_source(), *summary.list_caveats()],
        sections=sections,
        notes=notes,
    )


def render_text_summary(summary: RunSummary, brief: bool) -> str:
    """Render up to `MAX_TERMINAL_PAIRS` pairs as plain text, within the terminal's width."""
    document = build_summary_document(summary, brief, MAX_TERMINAL_PAIRS)

    def wrap_lines(*lines: str) -> str:
        return "\n".join(textwrap.fill(line, TERMINAL_WIDTH) for line in lines)

    blocks = [wrap_lines(document.title, *document.header_lines)]
    for title, tables in document.sections:
        underline = "=" * min(cell_len(title), TERMINAL_WIDTH)
        blocks += [wrap_lines(title, underline), *map(render_text_table, tables)]
    return "\n\n".join([*blocks, wrap_lines(*document.notes)]) + "\n"


def render_markdown_summary(summary: RunSummary, brief: bool) -> str:
    """Render every scenario and estimand as Markdown, with a section for each estimand."""
    document = build_summary_document(summary, brief)
    blocks = [f"## {escape_markdown(document.title)}", *map(escape_markdown, document.header_lines)]
    for title, tables in document.sections:
        blocks += [f"### {escape_markdown(title)}", *map(render_markdown_table, tables)]
    return "\n\n".join([*blocks, escape_markdown(" ".join(document.notes))]) + "\n"


def render_latex_summary(summary: RunSummary, brief: bool) -> str:
    """Render LaTeX floats. Each repeats the population and the notes, so it can be used alone."""
    document = build_summary_document(summary, brief)
    header = " ".join(document.header_lines)
    common_notes = list_marker_notes(summary, range(len(summary.scenarios)))
    common_notes += list_run_weight_warnings(summary)
    if published_note := format_published_note(summary):
        common_notes.append(published_note)
    accuracy_notes = " ".join(list_footnotes(summary, include_intervals=False) + common_notes)
    interval_notes = " ".join(list_footnotes(summary, include_intervals=True) + common_notes)
    floats: list[str] = []
    for title, tables in document.sections:
        for table in tables:
            notes = interval_notes if table.title.endswith("intervals") else accuracy_notes
            floats += render_latex_tables(table, f"{title}. {table.title}. {header}", notes)
    batches = batched(floats, _MAX_PENDING_LATEX_FLOATS, strict=False)
    return ("\n\\clearpage\n".join(map("\n\n".join, batches)) or escape_latex(header)) + "\n"


def render_csv_summary(summary: RunSummary, _brief: bool = False) -> str:
    """Render every column in full precision, escaping text that a spreadsheet would evaluate."""
    return escape_formulas(summary.to_frame()).to_csv(index=False, lineterminator="\n")


def render_json_summary(summary: RunSummary, _brief: bool = False) -> str:
    """Render a JSON array with one row per line, and null for a number that is not finite.

    `DataFrame.to_json` is not used, because it rounds to at most 15 decimals.
    """
    rows = (
        {
            column: None if isinstance(value, float) and not math.isfinite(value) else value
            for column, value in row.items()
        }
        for row in summary.to_frame().to_dict("records")
    )
    return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"


def write_summary_csv(summary: RunSummary, run_path: Path) -> None:
    """Atomically replace summary.csv in the run directory `run_path`."""
    with write_atomically(run_path / "summary.csv") as temporary_path:
        temporary_path.write_text(render_csv_summary(summary), encoding="utf-8", newline="")


SUMMARY_RENDERERS: dict[str, Callable[[RunSummary, bool], str]] = {
    "table": render_text_summary,
    "csv": render_csv_summary,
    "json": render_json_summary,
    "markdown": render_markdown_summary,
    "latex": render_latex_summary,
}
