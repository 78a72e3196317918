"""The nonresponse step, against pandas and against theory."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from nrsim.survey.partition import merge_empty_classes
from nrsim.survey.variance.taylor import compute_between_psu_variance
from nrsim.survey.weighting.classes import build_propensity_classes
from tests.studies import make_households, make_study, simulate_estimates, simulate_replication
from tests.survey.weighting.helpers import (
    compute_linearized_values,
    simulate_weighted_sample,
)

DESIGNS = [
    {"kind": "bernoulli"},
    {"kind": "srs", "strata": "region"},
    {"kind": "pps", "size": "size"},
]
QUICK_PROPERTY_SETTINGS = settings(derandomize=True, deadline=None, max_examples=80)


@QUICK_PROPERTY_SETTINGS
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1, max_size=12))
def test_merge_empty_classes_matches_single_linkage(classes):
    occupied, neighbor_distances = (
        np.array([c[0] for c in classes]),
        np.array([c[1] for c in classes[1:]], float),
    )
    assume(occupied.any())
    merged_codes, occupied_indices = (
        merge_empty_classes(occupied, neighbor_distances),
        np.flatnonzero(occupied),
    )
    assert merged_codes[occupied_indices].tolist() == list(range(len(occupied_indices)))
    for index, merged_code in enumerate(merged_codes):
        distances = [
            neighbor_distances[min(index, k) : max(index, k)].max(initial=-1)
            for k in occupied_indices
        ]
        assert distances[merged_code] == min(distances)


def test_cell_model_restores_the_base_weight_of_each_cell():
    sample, _ = simulate_weighted_sample(
        {"response_model": "cells", "covariates": ["region", "female"]}
    )
    totals = sample.groupby(["region", "female"])[["base", "final"]].sum()
    np.testing.assert_allclose(totals["final"], totals["base"])


def test_cell_without_respondents_is_merged_without_losing_weight():
    response = {"expression": "0.7*(not (region == 'south' and female))", "link": "identity"}
    method = {"response_model": "cells", "covariates": ["region", "female"]}
    sample, weighting = simulate_weighted_sample(method, response=response)
    totals = sample.groupby("region")[["base", "final"]].sum()
    np.testing.assert_allclose(totals["final"], totals["base"])
    assert (weighting.counts["merged_classes"], weighting.counts["classes"]) == (1, 5)


def test_leaf_without_respondents_is_merged_and_counted():
    response = {"expression": "0.8*female", "link": "identity"}
    sample, weighting = simulate_weighted_sample({"response_model": "tree"}, response=response)
    assert weighting.counts["merged_classes"] == 1
    assert sample["final"].sum() == pytest.approx(sample["base"].sum())


@pytest.mark.parametrize("model", ["tree", "boosting", "logistic", "cells", "oracle"])
def test_final_weights_sum_to_the_base_weight_total(model):
    sample, _ = simulate_weighted_sample({"response_model": model})
    assert sample["final"].sum() == pytest.approx(sample["base"].sum())


def test_propensities_are_floored_and_counted():
    response = {"expression": "where(female, 0.2, 0.8)", "link": "identity"}
    sample, weighting = simulate_weighted_sample(
        {"response_model": "oracle", "floor": 0.4}, response=response
    )
    respondents = sample.query("final > 0")
    factors = (respondents["final"] / respondents["base"]).groupby(respondents["female"]).mean()
    assert factors[1] / factors[0] == pytest.approx(0.8 / 0.4)
    assert weighting.counts["floored"] == respondents["female"].sum()


def test_default_floor_does_not_bind_at_a_low_response_rate():
    response = {"expression": "where(female, 0.01, 0.03)", "link": "identity"}
    design = {"kind": "census"}
    assert (
        simulate_weighted_sample({"response_model": "oracle"}, response=response, design=design)[
            1
        ].counts["floored"]
        == 0
    )


def test_build_propensity_classes_matches_pandas_qcut():
    propensities = np.random.default_rng(0).random(500)
    expected = pd.qcut(propensities, 5, labels=False)
    assert np.array_equal(build_propensity_classes(propensities, 5, np.ones(500)).codes, expected)


def test_build_propensity_classes_keeps_equal_propensities_together():
    propensities = np.repeat([0.1, 0.2, 0.3, 0.4], [70, 10, 10, 10])
    codes = pd.Series(build_propensity_classes(propensities, 3, np.ones(100)).codes)
    assert (codes.groupby(propensities).nunique() == 1).all()
    assert 1 < codes.nunique() <= 3


def test_nonbinding_cap_does_not_change_the_bootstrap_standard_error():
    methods = {"plain": {"bootstrap": 30}, "capped": {"bootstrap": 30, "trim": 1.2}}
    uncapped, capped = simulate_estimates(make_study(methods), 1)["replicate_standard_error"]
    assert capped == pytest.approx(uncapped, rel=1e-12)


def simulate_bootstrap_results(design, fraction):
    study = make_study(
        {"m": {"response_model": "oracle", "bootstrap": 300}},
        frame=make_households(600),
        design=design | {"expected_fraction": fraction},
        estimands=["mean", "total"],
    )
    return [simulate_replication(study, index).results["m"] for index in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design["kind"])
def test_bootstrap_matches_linearization_at_a_small_sampling_fraction(design):
    results = simulate_bootstrap_results(design, 0.1)
    ratios = [result.replicate_standard_errors / result.standard_errors for result in results]
    np.testing.assert_allclose(np.mean(ratios, axis=0), 1, atol=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design["kind"])
def test_bootstrap_matches_the_single_stage_formula_at_a_large_sampling_fraction(design):
    """One finite population correction serves for sampling and response, which is conservative."""
    to_formula, to_linearization = [], []
    for result in simulate_bootstrap_results(design, 0.7):
        errors, sample = result.replicate_standard_errors, result.replicate_variance.sample
        variances = compute_between_psu_variance(sample, compute_linearized_values(result))
        to_formula.append(errors / np.sqrt(variances))
        to_linearization.append(errors / result.standard_errors)
    np.testing.assert_allclose(np.mean(to_formula, axis=0), 1, atol=0.08)
    assert (np.mean(to_linearization, axis=0) > 0.92).all()


def test_both_standard_errors_reflect_the_variance_reduction_from_cells():
    """Cells that explain the outcome remove all the variance of response."""
    methods = {
        "full": {"full_sample": True},
        "cells": {"response_model": "cells", "bootstrap": 300},
    }
    options = {
        "outcomes": {"y": {"expression": "female + (region == 'west')"}},
        "response": {"rate": 0.4},
    }
    options |= {"population": {"covariates": ["region", "female"]}, "frame": make_households(8000)}
    rows = simulate_estimates(make_study(methods, **options), 3).groupby("method")
    expected = rows["standard_error"].mean()["full"]
    assert rows["replicate_standard_error"].mean()["cells"] == pytest.approx(expected, rel=0.1)
    assert rows["standard_error"].mean()["cells"] == pytest.approx(expected, rel=1e-9)
