"""However a run ends, its outputs must not look more complete or more recent than they are."""

import shutil
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import nrsim
from nrsim.reporting import report
from nrsim.store.run_directory import RunDirectory
from tests.results.synthetic_runs import make_run, store_estimates
from tests.studies import make_study


@pytest.fixture
def run_with_stub_workers(tmp_path, monkeypatch, cached_figures):
    """Return a function that runs a study whose workers store `stored_count` replications."""

    def run_study(requested_count, stored_count, after_storing=lambda: None):
        def store_replications(directory, _simulation, replication_counts, **_):
            shape = stored_count, len(directory.manifest.methods)
            store_estimates(directory, "s", np.random.default_rng(0).normal(size=shape))
            directory.record_replication_counts(replication_counts)
            after_storing()

        @contextmanager
        def open_stub_session(*_):
            yield SimpleNamespace(run_replications=store_replications)

        monkeypatch.setattr("nrsim.commands.run.open_session", open_stub_session)
        nrsim.run(make_study(), tmp_path, reps=requested_count)

    return run_study


def read_page(run_path):
    return (run_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("error", [KeyboardInterrupt(), nrsim.RunError("no workers")])
def test_stopped_run_writes_partial_report(run_with_stub_workers, tmp_path, error):
    run_with_stub_workers(10, 10)
    assert "partial" not in read_page(tmp_path)

    def stop_run():
        # This is the state that SIGKILL would leave.
        assert "This run is partial" in read_page(tmp_path)
        assert not [*tmp_path.glob("summary.csv"), *tmp_path.glob("figures/*")]
        raise error

    with pytest.raises(type(error)):
        run_with_stub_workers(30, 20, stop_run)
    assert "stopped; 20 of 30 replications are complete" in read_page(tmp_path)
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert (set(summary.replications), set(summary.partial)) == ({20}, {True})


def test_report_on_interruption_skips_directory_replaced_by_another_run(tmp_path):
    directory = make_run(tmp_path / "run", [[9.0], [12.0]])._directory
    with (
        pytest.raises(KeyboardInterrupt),
        ExitStack() as exit_stack,
        directory.hold_lease(),
        report.report_on_interruption(directory, exit_stack),
    ):
        shutil.rmtree(directory.path)
        make_run(directory.path, [[9.0], [12.0]])
        raise KeyboardInterrupt
    assert not (directory.path / "report.html").exists()


def test_write_partial_report_skips_large_run(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_PARTIAL_REPORT_BYTES", 100)
    directory = RunDirectory.open(make_run(tmp_path, [[9.0], [12.0]]).path)
    user_figure = tmp_path / "figures" / "bias.pdf"
    user_figure.parent.mkdir()
    user_figure.write_text("user content")
    report.invalidate_outputs(directory)
    report.write_partial_report(directory)
    assert "nrsim report" in read_page(tmp_path)
    assert user_figure.read_text() == "user content"
    assert not (tmp_path / "summary.csv").exists()
