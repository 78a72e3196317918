"""Complete runs, and the commands that read and replay their directories."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import tomlkit
from sklearn.linear_model import Ridge

import nrsim
from nrsim.commands.run import iter_checkpoints
from tests.studies import (
    invoke_cli,
    make_households,
    make_study,
    make_study_table,
    simulate_estimates,
)

PLUGIN_SOURCE = """
from sklearn.linear_model import Ridge

SHIFT = 0.01

class FlakyRidge(Ridge):
    def predict(self, x):
        if len(x) % 3 == 0:
            raise RuntimeError("intermittent failure")
        return super().predict(x) + SHIFT

flaky = FlakyRidge()
"""
METHODS = {
    "full": {"full_sample": True},
    "unadjusted": {},
    "trees": {"outcome_model": "plain tree", "response_model": "tree"},
    "plugin": {"response_model": "flaky model"},
}
MODELS = {
    "flaky model": {"kind": "plugin", "estimator": "flaky", "folds": 0},
    "plain tree": {"kind": "tree", "folds": 0},
}


class FinishedRun(NamedTuple):
    directory: Path
    plugin_path: Path
    expected_estimates: pd.DataFrame
    stdout: str
    stderr: str


def run_and_move(tmp_path_factory, *options):
    """Run the command, then move its directory and delete its study file and population file."""
    working_directory = tmp_path_factory.mktemp("work")
    make_households().to_csv(working_directory / "people.csv", index=False)
    table = make_study_table(
        METHODS, population={"file": "people.csv"}, models=MODELS, domains=["region"]
    )
    del table["population"]["frame"]
    study_path = working_directory / "example.toml"
    study_path.write_text(tomlkit.dumps(table))
    plugin_path = tmp_path_factory.mktemp("plugin") / "models.py"
    plugin_path.write_text(PLUGIN_SOURCE)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory)
        result = invoke_cli("run", "example.toml", "--reps", 12, "--plugin", plugin_path, *options)
    assert result.exit_code == 0, result.stderr
    expected = simulate_estimates(nrsim.load_study(study_path, plugins=plugin_path), 12)
    directory = shutil.move(
        working_directory / "results/runs/example-people", tmp_path_factory.mktemp("moved") / "run"
    )
    shutil.rmtree(working_directory)
    return FinishedRun(directory, plugin_path, expected, result.stdout, result.stderr)


def assert_stores_expected_estimates(run):
    stored = pd.read_parquet(run.directory / "estimates")
    expected = run.expected_estimates.drop(columns="truth")
    pd.testing.assert_frame_equal(stored, expected, check_exact=True)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return run_and_move(tmp_path_factory, "--workers", 0)


@pytest.mark.slow
def test_run_on_default_local_cluster_matches_direct_simulation(tmp_path_factory):
    run = run_and_move(tmp_path_factory)
    assert_stores_expected_estimates(run)
    assert "Dashboard: http://127.0.0.1:" in run.stderr


def test_run_with_plugin_stores_estimates_and_counts_failures(finished_run):
    assert_stores_expected_estimates(finished_run)
    assert "Population: people.csv" in finished_run.stdout
    summary = nrsim.summary(finished_run.directory)
    failure_counts = summary.query("domain == 'all'").set_index("method")["failed"]
    failed_rows = (finished_run.expected_estimates["error"] == "RuntimeError").sum()
    assert failure_counts["plugin"] == failed_rows / 4 > 0
    assert failure_counts.drop("plugin").sum() == 0


def test_run_prints_overall_results_and_summary_adds_domains(finished_run):
    assert "region=" not in finished_run.stdout
    assert "region=" in invoke_cli("summary", finished_run.directory).stdout
    assert "nrsim replay" in finished_run.stderr


def test_summary_status_and_report_open_moved_directory(finished_run):
    directory = finished_run.directory
    rows = json.loads(invoke_cli("summary", directory, "--format", "json").stdout)
    expected = pd.read_csv(directory / "summary.csv")["rrmse"].tolist()
    assert [row["rrmse"] for row in rows] == pytest.approx(expected)
    assert "Finished" in invoke_cli("status", directory).stdout
    (directory / "report.html").unlink()
    assert invoke_cli("report", directory).exit_code == 0
    assert "people.csv" in (directory / "report.html").read_text()


def test_plots_of_selected_methods_show_their_values(finished_run):
    run = nrsim.open_run(finished_run.directory)
    methods = ["trees", "unadjusted"]
    overall = run.summary().query("domain == 'all'").set_index("method")
    [axes] = run.plot_bias(methods=methods).axes
    assert [text.get_text() for text in axes.texts] == methods
    markers = [x for line in axes.lines if line.get_marker() == "o" for x in line.get_xdata()]
    assert markers == overall.loc[methods, "relative_bias"].tolist()
    medians = run.estimates().query("domain == 'all'").groupby("method")["estimate"].median()
    [axes] = run.plot_distributions(methods=methods).axes
    np.testing.assert_allclose(axes.lines[0].get_xdata(), medians[methods])


def test_replay_matches_and_shows_rules_weights_and_traceback(finished_run, tmp_path):
    expected = finished_run.expected_estimates
    index = expected.loc[expected["error"].notna(), "replicate"].iloc[0]
    sample_path = tmp_path / "sample.csv"
    options = ["--scenario", "s", "--replicate", index, "--plugin", finished_run.plugin_path]
    result = invoke_cli("replay", finished_run.directory, *options, "--save", sample_path)
    assert result.exit_code == 0
    for phrase in (
        "match the stored",
        "design effect",
        "predicted smokes =",
        "models.py",
        "intermittent failure",
    ):
        assert phrase in result.stdout
    sample = pd.read_csv(sample_path)
    row = expected.query(f"replicate == {index} and method == 'trees' and domain == 'all'")
    weighted_mean = np.average(sample["smokes"], weights=sample["weight_trees"])
    assert weighted_mean == pytest.approx(row["estimate"].item())
    assert np.array_equal(sample["weight_trees"] > 0, sample["responded"])


def test_replay_requires_plugin_and_detects_edited_plugin(finished_run, tmp_path):
    directory, plugin_path, expected, *_ = finished_run
    assert "--plugin" in invoke_cli("replay", directory).stderr
    assert nrsim.replay(directory, replicate=500, plugins=plugin_path).matches is None

    edited_path = tmp_path / "models.py"
    edited_path.write_text(PLUGIN_SOURCE.replace("0.01", "0.2"))
    index = expected.query("method == 'plugin'").dropna(subset="estimate")["replicate"].iloc[0]
    result = invoke_cli("replay", directory, "--plugin", edited_path, "--replicate", index)
    assert result.exit_code == 1
    assert "DIFFER" in result.stdout


def test_replay_rejects_existing_output_and_changed_population(finished_run, tmp_path):
    directory = shutil.copytree(finished_run.directory, tmp_path / "run")
    arguments = ["replay", directory, "--plugin", finished_run.plugin_path]
    population_path = directory / "population.parquet"
    assert "exists" in invoke_cli(*arguments, "--save", population_path).stderr
    pd.read_parquet(population_path).iloc[1:].to_parquet(population_path)
    assert "damaged or changed" in invoke_cli(*arguments).stderr


@pytest.mark.usefixtures("skip_reports")
def test_run_with_estimator_object_resumes_and_replays(tmp_path):
    def make_ridge_study(alpha):
        return make_study({"ridge": {"response_model": Ridge(alpha)}})

    nrsim.run(make_ridge_study(1), tmp_path, reps=2, workers=0, progress=False)
    run = nrsim.run(make_ridge_study(1), tmp_path, reps=3, workers=0, progress=False)
    expected = simulate_estimates(make_ridge_study(1), 3)
    assert run.estimates()["estimate"].tolist() == expected["estimate"].tolist()
    assert nrsim.replay(run, replicate=2, estimators=[Ridge(1)]).matches
    message = r"same name: methods.ridge.steps\[1\].model.estimator"
    with pytest.raises(nrsim.InputError, match=message):
        nrsim.run(make_ridge_study(2), tmp_path, reps=3, workers=0)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_reports")
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_until_mcse_stops_each_scenario_at_first_precise_checkpoint(tmp_path, capsys, workers):
    study = make_study(design={"kind": "srs", "expected_sample": [20, 300, 2000]})
    summary = nrsim.run(study, tmp_path, reps=450, until_mcse=0.7, workers=workers).summary()
    assert summary["expected_sample"].tolist() == [20, 300, 2000]
    for spec, completed_count in zip(study.scenario_specs, summary["replications"], strict=True):
        estimates = simulate_estimates(study, 450, spec.name)
        percentages = 100 * estimates["estimate"] / estimates["truth"]
        precise_counts = [
            count for count in (100, 150, 200, 300) if percentages[:count].sem() <= 0.7
        ]
        assert completed_count == min([*precise_counts, 450])
    assert summary["replications"].nunique() == 3
    assert nrsim.status(tmp_path).finished
    stderr = capsys.readouterr().err
    assert stderr.count("is precise enough") == 2
    assert stderr.count("reaching 0.7 needs about") == 1


def test_iter_checkpoints_ends_at_max_count():
    assert list(iter_checkpoints(1200)) == [100, 150, 200, 300, 500, 700, 1000, 1200]
    assert list(iter_checkpoints(40)) == [40]
