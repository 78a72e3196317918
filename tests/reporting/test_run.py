"""`Run`'s caching, stored estimates and imports."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import nrsim
from nrsim.base.errors import InputError
from nrsim.reporting.run import Run
from nrsim.store.run_directory import RunDirectory
from tests.results.synthetic_runs import (
    WARNINGS_AS_ERRORS,
    create_directory,
    draw_skewed_results,
    make_run,
    make_scenario,
    store_estimates,
)

pytestmark = WARNINGS_AS_ERRORS


def test_run_rereads_directory_only_when_it_changes(tmp_path, monkeypatch):
    scenarios = [make_scenario(name) for name in "STU"]
    directory = create_directory(tmp_path, scenarios, ["a"], batch_size=5)
    run = Run(directory)
    assert "it has no replications" in run.table()
    store_estimates(directory, "S", np.full((10, 1), 11.0))
    directory.record_replication_counts({"S": 20, "T": 20})
    calls = []
    read_estimates = RunDirectory.read_estimates

    def record_call(*arguments):
        calls.append(arguments)
        return read_estimates(*arguments)

    monkeypatch.setattr(RunDirectory, "read_estimates", record_call)
    summary = run.summary()
    assert summary.replications.tolist() == [10, 0]
    assert summary.partial.all()
    summary.loc[0, "bias"] = 99  # must not change the cached summary
    assert "partial: 10 of 40 replications" in run.table()
    assert "Scenarios not run: “U”" in run.table()
    assert run.summary().bias[0] == 1
    assert len(calls) == len(scenarios)
    for name in "ST":
        store_estimates(directory, name, np.full((20, 1), 11.0))
    assert not run.summary().partial.any()


def test_estimates_of_moved_directory_match_read_parquet(tmp_path):
    results = draw_skewed_results(np.random.default_rng(5), 20)
    original_path = make_run(tmp_path / "old", **results, batch_size=8).path
    run = nrsim.open_run(shutil.move(original_path, tmp_path / "new"))
    pd.testing.assert_frame_equal(run.estimates("S"), pd.read_parquet(run.path / "estimates"))
    with pytest.raises(InputError, match="unknown scenario 's'; did you mean 'S'"):
        run.estimates("s")


def test_save_report_updates_summary_csv_only_in_run_directory(tmp_path):
    run = make_run(tmp_path / "run", [[np.nan]] * 2)
    run.save_summary()
    store_estimates(RunDirectory.open(run.path), "S", np.full((5, 1), np.nan))
    for out, expected_count in ((tmp_path, 2), (None, 5)):
        nrsim.report(run, out)
        assert pd.read_csv(run.path / "summary.csv").replications.item() == expected_count


@pytest.mark.slow
def test_table_and_save_summary_import_no_heavy_library(tmp_path):
    make_run(tmp_path, [[1.0]])
    script = (
        "import sys; from nrsim.reporting.run import Run, RunDirectory;"
        "run = Run(RunDirectory.open(sys.argv[1])); run.table(); run.save_summary();"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    heavy_libraries = {"dask", "jinja2", "matplotlib", "numba", "scipy.stats"}
    assert "nrsim.reporting.run" in modules
    assert {*heavy_libraries, "nrsim.execution", "nrsim.survey"}.isdisjoint(modules)
