"""Control variates have mean 0 and, where they are declared exact, identity covariance."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from nrsim.simulation import control_variates
from nrsim.simulation.estimate_schema import CONTROL_VARIATE_COLUMNS
from tests.studies import (
    MAR_RESPONSE,
    make_builder,
    make_households,
    make_study,
    simulate_estimates,
)

RAKED_METHODS = {"raked": {"response_model": "logistic", "rake": ["female"]}}
AGE_RESPONSE = {"expression": "0.03*(age - 45) + 0.8*female"}
PHASES = {"screener": {"reveals": ["age"], "eligible": "age < 80"}, "interview": {}}
TWO_PHASE_RESPONSE = [
    {"phase": "screener", "level": "household", "expression": "0.3*size - female"},
    {"phase": "interview", "expression": "1 - 0.02*age + 0.01*spend"},
]
COUNTY_STAGE = {"kind": "srs", "unit": "county", "take": 2}
HOUSEHOLD_STAGE = {"kind": "srs", "unit": "household", "take": 1}
PPS_COUNTY_STAGE = {"kind": "pps", "unit": "county", "take": 12}
SKEWED_HOUSEHOLD_STAGE = {
    "kind": "poisson",
    "unit": "household",
    "size": "5**(household % 5)",
    "take": 2,
}
STRATIFIED_DESIGN = {
    "kind": "srs",
    "strata": "region",
    "expected_sample": {"north": 9, "south": 40, "west": 5},
}
SKEWED_DESIGN = {
    "kind": "poisson",
    "size": "1.04**household",
    "expected_sample": 40,
    "per_cluster": 2,
}
OPT_IN_DESIGN = {"kind": "opt-in", "expression": "0.03*age", "expected_sample": 60}
SPEND_OPTIONS = {"outcomes": {"spend": {}}, "population": {"covariates": ["female"]}}


def make_tiny_population(household_sizes):
    """Return households of these sizes, two in each county."""
    household = np.repeat(np.arange(len(household_sizes)), household_sizes)
    frame = make_households().dropna().head(len(household))
    sizes = np.repeat(household_sizes, household_sizes)
    return frame.assign(household=household, county=household // 2, size=sizes)


def build_scenario(methods=None, **options):
    return make_builder(make_study(methods, **options)).simulation.scenarios["s"]


def enumerate_responses(scenario, sample):
    """Yield every possible set of response indicators for `sample`, with its probability."""
    patterns_by_phase = []
    for response in scenario.responses:
        units = np.arange(len(sample))
        if response.stage_index is not None:
            units = sample.stages[response.stage_index].unit_indices
        first_cases = np.unique(units, return_index=True)[1]
        propensities = response.propensities[sample.rows][first_cases]
        patterns_by_phase.append(
            [
                (responds[units], np.where(responds, propensities, 1 - propensities).prod())
                for responds in map(np.array, product([False, True], repeat=len(propensities)))
            ]
        )
    for patterns in product(*patterns_by_phase):
        indicators, probabilities = zip(*patterns, strict=True)
        yield indicators, np.prod(probabilities)


def enumerate_samples(design):
    """Yield every possible sample, found by repeated draws, with its probability."""
    generator = np.random.default_rng(0)
    samples = {}
    for _ in range(1500):
        sample = design.draw_sample(generator)
        samples[tuple(sorted(sample.rows))] = sample
    for sample in samples.values():
        if design.stages[0].scheme.is_fixed_size:
            # The fixed-size designs in these tests make all samples equally likely.
            yield sample, 1 / len(samples)
        else:
            probabilities = design.inclusion_probabilities
            is_selected = np.isin(design.unit_offsets[:-1], sample.rows)
            yield sample, np.where(is_selected, probabilities, 1 - probabilities).prod()


def draw_control_variates(scenario, replication_count):
    """Return the first estimand's control variates by replication, without redundant columns."""
    generator = np.random.default_rng(1)
    rows = []
    for _ in range(replication_count):
        sample = scenario.design.draw_sample(generator)
        indicators = [response.draw_responses(sample, generator) for response in scenario.responses]
        rows.append(scenario.control_variates.compute_values(sample, indicators)[0, 0])
    return pd.DataFrame(rows).dropna(axis=1)


