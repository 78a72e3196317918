"""The errors of quantiles, ratios, slopes and model-based estimators against many samples."""

import pytest

from tests.studies import make_households, make_study, simulate_estimates
from tests.validation.test_standard_errors import evaluate_intervals

pytestmark = pytest.mark.validate

STATISTICS = {
    "median": "median(spend)",
    "top tenth": "quantile(spend, 0.9)",
    "spread": "quantile(spend, 0.9) / quantile(spend, 0.1)",
    "ratio": "total(spend) / total(size)",
    "gap": "mean(spend, where=female) - mean(spend, where=not female)",
    "slope": "slope(spend, age, female)",
}
RESPONSE = {"expression": "0.02*(age - 50) + 0.5*female + 0.4"}
OPTIONS = {"response": RESPONSE, "design": {"kind": "srs", "expected_sample": 1000}}
CORRECT_COVARIATES, INCOMPLETE_COVARIATES = ["age", "female"], ["female"]


def make_weighting(covariates):
    return {"steps": [{"kind": "nonresponse", "model": "logistic", "covariates": covariates}]}


def make_estimator(kind, covariates, model="linear"):
    return {"estimator": {"kind": kind, "model": model, "covariates": covariates}}


def test_statistics_have_nominal_coverage_with_correct_model():
    methods = {"logistic": make_weighting(CORRECT_COVARIATES)}
    methods["calibrated"] = {
        "steps": [
            *make_weighting(CORRECT_COVARIATES)["steps"],
            {"kind": "calibrate", "totals": ["age"]},
        ]
    }
    study = make_study(
        methods, frame=make_households(10_000), outcomes={}, statistics=STATISTICS, **OPTIONS
    )
    assert evaluate_intervals(simulate_estimates(study, 4000))["coverage"].between(93, 96).all()


def test_estimators_have_nominal_coverage_if_one_model_is_correct():
    methods = {
        "prediction": make_estimator("prediction", CORRECT_COVARIATES),
        "only the outcome model correct": make_weighting(INCOMPLETE_COVARIATES)
        | make_estimator("doubly_robust", CORRECT_COVARIATES),
        "only the weights correct": make_weighting(CORRECT_COVARIATES)
        | make_estimator("doubly_robust", INCOMPLETE_COVARIATES),
    }
    options = {"outcomes": {"spend": {}}, "statistics": {"slope": STATISTICS["slope"]}}
    table = evaluate_intervals(
        simulate_estimates(
            make_study(methods, frame=make_households(10_000), **options, **OPTIONS), 12_000
        )
    )
    assert table["coverage"].between(93, 96).all()
    assert table["ratio"].between(0.95, 1.05).all()


def test_doubly_robust_median_has_nominal_coverage():
    methods = {
        "m": make_weighting(CORRECT_COVARIATES)
        | make_estimator("doubly_robust", CORRECT_COVARIATES)
    }
    options = {"outcomes": {"spend": {}}, "estimands": ["median"]}
    table = evaluate_intervals(
        simulate_estimates(
            make_study(methods, frame=make_households(10_000), **options, **OPTIONS), 2000
        )
    )
    assert table["coverage"].between(93, 96).all()
