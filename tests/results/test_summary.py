"""The run summary: its columns, partial runs, failure counts and memory use."""

import tracemalloc

import numpy as np
import pytest
from scipy import stats

from nrsim.reporting.run import Run
from nrsim.results import blocks
from nrsim.results.summary import FailureCount, compute_max_bias_mcse
from nrsim.store.run_directory import RunDirectory
from tests.results.synthetic_runs import (
    WARNINGS_AS_ERRORS,
    create_directory,
    draw_skewed_results,
    make_run,
    make_scenario,
    read_summary,
    store_estimates,
)

pytestmark = WARNINGS_AS_ERRORS


def test_summary_is_bit_identical_for_any_batch_size(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 100)
    results = draw_skewed_results(np.random.default_rng(3), 60)
    expected, *others = (
        make_run(tmp_path / str(size), **results, batch_size=size).table("csv")
        for size in (1, 7, 99)
    )
    assert others == [expected, expected]


def test_summary_starts_with_documented_columns(tmp_path):
    assert list(make_run(tmp_path, [[9.0], [12.0]]).summary())[:12] == [
        *("scenario", "method", "outcome", "estimand", "domain", "replications", "failed", "truth"),
        *("relative_bias", "relative_bias_mcse", "rrmse", "rrmse_mcse"),
    ]


def test_summary_prefixes_swept_parameters_that_collide_with_columns(tmp_path):
    points = [
        make_scenario(f"P{n}", family="P", rate=n / 10, bias=n, sweep_bias=-n, method=7)
        for n in (1, 2)
    ]
    directory = create_directory(tmp_path, [*points, make_scenario("fixed")], ["a"])
    for name in directory.scenario_names:
        store_estimates(directory, name, np.array([[13.0]]))
    summary = Run(directory).summary()
    assert list(summary)[5:9] == ["rate", "sweep_sweep_bias", "sweep_bias", "sweep_method"]
    assert summary.iloc[1, 5:9].tolist() == [0.2, 2, -2, 7]
    assert summary.iloc[2, 5:9].isna().all()
    assert summary.bias.tolist() == [3, 3, 3]


def test_summary_with_missing_or_damaged_partition_is_partial(tmp_path):
    run = make_run(tmp_path, np.arange(20.0)[:, None], batch_size=5)
    assert not run.summary().partial[0]
    paths = sorted(tmp_path.glob("estimates/*/*.parquet"))
    paths[0].unlink()
    RunDirectory.open(tmp_path).record_replication_counts({"S": 10})
    assert "partial: 5 of 10 replications are complete." in run.table()
    paths[1].write_bytes(paths[1].read_bytes()[:100])
    row = run.summary().iloc[0]
    assert (row.replications, row.bias, row.damaged_files) == (10, 4.5, 1)
    assert "1 damaged file skipped" in run.table()


def test_compute_max_bias_mcse_matches_scipy(tmp_path):
    estimates = np.random.default_rng(6).normal(size=(50, 3, 3)) * [1, 2, 50]
    estimates[:, 2] = np.nan
    run = make_run(tmp_path, estimates, [10.0, -5.0, 0.0], batch_size=8)
    directory = RunDirectory.open(run.path)
    expected = (100 * stats.sem(estimates[:30, :2, :2]) / [10, 5]).max()
    assert compute_max_bias_mcse(directory, "S", 30) == pytest.approx(expected)
    assert compute_max_bias_mcse(directory, "S", 1) == np.inf


@pytest.mark.slow
def test_summary_memory_is_independent_of_replication_count(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 5000)
    peak_bytes = []
    for count in (5_000, 50_000):
        run = make_run(tmp_path / str(count), np.ones((count, 5)), batch_size=2500)
        tracemalloc.start()
        run.summary()
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.5 * peak_bytes[0]


def test_failure_accumulator_groups_messages_beyond_limit(tmp_path):
    estimates = np.full((30, 2, 2), 10.0)
    estimates[5:, 1] = np.nan
    messages = np.array([["", "empty" if i < 20 else f"diverged at {i}"] for i in range(30)])
    run = make_run(tmp_path, estimates, [10.0, 10.0], columns={"error": messages})
    assert read_summary(run).failures[0].by_method == [
        {},
        {
            "empty": FailureCount(first_replication=5, replication_count=15),
            "diverged at 20": FailureCount(20, 1),
            "diverged at 21": FailureCount(21, 1),
            "other errors": FailureCount(22, 8),
        },
    ]
