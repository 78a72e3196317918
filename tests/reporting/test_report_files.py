"""Saving a report must never replace a file that nrsim did not write."""

import os
import re
from base64 import b64encode

import pytest

import nrsim
from nrsim.base.errors import InputError
from nrsim.reporting.report_files import FIGURE_CREATOR
from tests.results.synthetic_runs import WARNINGS_AS_ERRORS, make_run, read_summary

LATIN_1_NAME = os.fsdecode(b"caf\xe9")


@pytest.fixture
def run(tmp_path, cached_figures):
    return make_run(tmp_path / "run", [[9.0], [12.0]])


def snapshot_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_save_is_refused(run, out, message):
    snapshot = snapshot_files(run.path.parent)
    with pytest.raises(InputError, match=f"{message}.*; choose another name with `out`"):
        run.save_report(out)
    assert snapshot_files(run.path.parent) == snapshot


@pytest.mark.slow
@WARNINGS_AS_ERRORS
def test_save_report_elsewhere_is_reproducible_and_keeps_other_files(tmp_path):
    run = make_run(tmp_path / "run", [[9.0], [12.0]])
    user_figure = tmp_path / "figures" / "bias.pdf"
    user_figure.parent.mkdir()
    user_figure.write_text("user content")
    first_page = run.save_report(tmp_path).read_bytes()
    assert run.save_report(tmp_path / "report.html").read_bytes() == first_page
    assert user_figure.read_text() == "user content"
    assert user_figure.with_name("report-bias.pdf").exists()
    assert not (run.path / "figures").exists()
    with pytest.raises(InputError, match=r"should end in \.html"):
        run.save_report(run.path / "run.json")


@pytest.mark.parametrize(
    ("user_path", "out"),
    [
        ("notes.html", "notes.html"),
        ("report.html", "."),
        ("figures/notes-weights.pdf", "notes.html"),
        ("figures/report-bias.svg", "."),
        ("figures", "notes.html"),
    ],
)
def test_save_report_refuses_to_replace_user_file(run, tmp_path, user_path, out):
    (tmp_path / user_path).parent.mkdir(exist_ok=True)
    (tmp_path / user_path).write_text("<!doctype html> user content")
    assert_save_is_refused(run, tmp_path / out, f"{user_path} .*is not a")


def test_save_report_refuses_to_replace_plot_saved_by_user(run, tmp_path):
    run.save_report(tmp_path / "a.html")
    run.plot_bias().savefig(tmp_path / "figures" / "a-bias.pdf")
    assert_save_is_refused(run, tmp_path / "a.html", "a-bias.pdf exists")


@pytest.mark.parametrize("link_target", ["run/report.html", "run/run.json", "missing"])
def test_save_report_neither_follows_nor_replaces_symlink(run, tmp_path, link_target):
    run.save_report()
    (link := tmp_path / "report.html").symlink_to(tmp_path / link_target)
    assert_save_is_refused(run, link, "is not a report")
    assert link.is_symlink()


def test_save_report_checks_symlinked_figure_directory(run, tmp_path):
    (run.path / "figures").symlink_to(tmp_path)
    (tmp_path / "bias.pdf").write_text("user content")
    assert_save_is_refused(run, None, "bias.pdf exists")


def test_save_report_refuses_to_replace_report_of_another_run(run, tmp_path):
    other_run = make_run(tmp_path / "other", [[1.0]])
    other_run.save_report()
    assert_save_is_refused(run, other_run.path, "another run's report")


def test_save_report_replaces_orphaned_figures_and_truncated_page(run, tmp_path):
    run.save_report(tmp_path / "a.html").unlink()
    assert run.save_report(tmp_path / "a.html").exists()
    (run.path / "report.html").write_text("trunca")
    assert run.save_report(run.path).stat().st_size > 10_000


def test_save_report_replaces_version_0_1_figures_without_creator(run, tmp_path):
    page_path = run.save_report(tmp_path / "a.html")
    expected = snapshot_files(tmp_path)
    for path in tmp_path.glob("figures/*"):
        old_content = expected[path].replace(FIGURE_CREATOR.encode(), b"Matplotlib v3.10")
        path.write_bytes(old_content)
        page = page_path.read_bytes()
        page_path.write_bytes(page.replace(b64encode(expected[path]), b64encode(old_content)))
    run.save_report(page_path)
    assert snapshot_files(tmp_path) == expected


def test_save_report_expands_tilde(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert nrsim.report(run, "~/a.html") == tmp_path / "a.html"
    assert run.save_report("~") == tmp_path / "report.html"


def test_outputs_escape_names_that_are_not_utf_8(tmp_path, monkeypatch):
    run = make_run(tmp_path / "run", [[9.0], [12.0]])
    summary = read_summary(run)
    summary.manifest.title = summary.manifest.population = LATIN_1_NAME
    summary.manifest.study["title"] = LATIN_1_NAME
    monkeypatch.setattr(run, "_load_summary", lambda: summary)
    page = run.save_report(tmp_path / LATIN_1_NAME / f"{LATIN_1_NAME}.html").read_text("utf-8")
    tables = [run.table(format) for format in ("table", "csv", "json", "markdown", "latex")]
    for text in (page, run._repr_html_(), run.save_summary().read_text("utf-8"), *tables):
        assert re.search(rb"caf\\.*udce9", text.encode())
