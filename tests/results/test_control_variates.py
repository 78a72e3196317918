"""Control variate corrections, on synthetic errors whose true measures are known."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import nrsim
from nrsim.results import blocks
from nrsim.results.accuracy import MethodComparison, compute_gain_mcse
from nrsim.results.blocks import ReplicationBlock
from nrsim.results.control_variates import ControlVariateRegression
from nrsim.results.summary import compute_max_bias_mcse
from nrsim.simulation.estimate_schema import CONTROL_VARIATE_COLUMNS
from nrsim.store.run_directory import RunDirectory
from tests.results.synthetic_runs import make_run, normalize_whitespace
from tests.studies import make_study

LARGE_SAMPLE_SIZE = 300_000


def draw_errors(replication_count, estimand_count, seed=0, with_failures=False):
    """Return two methods' errors, and skewed control variates that explain most of them.

    Each array has shape (replication, method, estimand). If `with_failures`, the second method
    fails where the first control variate is large.
    """
    rng = np.random.default_rng(seed)
    controls = (rng.gamma(9, size=(12, replication_count, 1, estimand_count)) - 9) / 3
    common_errors = controls[0] + 0.5 * controls[7] + 0.1 * controls[1] ** 2
    noise = 0.2 * rng.normal(size=(replication_count, 2, estimand_count))
    errors = common_errors + noise + np.array([[0.5], [-1]]) + np.array([[0], [0.6]]) * controls[2]
    if with_failures:
        errors[:, 1][controls[0, :, 0] > 1.3] = np.nan
    controls = np.broadcast_to(controls, (12, *errors.shape))
    return errors, dict(zip(CONTROL_VARIATE_COLUMNS, controls, strict=True))


def draw_large_sample(with_failures=False):
    """Return enough errors, shape (method, draw), to treat their moments as the true ones."""
    errors, _ = draw_errors(1, LARGE_SAMPLE_SIZE, seed=1, with_failures=with_failures)
    return errors[0]


def make_control_run(path, errors, controls, control_variates=True, **overrides):
    study = {"control_variates": control_variates, "methods": {}}
    columns = controls | {"exact_controls": 12}
    return make_run(path, 10 + errors, columns=columns, study=study, **overrides)


def build_comparison(errors, controls, exact_count=12):
    """Return the corrected `MethodComparison`, in which each estimand is an independent study."""
    replication_count, method_count, estimand_count = errors.shape
    columns = controls | {
        "replicate": np.arange(replication_count)[:, None, None],
        "estimate": errors,
        "exact_controls": exact_count,
    }
    table = pa.table(
        {name: np.broadcast_to(values, errors.shape).ravel() for name, values in columns.items()}
    )
    block = ReplicationBlock(table, (method_count, estimand_count))
    true_values = np.zeros(estimand_count)
    regression = ControlVariateRegression([block], method_count, true_values, 0)
    comparison = MethodComparison(method_count, true_values, 0)
    comparison.add_block(block, regression.compute_corrections(block))
    return comparison


def compute_corrected_measures(errors, controls, exact_count=12):
    comparison = build_comparison(errors, controls, exact_count)
    measures = comparison.compute_measures(None)
    measures["mse_difference"] = comparison.baseline_pairs.estimate_mse()
    return {name: measures[name] for name in ("bias", "mse", "bias_difference", "mse_difference")}


@pytest.mark.slow
@pytest.mark.parametrize(("with_failures", "exact_count"), [(False, 12), (True, 12), (False, 6)])
def test_corrected_measures_in_short_studies_are_unbiased_with_correct_mcse(
    with_failures, exact_count
):
    study_count = 1200
    errors, controls = draw_errors(50, study_count, with_failures=with_failures)
    # The inexact control variates do not have variance 1.
    controls |= {name: 1.5 * controls[name] for name in CONTROL_VARIATE_COLUMNS[exact_count:]}
    measures = compute_corrected_measures(errors, controls, exact_count)
    large_sample = draw_large_sample(with_failures)
    true_terms = {"bias": large_sample, "mse": large_sample**2}
    true_terms |= {f"{name}_difference": terms - terms[0] for name, terms in true_terms.items()}
    for name, (values, mcse) in measures.items():
        empirical_sd = values[1].std()
        standard_error = np.hypot(
            empirical_sd / study_count**0.5, np.nanstd(true_terms[name][1]) / LARGE_SAMPLE_SIZE**0.5
        )
        assert abs(values[1].mean() - np.nanmean(true_terms[name][1])) < 3.5 * standard_error, name
        assert np.sqrt((mcse[1] ** 2).mean()) == pytest.approx(empirical_sd, rel=0.1), name
    assert measures["bias"].value[0].std() < 0.4 * errors[:, 0].mean(axis=0).std()


def test_gain_and_its_mcse_use_corrections():
    comparison = build_comparison(*draw_errors(200, 300))
    accumulator = comparison.gain_accumulator
    gains = np.array([accumulator.compute_gains(weights)[1] for weights in np.eye(300)])
    squared_errors = comparison.baseline_pairs.squared_errors
    method_mse, baseline_mse = (squared_errors.compute_mean(index)[1] for index in (0, 1))
    assert_allclose(gains[:, 0], np.log(baseline_mse / method_mse))
    mcse = compute_gain_mcse(gains, 200)
    assert np.sqrt((mcse**2).mean()) == pytest.approx(gains[:, 0].std(), rel=0.15)


@pytest.mark.slow
def test_uninformative_control_variates_add_little_variance():
    errors, _ = draw_errors(50, 1000)
    _, independent_controls = draw_errors(50, 1000, seed=5)
    measures = compute_corrected_measures(errors, independent_controls)
    assert measures["bias"].value[0].std() < 1.08 * errors[:, 0].mean(axis=0).std()


@pytest.mark.slow
def test_difference_of_similar_methods_keeps_uncorrected_precision():
    rng = np.random.default_rng(2)
    errors, controls = draw_errors(50, 1000)
    errors[:, 0] += rng.normal(size=(50, 1000))
    errors[:, 1] = errors[:, 0] + 0.01 * rng.normal(size=(50, 1000))
    for name in CONTROL_VARIATE_COLUMNS[3:6]:  # these differ between the methods
        controls[name] = rng.normal(size=errors.shape)
    measures = compute_corrected_measures(errors, controls)
    for name, terms in (("bias_difference", errors), ("mse_difference", errors**2)):
        uncorrected_sd = (terms[:, 1] - terms[:, 0]).mean(axis=0).std()
        assert measures[name].value[1].std() < 1.1 * uncorrected_sd


def test_summary_keeps_uncorrected_measures_and_outputs_mention_corrections(tmp_path):
    errors, controls = draw_errors(400, 1)
    corrected_run = make_control_run(tmp_path / "on", errors, controls)
    uncorrected_run = make_control_run(tmp_path / "off", errors, controls, control_variates=False)
    corrected, uncorrected = corrected_run.summary(), uncorrected_run.summary()
    names = [name.removeprefix("plain_") for name in corrected if name.startswith("plain_")]
    assert {"relative_bias", "rrmse_mcse", "bias_difference", "mse"} <= set(names)
    assert_allclose(corrected[[f"plain_{name}" for name in names]], uncorrected[names], rtol=0)
    pd.testing.assert_frame_equal(
        corrected[uncorrected.columns].drop(columns=names), uncorrected.drop(columns=names)
    )
    assert corrected["control_variates"].tolist() == [True, True]
    assert (corrected["bias_mcse"] < uncorrected["bias_mcse"] / 3).all()
    assert (corrected["rmse_mcse"] < uncorrected["rmse_mcse"] / 2).all()
    for format in ("table", "markdown", "latex"):
        assert "use control variates" in normalize_whitespace(corrected_run.table(format))
        assert "control variates" not in uncorrected_run.table(format)
    assert "with control variates" in corrected_run.save_report().read_text("utf-8")
    max_mcse = compute_max_bias_mcse(RunDirectory.open(corrected_run.path), "S", 400)
    assert max_mcse == pytest.approx(corrected["relative_bias_mcse"].max())


def test_corrected_summary_is_independent_of_batch_and_block_size(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 50)
    errors, controls = draw_errors(120, 1, with_failures=True)
    small_batches, large_batches = (
        make_control_run(tmp_path / str(size), errors, controls, batch_size=size).summary()
        for size in (7, 500)
    )
    pd.testing.assert_frame_equal(small_batches, large_batches, check_exact=True)
    monkeypatch.undo()
    single_block = nrsim.open_run(tmp_path / "7").summary()
    pd.testing.assert_frame_equal(small_batches, single_block, rtol=1e-8)


def test_corrections_are_disabled_in_short_run_or_without_stored_controls(tmp_path):
    errors, controls = draw_errors(100, 1)
    first_controls = {name: values[:29] for name, values in controls.items()}
    short_run = make_control_run(tmp_path / "short", errors[:29], first_controls)
    for run in (short_run, make_control_run(tmp_path / "none", errors, {})):
        summary = run.summary()
        assert not summary["control_variates"].any()
        assert_allclose(summary[["bias", "rmse_mcse"]], summary[["plain_bias", "plain_rmse_mcse"]])
        assert "Control variates are not used" in normalize_whitespace(run.table())


@pytest.mark.parametrize("stored_count", [29, 30])
def test_replications_without_controls_do_not_count_toward_minimum(stored_count):
    errors, controls = draw_errors(60, 1)
    one_or_nan = np.where(np.arange(60) >= 60 - stored_count, 1, np.nan)[:, None, None]
    controls = {name: values * one_or_nan for name, values in controls.items()}
    measures = compute_corrected_measures(errors, controls, 12 * one_or_nan)
    assert np.allclose(measures["bias"].value, errors.mean(axis=0)) == (stored_count < 30)


@pytest.mark.slow
def test_replications_without_controls_leave_mse_unbiased():
    errors, controls = draw_errors(60, 1500)
    is_missing = np.arange(60)[:, None, None] < 20
    controls = {name: np.where(is_missing, np.nan, values) for name, values in controls.items()}
    mse = compute_corrected_measures(errors, controls)["mse"].value[0]
    assert abs(mse.mean() - (draw_large_sample()[0] ** 2).mean()) < 0.03


def test_corrections_are_disabled_where_outlier_makes_variance_negative(tmp_path):
    errors, controls = draw_errors(50, 1)
    controls["control_1"] = controls["control_1"].copy()
    controls["control_1"][3, 0] = 40
    summary = make_control_run(tmp_path / "run", errors, controls).summary()
    assert summary["control_variates"].tolist() == [False, True]
    assert summary["rmse"][0] == pytest.approx(summary["plain_rmse"][0])


@pytest.mark.parametrize("seed", range(3))
def test_estimate_with_only_rounding_error_stays_exact(tmp_path, seed):
    """A raking margin is like this. Corrections fitted to its rounding would affect the verdict."""
    errors, controls = draw_errors(60, 1, seed)
    summary = make_control_run(tmp_path / "run", 1e-14 * errors, controls).summary()
    assert (summary[["bias", "rmse", "rmse_mcse", "rmse_difference"]] == 0).all(axis=None)


def test_exact_baseline_with_failures_stays_exact():
    errors, controls = draw_errors(60, 200)
    errors[:, 0] = 0
    errors[:5, 0] = np.nan
    comparison = build_comparison(errors, controls)
    assert not comparison.baseline_pairs.squared_errors.compute_mean(1).any()


@pytest.mark.slow
def test_control_variates_setting_stops_run_sooner_and_needs_no_recomputation(tmp_path):
    study = make_study()
    options = {"workers": 0, "progress": False}
    corrected = nrsim.run(
        study.replace(control_variates=True), tmp_path, reps=300, until_mcse=0.2, **options
    ).summary()
    assert corrected["replications"][0] == 100
    assert corrected["relative_bias_mcse"][0] < 0.2 < corrected["plain_relative_bias_mcse"][0]
    uncorrected = nrsim.run(study, tmp_path, reps=100, **options).summary()
    assert "control_variates" not in uncorrected
    assert uncorrected["bias"][0] == corrected["plain_bias"][0]