def compute_r_squared(estimates):
    """Return the fraction of the estimates' variance that the control variates explain."""
    controls = estimates[list(CONTROL_VARIATE_COLUMNS)].fillna(0)
    matrix = np.column_stack([np.ones(len(estimates)), controls])
    values = estimates["estimate"].to_numpy()
    residuals = values - matrix @ np.linalg.lstsq(matrix, values, rcond=None)[0]
    return 1 - residuals.var() / values.var()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("household_sizes", "design", "response", "options"),
    [
        ([1, 2, 1, 2], {"kind": "poisson", "size": "size", "expected_sample": 3}, AGE_RESPONSE, {}),
        ([1, 1, 2, 2, 2], {"kind": "poisson", "size": "9**household", "take": 4}, AGE_RESPONSE, {}),
        ([1, 2, 1, 3, 2, 1], {"kind": "srs", "take": 2}, AGE_RESPONSE, {"domains": ["female"]}),
        ([3, 3, 3], {"kind": "srs", "take": 2, "per_cluster": 2}, AGE_RESPONSE, {}),
        (
            [2, 1, 2, 2, 1, 2],
            [COUNTY_STAGE, HOUSEHOLD_STAGE],
            TWO_PHASE_RESPONSE,
            {"phases": PHASES},
        ),
        (
            [2] * 6,
            [COUNTY_STAGE, HOUSEHOLD_STAGE, {"kind": "srs", "take": 1}],
            TWO_PHASE_RESPONSE,
            {"phases": PHASES},
        ),
        ([2] * 6, [COUNTY_STAGE, HOUSEHOLD_STAGE], AGE_RESPONSE | {"level": "county"}, {}),
        ([1, 2, 2, 1], {"kind": "census", "weight": "size + age/50"}, AGE_RESPONSE, {}),
    ],
)
def test_compute_values_has_exact_moments_under_full_enumeration(
    household_sizes, design, response, options
):
    frame = make_tiny_population(household_sizes)
    scenario = build_scenario(
        RAKED_METHODS, frame=frame, design=design, response=response, **SPEND_OPTIONS, **options
    )
    probabilities = []
    values = []
    for sample, sample_probability in enumerate_samples(scenario.design):
        for indicators, response_probability in enumerate_responses(scenario, sample):
            probabilities.append(sample_probability * response_probability)
            values.append(scenario.control_variates.compute_values(sample, indicators)[0])
    is_defined = ~np.isnan(values[0])
    values = np.nan_to_num(values)
    assert sum(probabilities) == pytest.approx(1)
    assert is_defined[0].sum() >= 4
    assert scenario.control_variates.exact_count == 12
    assert_allclose(np.einsum("r,rtj->tj", probabilities, values), 0, atol=1e-9)
    covariances = np.einsum("r,rtj,rtk->tjk", probabilities, values, values)
    assert_allclose(covariances, is_defined[..., None] * np.eye(12), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "response", "options", "exact_count"),
    [
        (STRATIFIED_DESIGN, MAR_RESPONSE, {"estimands": ["median"]}, 12),
        (
            [PPS_COUNTY_STAGE, HOUSEHOLD_STAGE | {"take": 3}],
            TWO_PHASE_RESPONSE,
            {"phases": PHASES},
            6,
        ),
        (
            [COUNTY_STAGE | {"take": 12}, HOUSEHOLD_STAGE | {"kind": "pps"}],
            MAR_RESPONSE | {"level": "county"},
            {},
            0,
        ),
        (OPT_IN_DESIGN, None, {"scenario": {"reference_sample": STRATIFIED_DESIGN}}, 12),
        (OPT_IN_DESIGN, None, {"scenario": {"reference_sample": SKEWED_DESIGN}}, 12),
        ([COUNTY_STAGE | {"take": 12}, SKEWED_HOUSEHOLD_STAGE], MAR_RESPONSE, {}, 12),
    ],
)
def test_compute_values_has_expected_moments_over_many_samples(
    design, response, options, exact_count
):
    frame = make_households(150)
    frame["county"] = frame["household"] // 5
    scenario = build_scenario(
        frame=frame, design=design, response=response, **SPEND_OPTIONS, **options
    )
    values = draw_control_variates(scenario, 2500)
    assert scenario.control_variates.exact_count == exact_count
    assert values.shape[1] >= 7
    assert (abs(values.mean()) < 4 * values.sem()).all()
    for j, k in product(values, values):
        in_different_components = (j < 6) != (k < 6)
        if min(j, k) < exact_count or in_different_components:
            products = values[j] * values[k]
            assert abs(products.mean() - (j == k)) < 4.5 * products.sem()


