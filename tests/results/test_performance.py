"""Performance measures and their MCSEs, against their definitions and against repeated studies."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nrsim.results import blocks
from tests.results.synthetic_runs import WARNINGS_AS_ERRORS, draw_skewed_results, make_run

pytestmark = WARNINGS_AS_ERRORS

MEAN_COLUMNS = (
    *("design_effect", "largest_factor", "classes", "merged_classes", "floored", "trimmed"),
    *("merged_share", "floored_share", "trimmed_share"),
)


def compute_expected_measures(rows, baseline_rows, true_value):
    """Compute one row of the summary directly from the definitions."""
    successes = rows.dropna(subset="estimate")
    errors = successes.estimate - true_value
    percent_scale = 100 / abs(true_value)
    rmse = np.sqrt((errors**2).mean())
    expected = {
        "replications": len(rows),
        "failed": rows.error.count(),
        "relative_bias": percent_scale * errors.mean(),
        "relative_bias_mcse": percent_scale * errors.sem(),
        "rrmse": percent_scale * rmse,
        "rrmse_mcse": percent_scale * (errors**2).sem() / (2 * rmse),
        "bias": errors.mean(),
        "rmse": rmse,
        "empirical_se": errors.std(),
        "response_rate": 100 * (successes.respondents / successes.sample_size).mean(),
        "design_effect_mcse": successes.design_effect.sem(),
        **{column: successes[column].mean() for column in MEAN_COLUMNS},
    }
    for prefix in ("", "replicate_"):
        intervals = successes.dropna(subset=f"{prefix}standard_error")
        standard_errors = intervals[f"{prefix}standard_error"]
        degrees_of_freedom = intervals[f"{prefix}degrees_of_freedom"]
        low, high = stats.t.interval(0.95, degrees_of_freedom, intervals.estimate, standard_errors)
        se_ratio = np.sqrt((standard_errors**2).mean()) / intervals.estimate.std()
        expected[f"{prefix}intervals"] = len(intervals)
        expected[f"{prefix}coverage"] = 100 * np.mean((low <= true_value) & (true_value <= high))
        expected[f"{prefix}interval_width"] = np.mean(high - low)
        expected[f"{prefix}se_relative_error"] = 100 * (se_ratio - 1)
    baseline_errors = baseline_rows.estimate - true_value
    pairs = pd.concat({"method": errors, "baseline": baseline_errors}, axis=1).dropna()
    pair_rmse = np.sqrt((pairs**2).mean())
    influences = pairs**2 / (2 * pair_rmse)
    return expected | {
        "relative_bias_difference": percent_scale * (pairs.method - pairs.baseline).mean(),
        "relative_bias_difference_mcse": percent_scale * (pairs.method - pairs.baseline).sem(),
        "rrmse_difference": percent_scale * (pair_rmse.method - pair_rmse.baseline),
        "rrmse_difference_mcse": percent_scale * (influences.method - influences.baseline).sem(),
    }


@pytest.mark.parametrize("seed", range(3))
def test_measures_match_pandas_definitions(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 500)
    results = draw_skewed_results(np.random.default_rng(seed))
    run = make_run(tmp_path, **results, reference="b", batch_size=70)
    cells = dict(iter(run.estimates().set_index("replicate").groupby(["method", "outcome"])))
    for _, row in run.summary().iterrows():
        expected = compute_expected_measures(
            cells[row.method, row.outcome], cells["b", row.outcome], row.truth
        )
        assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-9, abs=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["normal", "skewed"])
def test_mcse_matches_sd_over_repeated_studies(tmp_path, distribution):
    # Each estimand is an independent study of 250 replications.
    rng = np.random.default_rng(1)
    shape = 250, 2, 1200
    common_noise = rng.normal(size=(250, 1, 1200))
    if distribution == "skewed":
        common_noise = rng.gamma(4, 0.5, common_noise.shape) - 2
    estimates = 10 + np.array([[0.0], [0.5]]) + common_noise + 0.4 * rng.normal(size=shape)
    estimates[rng.random(shape) < 0.05] = np.nan
    # As for a rare outcome, the standard error increases with the estimate.
    standard_errors = np.exp(0.25 * common_noise + 0.1 * rng.normal(size=shape))
    columns = {
        "standard_error": standard_errors,
        "replicate_standard_error": 0.8 * standard_errors,
        "replicate_degrees_of_freedom": 50,
        "design_effect": 1 + standard_errors,
        "largest_factor": standard_errors**2,
    }
    summary = make_run(tmp_path, estimates, [10.0] * 1200, columns=columns).summary()
    studies = summary[summary.method == "b"]
    ratios = {
        name: np.sqrt((studies[name] ** 2).mean()) / studies[name.removesuffix("_mcse")].std()
        for name in summary.filter(regex="_mcse$")
    }
    assert len(ratios) == 18
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), abs=0.07)


def test_mcse_for_normal_estimates_matches_morris_white_and_crowther(tmp_path):
    count = 100_000
    estimates = np.random.default_rng(2).normal(10.5, 2, (count, 1))
    row = make_run(tmp_path, estimates, batch_size=count).summary().iloc[0]
    divisor = np.sqrt(2 * (count - 1))
    assert row.empirical_se_mcse == pytest.approx(row.empirical_se / divisor, rel=0.02)
    binomial_mcse = np.sqrt(row.coverage * (100 - row.coverage) / count)
    assert row.coverage_mcse == pytest.approx(binomial_mcse, rel=1e-4)
    assert row.se_relative_error_mcse == pytest.approx(100 / row.empirical_se / divisor, rel=0.02)


def test_efficiency_matches_definition_and_repeated_studies(tmp_path):
    rng = np.random.default_rng(1)
    full_sample_errors = rng.normal(size=(200, 500))
    method_errors = full_sample_errors + rng.normal(0.5, 0.7, full_sample_errors.shape)
    errors = np.stack([method_errors, full_sample_errors], axis=1)
    study = {"methods": {"a": {}, "b": {"full_sample": True}}}
    summary = make_run(tmp_path, 10 + errors, [10.0] * 500, study=study).summary()
    rows = summary.query("method == 'a'")
    expected_mse = (errors**2).mean(axis=0)
    np.testing.assert_allclose(rows["mse"], expected_mse[0])
    np.testing.assert_allclose(rows["efficiency"], 100 * expected_mse[0] / expected_mse[1])
    assert rows["efficiency_mcse"].mean() == pytest.approx(rows["efficiency"].std(), rel=0.1)


def test_relative_bias_overestimate_of_negative_true_value_is_positive(tmp_path):
    row = make_run(tmp_path, [[-9.0], [-7.0]], [-10.0]).summary().iloc[0]
    assert (row.relative_bias, row.relative_bias_mcse) == pytest.approx((20, 10))
    assert row.rrmse == pytest.approx(10 * 5**0.5)


@pytest.mark.parametrize("true_value", [0.0, 3e-17])
def test_zero_true_value_gives_only_absolute_measures(tmp_path, true_value):
    run = make_run(tmp_path, [[1.0, 0], [3.0, 0]], [true_value])
    summary = run.summary()
    assert summary.filter(regex="^(relative_bias|rrmse)").isna().all(axis=None)
    assert summary.bias.tolist() == pytest.approx([2, 0])
    assert not np.isinf(summary.select_dtypes("number")).any(axis=None)
    assert "2.0 (1.0)" in run.table()
    assert "RRMSE" not in run.table()


def test_large_bias_loses_no_precision(tmp_path):
    noise = np.random.default_rng(4).normal(size=(500, 1))
    unbiased, biased = (
        make_run(tmp_path / str(bias), 10 + bias + noise).summary().iloc[0] for bias in (0, 1e8)
    )
    for name in ("bias_mcse", "empirical_se", "empirical_se_mcse", "se_relative_error_mcse"):
        assert biased[name] == pytest.approx(unbiased[name], rel=1e-6)


def test_census_with_rounding_error_is_exact_and_covers(tmp_path):
    run = make_run(tmp_path, np.full((20, 1), 0.1 + 0.2), [0.3], columns={"standard_error": 0.0})
    row = run.summary().iloc[0]
    assert (row.rrmse, row.rrmse_mcse, row.empirical_se, row.coverage) == (0, 0, 0, 100)
    assert np.isnan(row.se_relative_error)


def test_single_replication_has_measures_without_mcse(tmp_path):
    summary = make_run(tmp_path, [[11.0, np.nan]]).summary()
    assert summary.relative_bias[0] == pytest.approx(10)
    assert summary.failed.tolist() == [0, 1]
    assert summary.filter(regex="_mcse$").isna().all(axis=None)
    assert summary.filter(regex="bootstrap|replicate_|published").empty


def test_coverage_mcse_at_0_or_100_percent_equals_that_of_one_exception(tmp_path):
    estimates = np.tile([10.1, 99, 10.1], (2500, 1))
    estimates[0, 2] = 99
    run = make_run(tmp_path, estimates)
    assert run.summary().coverage_mcse.tolist() == pytest.approx([100 / 2500] * 3)
    assert ["a", "100.0", "(0.1)"] in [line.split()[:3] for line in run.table().splitlines()]
