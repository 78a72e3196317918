"""Model linearizations, against a dense regression and a numerical derivative."""

from dataclasses import replace

import numpy as np
import pytest

from nrsim.survey.design_matrix import DesignMatrix, SparseRows
from nrsim.survey.models.contract import build_contract_dataset
from nrsim.survey.models.linearization import (
    SURROGATE_PENALTY,
    RegressionLinearization,
    SurrogateLinearization,
)
from nrsim.survey.models.regression import LinearModel, LogisticModel
from tests.survey.models.samples import make_synthetic_sample, make_training_data, predict_in_sample


def test_surrogate_linearization_matches_dense_penalized_regression():
    _, training, expected_values = build_contract_dataset(is_binary=True)
    fitted = expected_values[: len(training.target)]
    weights = training.normalized_weights
    region, age, owner, _ = training.covariates.values.T
    is_missing = np.isnan(age)
    age = np.where(is_missing, np.median(np.nan_to_num(age)), age)
    age_sd = np.cov(age, aweights=weights * fitted * (1 - fitted), ddof=0) ** 0.5
    dense = np.column_stack(
        [np.ones(len(age)), region[:, None] == [0, 1, 3], age / age_sd, is_missing, owner]
    )
    no_indicators = SparseRows(None, np.empty(0, np.uint32), np.zeros(len(dense) + 1, np.uint64))
    matrix = DesignMatrix(dense, no_indicators, dense.shape[1])
    penalties = np.append(0, np.full(6, SURROGATE_PENALTY))
    reference = RegressionLinearization(matrix, weights, penalties, fitted, is_weighted=True)
    surrogate = SurrogateLinearization(training, fitted, is_weighted=True)
    gradient = np.random.default_rng(0).normal(size=(2, len(age)))
    np.testing.assert_allclose(
        surrogate.apply_hat_transpose(gradient), reference.apply_hat_transpose(gradient), atol=1e-7
    )


@pytest.mark.parametrize("model", [LogisticModel(), LinearModel()])
def test_regression_linearization_with_missing_values_matches_finite_difference(model):
    training = make_training_data(*make_synthetic_sample(0))
    prediction = predict_in_sample(model, training)
    gradient = np.random.default_rng(0).normal(size=(1, 600))
    perturbed = replace(training, target=training.target + 1e-3 * (np.arange(600) == 5))
    expected = gradient[0] @ (predict_in_sample(model, perturbed).values - prediction.values) / 1e-3
    actual = prediction.linearization.apply_hat_transpose(gradient)[0, 5]
    assert actual == pytest.approx(expected, rel=1e-3)
