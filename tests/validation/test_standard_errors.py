"""Linearized standard errors against empirical ones, over many samples."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.multistage_survey import (
    INTERVIEW_STEP,
    SCREENER_STEP,
    STAGES,
    make_multistage_population,
    make_multistage_study,
)
from tests.studies import make_households, make_study, simulate_estimates

pytestmark = pytest.mark.validate

OPTIONS = {"outcomes": {"smokes": {}, "spend": {}}, "estimands": ["mean", "total"]}
DESIGNS = {
    "srs": {"kind": "srs", "expected_sample": 1500},
    "most of the frame": {"kind": "srs", "expected_fraction": 0.7},
    "skewed": {"kind": "pps", "size": "size**2", "expected_sample": 6000},
    "skewed and small": {"kind": "pps", "size": "size**2", "expected_sample": 1000},
}
AGE_COLUMNS = {"old": "age >= 55", "ages": "band(age, 30, 42, 55, 67, 78)"}
RESPONSE = {"expression": "0.9*old + 0.7*female - 0.3"}  # so each model below is correct
# Quantile classes need propensities that vary smoothly, or one class straddles a jump in them.
SMOOTH_RESPONSE = {"expression": "0.02*(age - 50) + 0.5*female + 0.4"}
CALIBRATION_STEP = {"kind": "calibrate", "margins": [["female", "old"]], "totals": ["age"]}


def evaluate_intervals(rows):
    """Return the ratio of estimated to empirical standard error, and the coverage in percent."""
    keys = [rows[key] for key in ("method", "outcome", "estimand")]
    margins_of_error = stats.t.ppf(0.975, rows["degrees_of_freedom"]) * rows["standard_error"]
    is_covered = (rows["estimate"] - rows["truth"]).abs() <= margins_of_error
    rms_standard_errors = np.sqrt((rows["standard_error"] ** 2).groupby(keys).mean())
    table = {
        "ratio": rms_standard_errors / rows["estimate"].groupby(keys).std(),
        "coverage": 100 * is_covered.groupby(keys).mean(),
    }
    print((table := pd.DataFrame(table)).round(3).to_string())
    return table


def assert_accurate(table, coverage=True):
    assert table["ratio"].between(0.95, 1.05).all()
    assert not coverage or table["coverage"].between(94, 96).all()


def evaluate_one_phase(methods, design, replication_count, response=RESPONSE):
    frame = make_households(2000 if design == "most of the frame" else 20_000)
    covariates = {"covariates": ["female", "old", "ages", "age", "income"]}
    study = make_study(
        methods,
        frame=frame,
        design=DESIGNS[design],
        response=response,
        derive=AGE_COLUMNS,
        population=covariates,
        **OPTIONS,
    )
    return evaluate_intervals(simulate_estimates(study, replication_count))


@pytest.mark.parametrize("design", DESIGNS)
def test_errors_are_accurate_for_cells_classes_logistic_and_calibration(design):
    logistic = {"response_model": "logistic", "covariates": ["female", "old", "age", "income"]}
    methods = {
        "cells": {"response_model": "cells", "covariates": ["female", "ages"]},
        "logistic": logistic,
        "calibration": {"steps": [CALIBRATION_STEP]},
    }
    # With weights 16 times apart, some 10 people hold a tenth of the small sample's weight. Its
    # standard errors are unbiased, but too noisy for t on 300 degrees of freedom.
    classes = evaluate_one_phase(
        {"classes": logistic | {"classes": 20}}, design, 8000, SMOOTH_RESPONSE
    )
    assert_accurate(
        pd.concat([evaluate_one_phase(methods, design, 8000), classes]),
        coverage=design != "skewed and small",
    )


def test_errors_are_accurate_for_three_stages_and_two_phases():
    cells = {"model": "cells", "covariates": ["urban", "rooms"]}
    margins = {"kind": "calibrate", "margins": ["female", "urban"], "totals": ["age", "rooms"]}
    methods = {
        "logistic": {"steps": [SCREENER_STEP, INTERVIEW_STEP]},
        "cells, logistic": {"steps": [SCREENER_STEP | cells, INTERVIEW_STEP]},
        "and calibration": {"steps": [SCREENER_STEP, INTERVIEW_STEP, margins]},
    }
    design = [STAGES[0] | {"take": 100}, *STAGES[1:]]
    study = make_multistage_study(
        methods, frame=make_multistage_population(500), design=design, estimands=["mean", "total"]
    )
    assert_accurate(evaluate_intervals(simulate_estimates(study, 8000)))


def test_errors_are_approximate_for_flexible_models():
    """These bounds are the manual's empirical claim, not a theoretical result."""
    methods = {
        kind: {"response_model": kind}
        for kind in ("tree", "chaid", "cart", "boosting", "forest", "ridge")
    }
    assert evaluate_one_phase(methods, "srs", 1500)["ratio"].between(0.9, 1.1).all()
