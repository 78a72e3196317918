"""A run directory of each format, as it was written, must open in every later release.

format-1          written by 0.1.0
format-2          written between 0.1.0 and 0.2.0, before partitions had their later columns
format-2-release  written by 0.2.0 (commit 8bfbab1) from format-2-release.toml. It has bootstrap
                  and jackknife errors, and enough replications to use control variates.
format-2-from-sample
                  written by 0.2.0, for a study that learns from a sample. Its verdict was "switch".
format-3          three replications of the same study
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import nrsim
from nrsim.base.errors import InputError
from nrsim.simulation.estimate_schema import (
    CONTROL_VARIATE_COLUMNS,
    ESTIMATE_SCHEMA,
    KEY_COLUMNS,
)
from nrsim.store.manifest import FORMAT_VERSION, read_manifest
from tests.store.toy import (
    describe_toy_study,
    initialize_toy_run,
    read_stored_estimates,
    snapshot_files,
)

DATA_DIRECTORY = Path(__file__).parent
ROW_COUNTS = {
    "format-1": 36,
    "format-2": 36,
    "format-2-release": 540,
    "format-2-from-sample": 120,
    "format-3": 54,
}
SCENARIO = "s (expected_sample=40)"


@pytest.fixture
def copy_run(tmp_path):
    return lambda name: shutil.copytree(DATA_DIRECTORY / name, tmp_path / name)


def read_original_summary(run_path):
    """Read the summary.csv that was written with the run, in today's columns."""
    summary = pd.read_csv(run_path / "summary.csv")
    for name in summary.filter(like="coverage_mcse"):  # that of 100% coverage was written as 0
        minimum = 100 / summary[name.replace("coverage_mcse", "intervals")]
        summary[name] = summary[name].mask(summary[name] == 0, minimum)
    if "replicate_coverage" in summary:
        return summary.drop(columns=summary.filter(regex="^bootstrap_").columns)
    return summary.rename(columns=lambda name: name.replace("bootstrap_", "replicate_"))


def test_every_format_has_stored_directory():
    versions = {read_manifest(DATA_DIRECTORY / name).format_version for name in ROW_COUNTS}
    assert versions == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("name", ROW_COUNTS)
def test_stored_run_reproduces_its_summary(copy_run, name):
    run_path = copy_run(name)
    expected = read_original_summary(run_path)
    run = nrsim.open_run(run_path)
    assert_frame_equal(run.summary()[expected.columns], expected, check_dtype=False)
    estimates = run.estimates()
    assert len(estimates) == ROW_COUNTS[name]
    assert list(estimates) == ESTIMATE_SCHEMA.names
    assert nrsim.status(run).finished


@pytest.mark.parametrize(
    "name",
    ["format-1", *(pytest.param(name, marks=pytest.mark.slow) for name in list(ROW_COUNTS)[1:])],
)
def test_stored_run_produces_report(copy_run, name):
    assert nrsim.report(copy_run(name)).stat().st_size > 10_000


@pytest.mark.parametrize("name", ["format-2", "format-2-release", "format-3"])
def test_stored_run_replays(copy_run, name):
    assert len(nrsim.replay(copy_run(name), SCENARIO).sample) > 0


@pytest.mark.parametrize("name", ["format-2-release", "format-3"])
def test_manifest_round_trip_preserves_run_json(name):
    run_path = DATA_DIRECTORY / name
    stored_record = json.loads((run_path / "run.json").read_bytes())
    assert json.loads(read_manifest(run_path).to_json_bytes()) == stored_record


def test_format_2_run_from_a_sample_is_untested_and_advises_rerun(copy_run):
    verdict = nrsim.open_run(copy_run("format-2-from-sample")).verdict()
    assert (verdict.choice, verdict.rival, verdict.gain) == ("untested", None, None)
    assert "Run the study again into a new directory" in verdict.headline


def test_format_1_bootstrap_errors_are_read_as_replicate_errors_without_writing(copy_run):
    run_path = copy_run("format-1")
    snapshot = snapshot_files(run_path)
    run = nrsim.open_run(run_path)
    estimates = run.estimates().sort_values(list(KEY_COLUMNS), ignore_index=True)
    bootstrap_errors = read_stored_estimates(run_path)["bootstrap_standard_error"]
    assert estimates["replicate_standard_error"].equals(bootstrap_errors)
    assert estimates["replicate_degrees_of_freedom"].count() == 18
    assert run.summary().filter(like="_share").isna().to_numpy().all()
    table = run.table()
    assert "95% bootstrap intervals" in table
    assert "propensities as known" in table
    assert snapshot_files(run_path) == snapshot


def test_format_1_run_cannot_be_resumed_and_is_unchanged(copy_run):
    run_path = copy_run("format-1")
    snapshot = snapshot_files(run_path)
    with pytest.raises(InputError, match=r"written by nrsim 0\.1\.0, and cannot be resumed"):
        initialize_toy_run(run_path, describe_toy_study(), allow_new_versions=True)
    assert snapshot_files(run_path) == snapshot


def test_format_1_run_cannot_be_replayed(copy_run):
    with pytest.raises(InputError, match=r"0\.1\.0"):
        nrsim.replay(copy_run("format-1"), SCENARIO)


def test_format_2_run_resumes_and_pandas_reads_mixed_partitions(copy_run, tmp_path):
    run_path = copy_run("format-2-release")
    pd.read_parquet(run_path / "population.parquet").to_csv(tmp_path / "frame.csv", index=False)
    study_path = shutil.copy(DATA_DIRECTORY / "format-2-release.toml", tmp_path)
    original = read_stored_estimates(run_path).drop(columns="bootstrap_standard_error")
    assert original[CONTROL_VARIATE_COLUMNS[0]].notna().all()

    options = {"reps": 41, "workers": 0, "allow_new_versions": True, "progress": False}
    run = nrsim.run(study_path, run_path, **options)
    assert read_manifest(run_path).format_version == FORMAT_VERSION
    # Each scenario has an untouched partition, an extended one and a new one.
    partition_paths = sorted(run_path.glob("estimates/000-*/*.parquet"))
    has_old_column = [
        "bootstrap_standard_error" in pq.read_schema(path).names for path in partition_paths
    ]
    assert has_old_column == [True, False, False]

    resumed = read_stored_estimates(run_path).drop(columns="bootstrap_standard_error")
    assert len(resumed) == 41 * 18
    kept = resumed[resumed["replicate"] < 30].reset_index(drop=True)
    assert_frame_equal(kept, original, check_exact=True)
    assert_frame_equal(run.estimates().sort_values(list(KEY_COLUMNS), ignore_index=True), resumed)
