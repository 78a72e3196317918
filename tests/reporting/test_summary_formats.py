"""The summary as text, Markdown, LaTeX, CSV and JSON."""

import csv
import io
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

from nrsim.base.errors import InputError
from nrsim.base.labels import Estimand
from nrsim.reporting.summary_formats import SUMMARY_RENDERERS
from nrsim.store.run_directory import RunDirectory
from tests.results.synthetic_runs import (
    MEAN_ESTIMAND,
    PAPER_METHODS,
    UNSAFE_NAMES,
    WARNINGS_AS_ERRORS,
    make_random_run,
    make_run,
    make_scenario,
)

pytestmark = WARNINGS_AS_ERRORS


def test_text_summary_matches_worked_example(tmp_path):
    run = make_run(tmp_path, [[9.0, 12.0], [11.0, np.nan], [10.0, 14.0]], methods=["all", "raked"])
    assert run.table(brief=True).splitlines()[6:12] == [
        "Bias and RMSE",
        "         S",
        "         -------------------------------------",
        "            Rel. bias %        RRMSE %  Failed",
        "all        0.00  (5.77)    8.16 (2.04)       0",
        "raked    †30.00 (10.00)  †31.62 (9.49)       1",
    ]


def test_text_summary_fits_published_values_in_terminal_width(paper_run):
    lines = repr(paper_run).splitlines()
    assert max(map(len, lines)) <= 100
    bias_cells, rrmse_cells, _ = (line.split() for line in lines if line.startswith("rpms"))
    rows = paper_run.summary().query("method == 'rpms'")
    assert bias_cells[1::3] == [f"{value:.2f}" for value in rows.relative_bias]
    assert bias_cells[3::3] == ["-4.1", "-5.1", "-6.1"]
    assert rrmse_cells[2::3] == [f"({value:.2f})" for value in rows.rrmse_mcse]
    assert rrmse_cells[3::3] == ["14.15"] * 3
    assert rows.published_relative_bias.tolist() == [-4.1, -5.1, -6.1]


@pytest.mark.parametrize("format", [*SUMMARY_RENDERERS, "html"])
def test_every_format_names_population_and_flags_partial_run(tmp_path, format):
    run = make_run(tmp_path, [[9.0], [12.0]])

    def render_summary():
        return run._repr_html_() if format == "html" else run.table(format)

    partial_pattern = re.compile(r'run is partial|"partial": true|frame.csv,True')
    text = render_summary()
    assert "frame.csv" in text
    assert not partial_pattern.search(text)
    assert format in ("csv", "json") or "by Taylor linearization" in text
    RunDirectory.open(tmp_path).record_replication_counts({"S": 5})
    assert partial_pattern.search(render_summary())


def test_csv_and_json_round_trip_exactly(paper_run):
    expected = paper_run.summary()
    csv_frame = pd.read_csv(paper_run.save_summary(), engine="pyarrow")
    json_frame = pd.DataFrame(json.loads(paper_run.table("json"), parse_constant=pytest.fail))
    for frame in (csv_frame, json_frame):
        pd.testing.assert_frame_equal(frame.astype(expected.dtypes), expected, check_exact=True)


def test_table_with_unknown_format_suggests_nearest(paper_run):
    with pytest.raises(InputError, match="did you mean 'latex'"):
        paper_run.table("latx")


def test_text_summary_wraps_scenarios_and_truncates_estimands(tmp_path):
    estimands = [*(Estimand("y", "mean", f"d={level}") for level in range(9)), MEAN_ESTIMAND]
    sample_sizes = range(100, 3100, 100)
    scenarios = [make_scenario(f"MAR (expected_sample={n})", [1.0] * 10) for n in sample_sizes]
    run = make_random_run(tmp_path, scenarios, PAPER_METHODS, estimands, replication_count=5)
    text = run.table()
    assert max(map(len, text.splitlines())) <= 100
    assert all(f"={n})" in text for n in sample_sizes)
    assert text.splitlines()[3].startswith("Mean of y (")
    assert "Showing 1 of 10 estimands" in text
    assert run.table("markdown").count("### ") == 10


def test_text_summary_escapes_names_and_keeps_columns_aligned(unsafe_names_run):
    text = unsafe_names_run.table()
    assert all(line.isprintable() and cell_len(line) <= 100 for line in text.split("\n"))
    assert all(name in text for name in UNSAFE_NAMES[1:6])
    rows = text.split("Rel. bias %")[1].split("\n\n")[0].splitlines()[1:]
    assert len(rows) == len(UNSAFE_NAMES)
    assert len(set(map(cell_len, rows))) == 1


def test_csv_summary_escapes_formulas_and_json_does_not(unsafe_names_run):
    rows = csv.reader(io.StringIO(unsafe_names_run.table("csv")))
    cells = {cell for row in rows for cell in row}
    assert {"'=1+1", "'=A1", UNSAFE_NAMES[6]} <= cells
    assert not any(cell.startswith("=") for cell in cells)
    records = json.loads(unsafe_names_run.table("json"))
    assert {record["method"] for record in records} == set(UNSAFE_NAMES)


def test_markdown_summary_names_parse_as_literal_text(unsafe_names_run):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    page = ElementTree.fromstring(f"<div>{parser.render(unsafe_names_run.table('markdown'))}</div>")
    assert [row[0].text for row in page.find("table/tbody")][1:6] == UNSAFE_NAMES[1:6]
    assert page.find("h2").text == " ".join(UNSAFE_NAMES[:3])
    assert not {element.tag for element in page.iter()} & {"script", "em", "a", "code", "s"}


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="needs pdflatex and poppler",
)
def test_latex_summary_names_compile_as_literal_text(tmp_path, paper_run):
    names = [name for name in UNSAFE_NAMES if name.isascii()]
    scenarios = [make_scenario(name) for name in names]
    names_run = make_random_run(tmp_path / "run", scenarios, names, population=UNSAFE_NAMES[2])
    for stem, run in {"paper": paper_run, "names": names_run}.items():
        source = rf"\documentclass{{article}}\begin{{document}}{run.table('latex')}\end{{document}}"
        (tmp_path / f"{stem}.tex").write_text(source)
        command = ["pdflatex", "-halt-on-error", "-no-shell-escape", stem]
        log = subprocess.check_output(command, cwd=tmp_path, stdin=subprocess.DEVNULL, text=True)
        assert stem != "paper" or "Overfull \\hbox" not in log
    text = subprocess.check_output(["pdftotext", "-layout", "names.pdf", "-"], cwd=tmp_path)
    for expected in ("<script>", r"$x$ & $\frac$", "*b* 5% | #{", "=1+1", "[red]--"):
        assert expected in text.decode()