@pytest.mark.slow
def test_control_variates_explain_most_error_of_every_estimand():
    study = make_study(
        RAKED_METHODS,
        outcomes={"spend": {}},
        statistics={"ratio": "total(spend) / total(age)", "slope": "slope(spend, age)"},
        estimands=["mean", "total", "median"],
        domains=["female"],
    )
    estimates = simulate_estimates(study, 120)
    r_squared = estimates.groupby(["outcome", "estimand", "domain"]).apply(compute_r_squared)
    assert len(r_squared) == 15
    assert (r_squared.xs("all", level="domain") > 0.75).all()
    assert (r_squared > 0.5).all()


def test_control_variates_explain_conditional_mean():
    study = make_study(RAKED_METHODS, outcomes={}, statistics={"m": "mean(spend, where=degree)"})
    assert compute_r_squared(simulate_estimates(study, 60)) > 0.9


def test_control_variates_do_not_depend_on_other_methods():
    other_methods = {"tree": {"response_model": "tree"}, "by region": {"rake": ["region"]}}
    expected = simulate_estimates(make_study(RAKED_METHODS), 3)
    combined = simulate_estimates(make_study(other_methods | RAKED_METHODS), 3)
    actual = combined[combined["method"] == "raked"].reset_index(drop=True)
    assert expected[list(CONTROL_VARIATE_COLUMNS)].notna().all(axis=None)
    pd.testing.assert_frame_equal(expected, actual, check_exact=True)


@pytest.mark.parametrize(
    ("max_series_count", "expected"),
    [(3, [1, 1, 1, 1, 0, 0]), (2, [1, 0, 0, 1, 0, 0]), (0, [0] * 6)],
)
def test_cell_limit_drops_domain_series_first(monkeypatch, max_series_count, expected):
    study = make_study(outcomes={"smokes": {}, "spend": {}}, domains=["female"])
    limit = max_series_count * len(make_households()) + 1
    monkeypatch.setattr(control_variates, "MAX_SERIES_CELLS", limit)
    assert simulate_estimates(study, 1)["control_1"].notna().tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "response", "outcome", "covariate"),
    [
        ("where(household % 1000 == 0, 1e-4, 1)", "1", "spend", "age"),
        ("1", "where(row % 300 == 0, -3.3, 1)", "spend", "age"),
        ("1", "1", "where(row == 7, 1e4, spend)", "age"),
        ("1", "1", "spend", "where(row == 7, 1e6, age)"),
    ],
    ids=["weight", "propensity", "outcome", "covariate"],
)
def test_rare_extreme_value_does_not_dominate_variance(
    size, response, outcome, covariate, monkeypatch
):
    """Otherwise most runs would overstate a robust method's MSE, with a small Monte Carlo error."""
    monkeypatch.setattr(control_variates, "MAX_REGRESSION_ROWS", 1000)
    scenario = build_scenario(
        {"m": {"response_model": "logistic"}},
        design={"kind": "poisson", "size": size, "expected_sample": 100},
        response={"expression": response},
        outcomes={"y": {"expression": outcome}},
        derive={"x": covariate},
        population={"covariates": ["x"]},
    )
    # The median absolute value of a standard normal variable is 0.674.
    robust_scales = draw_control_variates(scenario, 1500).abs().median() / 0.674
    assert robust_scales[[0, 1, 6]].min() > 0.92
