"""The contract that every statistic and estimator must meet."""

import numpy as np
import pytest

from nrsim.survey.estimation.statistics import Statistic
from nrsim.survey.method import apply_method
from tests.studies import make_study, simulate_estimates, simulate_replication
from tests.survey.weighting.helpers import (
    compute_linearized_values,
    differentiate_numerically,
)

EXAMPLES = {
    "total": "total(spend, where=degree)",
    "mean": "mean(spend * age, where=female)",
    "median": "median(spend)",
    "quantile": "quantile(spend, 0.9, where=age > 40)",
    "slope": "slope(spend, age, degree)",
    "arithmetic": "log(total(spend)/total(age)) - sqrt(mean(smokes))**3 * -abs(exp(mean(degree)))",
}
UNSCALED_STEPS = [{"kind": "nonresponse", "model": "logistic", "scale": False}]
METHODS = {
    "weighted": {"response_model": "logistic"},
    "unscaled": {"steps": UNSCALED_STEPS},
    "prediction": {"estimator": {"kind": "prediction", "model": "linear"}},
    "prediction by cells": {
        "estimator": {"kind": "prediction", "model": "cells", "covariates": ["female"]}
    },
    "doubly robust": {
        "steps": UNSCALED_STEPS,
        "estimator": {"kind": "doubly_robust", "model": "logistic", "covariates": ["age"]},
    },
    "doubly robust, calibrated": {
        "rake": ["region"],
        "estimator": {"kind": "doubly_robust", "model": "linear"},
    },
}
OPTIONS = {
    "outcomes": {"spend": {}, "smokes": {}},
    "domains": ["region", "degree"],
    "population": {"respondent_only": ["degree"]},
}


def test_every_statistic_has_an_example():
    assert set(Statistic.get_kinds()) == set(EXAMPLES) - {"arithmetic"}


@pytest.mark.parametrize("method", ["weighted", "doubly robust"])
def test_census_with_full_response_gives_true_value_and_zero_error(method):
    benchmark = {"full_sample": True, "estimator": METHODS[method].get("estimator")}
    census = {"kind": "census", "weight": "size"}
    rows = simulate_estimates(
        make_study({"m": benchmark}, design=census, statistics=EXAMPLES, **OPTIONS), 1
    )
    assert set(EXAMPLES) < set(rows["outcome"])
    np.testing.assert_allclose(rows["estimate"], rows["truth"], rtol=1e-9)
    assert (rows["standard_error"] <= 1e-9 * abs(rows["truth"])).all()


@pytest.mark.parametrize("name", METHODS)
def test_linearized_values_match_numerical_derivatives(name):
    study = make_study({"m": METHODS[name]}, statistics=EXAMPLES, **OPTIONS)
    method, replication = study.settings.methods["m"], simulate_replication(study)
    smooth_blocks = [
        block
        for block in replication.results["m"].evaluator.blocks
        if not any(leaf.uses_quantiles for leaf in block.statistic.leaf_statistics)
    ]
    result = apply_method(method, replication.fit_caches[False], smooth_blocks)
    values = compute_linearized_values(result)
    direction = np.random.default_rng(0).normal(size=values.shape[1])
    expected = differentiate_numerically(method, result, direction)
    norms = np.linalg.norm(values, axis=1) + 1e-6
    np.testing.assert_allclose(values @ direction / norms, expected / norms, atol=1e-3)
