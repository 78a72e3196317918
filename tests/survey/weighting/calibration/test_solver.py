"""The solver meets feasible totals within their limits, and suggests limits otherwise."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize

from nrsim.base.errors import MethodError
from nrsim.survey.weighting.calibration.solver import (
    CANDIDATE_LOWER_BOUNDS,
    CANDIDATE_UPPER_BOUNDS,
)
from tests.survey.weighting.calibration.helpers import build_dense_matrix, calibrate_arrays

hypothesis_settings = settings(derandomize=True, deadline=None, max_examples=60)
seeds, distances = st.integers(0, 10**6), st.sampled_from(["raking", "linear", "logit"])


def make_problem(seed, case_count=80):
    rng = np.random.default_rng(seed)
    codes = [np.unique_inverse(rng.integers(0, size, case_count))[1] for size in (2, 6)]
    continuous = [rng.lognormal(size=case_count), rng.normal(size=case_count)]
    return rng, rng.lognormal(2, 0.4, case_count), codes, continuous


def is_feasible(weights, target_weights, x, low, high):
    limits = np.column_stack([weights * low, weights * high])
    return linprog(np.zeros(len(x)), A_eq=x.T, b_eq=x.T @ target_weights, bounds=limits).success


@hypothesis_settings
@given(seeds, distances, st.floats(0.02, 0.5))
def test_solver_meets_feasible_totals_within_bounds(seed, distance, slack):
    rng, weights, codes, continuous = make_problem(seed)
    # These factors lie near the bounds, so that few other weights are feasible.
    target_weights = weights * np.where(
        continuous[1] + rng.normal(0, slack, 80) > 0, 2 - slack, 0.4 + slack
    )
    calibrated = calibrate_arrays(
        weights, target_weights, codes, continuous, distance=distance, bounds=[0.4, 2]
    ).weights
    x = build_dense_matrix(codes, continuous)
    np.testing.assert_allclose(
        calibrated @ x, target_weights @ x, rtol=1e-9, atol=1e-9 * target_weights.sum()
    )
    assert 0.4 - 1e-12 <= (calibrated / weights).min() <= (calibrated / weights).max() <= 2 + 1e-12


@pytest.mark.parametrize("distance", ["raking", "linear"])
def test_capped_and_bounded_weights_match_general_optimizer(distance):
    _, weights, codes, continuous = make_problem(1, 40)
    cap, x = 1.5 * np.median(weights), build_dense_matrix(codes, continuous[:1])[:, 1:]
    target_weights = np.minimum(weights * np.where(continuous[0] > 1, 1.4, 0.8), cap * 0.98)
    result = calibrate_arrays(
        weights,
        target_weights,
        codes,
        continuous[:1],
        distance=distance,
        bounds=[0.3, 1.4],
        cap=1.5,
    )
    loss = {"raking": lambda g: g * np.log(g) - g, "linear": lambda g: (g - 1) ** 2 / 2}[distance]
    optimum = minimize(
        lambda g: weights @ loss(g) / weights.sum(),
        target_weights / weights,
        bounds=[(0.3, min(1.4, cap / weight)) for weight in weights],
        constraints={
            "type": "eq",
            "fun": lambda g: (weights * g - target_weights) @ x / weights.sum(),
        },
        tol=1e-14,
    )
    np.testing.assert_allclose(result.weights, weights * optimum.x, rtol=1e-4)
    assert result.counts["trimmed"] == np.isclose(weights * optimum.x, cap).sum() > 2
    assert result.counts["at_bounds"] == np.isclose(optimum.x, 1.4).sum() > 0


@pytest.mark.parametrize("seed", range(3))
def test_newton_matches_iterative_proportional_fitting(seed):
    rng, weights, codes, _ = make_problem(seed, 200)
    target_weights = weights * rng.lognormal(0, 1, 200) * (1 + codes[0])
    newton = calibrate_arrays(weights, target_weights, codes, bounds=[0, 1e9]).weights
    np.testing.assert_allclose(
        calibrate_arrays(weights, target_weights, codes).weights, newton, rtol=1e-9
    )


def test_solver_meets_nearly_collinear_margins():
    codes = [np.repeat([0, 0, 1, 1], [500, 1, 1, 500]), np.repeat([0, 1, 0, 1], [500, 1, 1, 500])]
    target_weights = np.repeat([1, 4, 0.25, 1], [500, 1, 1, 500])
    np.testing.assert_allclose(
        calibrate_arrays(np.ones(1002), target_weights, codes).weights, target_weights, rtol=1e-6
    )


@pytest.mark.parametrize("distance", ["raking", "linear"])
@pytest.mark.parametrize(
    "recode",
    [
        lambda a, b, _: [a * 1e15, b * 1e-12],
        lambda a, b, _: [a + 1e7, b + a],
        lambda a, b, _: [a, b, a + b, 3 * a],
        lambda a, b, codes: [a, b, codes[0] * 1.0, 0 * a + 0.1, 0 * a],
    ],
    ids=["scaled", "shifted", "repeated", "in the margins"],
)
def test_weights_are_invariant_to_linear_recoding_of_totals(recode, distance):
    rng, weights, codes, continuous = make_problem(2)
    target_weights = weights * rng.lognormal(0, 0.5, 80)
    plain, recoded = (
        calibrate_arrays(weights, target_weights, codes, columns, distance=distance).weights
        for columns in (continuous, recode(*continuous, codes))
    )
    np.testing.assert_allclose(recoded, plain, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_raking_is_invariant_to_scale_of_input_weights(scale):
    rng, weights, codes, continuous = make_problem(3)
    target_weights = weights * rng.lognormal(0, 0.5, 80)
    unscaled, scaled = (
        calibrate_arrays(weights * k, target_weights, codes, continuous).weights for k in (1, scale)
    )
    np.testing.assert_allclose(scaled, unscaled, rtol=1e-8)


@pytest.mark.parametrize("by_household", [False, True])
def test_cap_treats_replicate_factors_as_repeated_rows(by_household):
    rng, weights, codes, continuous = make_problem(4)
    replicate_factors = rng.integers(1, 4, 80)
    household_ids = np.arange(80) // 2 if by_household else None
    replicated = calibrate_arrays(
        weights * replicate_factors,
        weights * replicate_factors,
        codes,
        continuous,
        replicate_factors * 1.0,
        household_ids,
        cap=1.4,
    )
    rows = np.arange(80).repeat(replicate_factors)
    repeated_columns = [[column[rows] for column in group] for group in (codes, continuous)]
    household_ids = household_ids[rows] if by_household else None
    repeated = calibrate_arrays(
        weights[rows], weights[rows], *repeated_columns, household_ids=household_ids, cap=1.4
    )
    assert replicated.counts["trimmed"] > 1
    np.testing.assert_allclose(
        (replicated.weights / replicate_factors)[rows], repeated.weights, rtol=1e-8
    )


def test_by_cluster_gives_equal_weights_from_unequal_inputs():
    rng, weights, codes, continuous = make_problem(5)
    household_ids, x = rng.integers(0, 40, 80), build_dense_matrix(codes, continuous)
    target_weights = rng.uniform(6, 10, 40)[household_ids]
    calibrated = calibrate_arrays(
        weights, target_weights, codes, continuous, household_ids=household_ids
    ).weights
    assert all(np.ptp(calibrated[household_ids == household]) == 0 for household in household_ids)
    np.testing.assert_allclose(calibrated @ x, target_weights @ x)


@settings(hypothesis_settings, max_examples=20)
@given(seeds, distances)
def test_suggested_bounds_are_tightest_by_linear_programming(seed, distance):
    _, weights, codes, continuous = make_problem(seed)
    target_weights, x = weights * np.exp(0.4 * continuous[1]), build_dense_matrix(codes, continuous)
    with pytest.raises(MethodError, match="tightest round bounds") as failure:
        calibrate_arrays(
            weights, target_weights, codes, continuous, distance=distance, bounds=[0.9, 1.1]
        )
    low, high = map(float, re.search(r"\[(.*), (.*)\]", str(failure.value)).groups())
    assert is_feasible(weights, target_weights, x, low, high)
    assert low == 0.9 or not is_feasible(
        weights,
        target_weights,
        x,
        CANDIDATE_LOWER_BOUNDS[CANDIDATE_LOWER_BOUNDS.index(low) - 1],
        high,
    )
    assert high == 1.1 or not is_feasible(
        weights,
        target_weights,
        x,
        low,
        CANDIDATE_UPPER_BOUNDS[CANDIDATE_UPPER_BOUNDS.index(high) - 1],
    )


def test_infeasible_cap_error_suggests_feasible_cap():
    weights, codes = np.ones(10), [np.repeat([0, 1], [9, 1])]
    with pytest.raises(MethodError, match=r"within its cap; the lowest round cap that works is 4$"):
        calibrate_arrays(weights, np.repeat([1, 3.7], [9, 1]), codes, cap=2)


def test_cap_does_not_override_lower_bound():
    weights = np.repeat([1.0, 9.0], [19, 1])
    with pytest.raises(MethodError, match=r"bounds and cap; .* are \[0.3, 2\]"):
        calibrate_arrays(weights, weights, [np.zeros(20, int)], cap=3, bounds=[0.5, 2])


@pytest.mark.parametrize("limits", [{}, {"distance": "logit", "bounds": [0.5, 2]}, {"cap": 3}])
def test_infeasible_total_error_gives_name_and_relative_error(limits):
    target_weights = np.array([-1.0, 1, 3])  # a mean of 3.33, of values up to 3
    with pytest.raises(MethodError, match=r"misses the total of a0 by over [125]0%"):
        calibrate_arrays(np.ones(3), target_weights, continuous=[np.array([1.0, 2, 3])], **limits)


def test_linear_calibration_counts_negative_weights():
    target_weights, continuous = np.array([-1.0, 1, 3]), [np.array([1.0, 2, 3])]
    result = calibrate_arrays(np.ones(3), target_weights, continuous=continuous, distance="linear")
    np.testing.assert_allclose(result.weights, target_weights)
    assert result.counts["negative_weights"] == 1
