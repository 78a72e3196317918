"""Every design's inclusion probabilities and intervals, over 10,000 samples."""

import pytest
from scipy import stats

from tests.studies import MAR_RESPONSE, make_households, make_study, simulate_estimates
from tests.survey.sampling.test_schemes import DESIGNS, assert_inclusion_matches_weights

pytestmark = pytest.mark.validate

METHODS = {"full": {"full_sample": True}, "oracle": {"response_model": "oracle"}}
parametrize_fractions = pytest.mark.parametrize("fraction", [0.05, 0.7])


def assert_coverage(design, methods=METHODS, response=MAR_RESPONSE, conservative=()):
    options = {"outcomes": {"smokes": {}, "spend": {}}, "estimands": ["mean", "total"]}
    frame = make_households(8000)
    rows = simulate_estimates(
        make_study(methods, frame=frame, design=design, response=response, **options), 10_000
    )
    margins_of_error = stats.t.ppf(0.975, rows["degrees_of_freedom"]) * rows["standard_error"]
    is_covered = (rows["estimate"] - rows["truth"]).abs() <= margins_of_error
    coverage = 100 * is_covered.groupby([rows["method"], rows["outcome"], rows["estimand"]]).mean()
    print(design, coverage.round(1).tolist())
    max_coverage = [96.5 if outcome in conservative else 96 for _, outcome, _ in coverage.index]
    assert ((coverage >= 94) & (coverage <= max_coverage)).all(), coverage


@parametrize_fractions
@pytest.mark.parametrize("name", DESIGNS)
def test_inclusion_frequencies_match_probabilities(name, fraction):
    design = DESIGNS[name] | {"expected_fraction": fraction}
    assert_inclusion_matches_weights(design, make_households(600), 10_000)


@parametrize_fractions
@pytest.mark.parametrize("name", DESIGNS)
def test_coverage_is_nominal_for_each_design(name, fraction):
    design = DESIGNS[name] | {"expected_fraction": fraction}
    # One person per household cannot estimate the within-household variance, and `spend` is
    # clustered. Its variance is then overstated, increasingly with the sampling fraction.
    confounded = design.get("per_cluster") == 1 and fraction == 0.7
    if "size" in design and fraction < 0.5:  # see "skewed and small" in test_standard_errors.py
        design["size"] = "size"
    assert_coverage(design, conservative=["spend"] if confounded else [])


def test_coverage_is_nominal_in_census():
    assert_coverage({"kind": "census", "weight": "size"}, {"oracle": METHODS["oracle"]})


@parametrize_fractions
def test_coverage_is_nominal_with_household_level_response(fraction):
    design = {"kind": "srs", "expected_fraction": fraction, "per_cluster": 2}
    assert_coverage(design, response=MAR_RESPONSE | {"level": "household"})


@parametrize_fractions
def test_coverage_is_nominal_after_raking_and_doubly_robust_estimation(fraction):
    methods = {
        "raked": {"response_model": "oracle", "rake": ["region", "female"]},
        "robust": {"response_model": "oracle", "outcome_model": "logistic", "doubly_robust": True},
    }
    assert_coverage({"kind": "bernoulli", "expected_fraction": fraction}, methods)
