"""Linearized values through two phases, against numerical derivatives in the base weights."""

import numpy as np
import pytest

from tests.multistage_survey import INTERVIEW_STEP, SCREENER_STEP, make_multistage_study
from tests.studies import simulate_replication
from tests.survey.weighting.helpers import (
    compute_linearized_values,
    differentiate_numerically,
)

MODELS = {
    "unweighted cells": {"kind": "cells", "weighted": False},
    "unweighted logistic": {"kind": "logistic", "weighted": False},
}
CELLS = {"model": "cells", "covariates": ["urban"]}
METHODS = {
    "scaling": [],
    "logistic": [SCREENER_STEP, INTERVIEW_STEP],
    "linear": [SCREENER_STEP | {"model": "linear"}],
    "cells": [
        SCREENER_STEP | CELLS,
        INTERVIEW_STEP | CELLS | {"covariates": ["female", "rooms"], "min_respondents": 30},
    ],
    "unweighted": [
        SCREENER_STEP | CELLS | {"model": "unweighted cells"},
        INTERVIEW_STEP | {"model": "unweighted logistic"},
    ],
    "unscaled and floored": [
        SCREENER_STEP | {"scale": False},
        INTERVIEW_STEP | {"floor": 0.65},
    ],
    "one margin between phases": [
        SCREENER_STEP,
        {"kind": "calibrate", "margins": ["female"]},
        INTERVIEW_STEP,
    ],
    "one margin first and last": [
        {"kind": "calibrate", "margins": ["rooms"]},
        SCREENER_STEP,
        {"kind": "calibrate", "margins": [["female", "urban"]]},
    ],
}


@pytest.mark.parametrize("estimand", ["mean", "total"])
@pytest.mark.parametrize("name", METHODS)
def test_linearized_values_match_numerical_derivatives(name, estimand):
    study = make_multistage_study(
        {"m": {"steps": METHODS[name]}}, models=MODELS, estimands=[estimand]
    )
    result = simulate_replication(study).results["m"]
    [values] = compute_linearized_values(result)
    for direction in np.random.default_rng(0).normal(size=(3, len(values))):
        [expected] = differentiate_numerically(study.settings.methods["m"], result, direction)
        assert values @ direction == pytest.approx(expected, abs=1e-5 * np.linalg.norm(values))
