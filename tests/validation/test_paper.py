"""The whole paper study against a separate implementation's 10,000 replications."""

import numpy as np
import pandas as pd
import pytest

import nrsim

pytestmark = pytest.mark.validate

METHODS = ["HT", "baseweighted", "rpms", "xgb+rpms", "xgb+xgb"]
BIAS = {
    "MCAR": [0.0, 0.0, 0.0, 0.1, -0.3],
    "MAR": [-0.2, -3.9, -3.2, -2.3, -4.0],
    "NMAR": [0.0, -2.3, -5.0, -5.1, -7.5],
}
RRMSE = {
    "MCAR": [10.00, 12.18, 12.07, 12.02, 11.28],
    "MAR": [9.88, 12.77, 12.42, 12.25, 11.69],
    "NMAR": [9.90, 13.09, 13.40, 13.40, 13.93],
}


def run_study(study, output_directory):
    """Run `study`, and return each measure as a table of methods by scenarios."""
    summary = nrsim.run(study, output_directory, progress=False).summary()
    assert (summary["replications"] == 10_000).all()
    return summary.pivot(index="method", columns="scenario")


def compute_differences(actual):
    """Return the relative bias and RRMSE in `actual`, minus the reference values."""
    bias = actual["relative_bias"] - pd.DataFrame(BIAS, METHODS)
    rrmse = actual["rrmse"] - pd.DataFrame(RRMSE, METHODS)
    print(pd.concat({"bias": bias, "rrmse": rrmse}, axis=1).round(2))
    return bias, rrmse


def test_paper_study_on_2017_population_matches_reference(shared, tmp_path):
    study = nrsim.load_study("paper", population=shared / "reference" / "population-2017.parquet")
    bias, rrmse = compute_differences(run_study(study.replace(outcomes={"y": {}}), tmp_path))
    assert (bias.abs() <= 0.6).all(axis=None)
    assert (rrmse.abs() <= 0.6).all(axis=None)
    assert ((bias - bias.loc["baseweighted"]).drop("HT").abs() <= 0.4).all(axis=None)


def assert_differences_from_baseweighted(actual):
    """Compare differences between methods, since the population shifts all biases together.

    A bound is three paired Monte Carlo errors, of two runs of one length; 0.1 for a fresh draw of
    y; and the rounding of the reference's two figures.
    """
    adjusting, detects_no_adjustment = METHODS[2:], False
    for measure, reference, rounding in (("relative_bias", BIAS, 0.1), ("rrmse", RRMSE, 0.01)):
        reference_values = pd.DataFrame(reference, METHODS)
        expected = (reference_values - reference_values.loc["baseweighted"]).loc[adjusting]
        differences = actual[f"{measure}_difference"].loc[adjusting, expected.columns]
        errors = actual[f"{measure}_difference_mcse"].loc[adjusting, expected.columns].astype(float)
        bound = 3 * np.sqrt(2) * errors + 0.1 + rounding
        print(
            pd.concat({measure: differences, "reference": expected, "bound": bound}, axis=1).round(
                2
            )
        )
        assert ((differences - expected).abs() <= bound).all(axis=None), measure
        detects_no_adjustment |= expected.abs() > bound
    # Wherever there is a bias to remove, a method that did nothing would be out of bounds.
    assert detects_no_adjustment[["MAR", "NMAR"]].all(axis=None)


def test_paper_study_on_synthetic_population_matches_reference(tmp_path):
    actual = run_study("paper", tmp_path)
    bias, rrmse = compute_differences(actual)
    assert (bias.abs() <= 1.5).all(axis=None)
    assert (rrmse.abs() <= 1.5).all(axis=None)
    assert_differences_from_baseweighted(actual)


def test_default_models_are_unbiased_under_mcar(tmp_path):
    """Textbook methods (logistic, linear, chaid and cart) have known biases, and are excluded."""
    kinds = ["tree", "boosting", "ridge", "forest", "cells", "oracle"]
    methods = {"baseweighted": {}} | {kind: {"response_model": kind} for kind in kinds}
    for kind in kinds[:-1]:
        methods[f"{kind} twice"] = {"outcome_model": kind, "response_model": kind}
        methods[f"{kind} robust"] = methods[f"{kind} twice"] | {"doubly_robust": True}
    study = nrsim.load_study("paper").replace(
        methods=methods, estimands=["mean", "total"], published=None
    )
    summary = nrsim.run(study, tmp_path, reps=5000, scenarios="MCAR", progress=False).summary()
    bias = summary.query("scenario == 'MCAR'").pivot(
        index="method", columns="estimand", values="relative_bias"
    )
    print((bias - bias.loc["baseweighted"]).round(2))
    assert ((bias - bias.loc["baseweighted"]).abs() <= 0.5).all(axis=None)
