"""Missing values, unweighted fits and cross-fitting, in every kind of model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor

from nrsim.survey.models.boosting import BoostingModel
from nrsim.survey.models.contract import build_contract_dataset
from nrsim.survey.models.forest import ForestModel
from nrsim.survey.models.plugin import PluginModel
from nrsim.survey.models.regression import LogisticModel
from tests.studies import MODEL_KINDS
from tests.survey.models.samples import STREAM, make_training_data, predict_in_sample

FITTED_KINDS = [kind for kind in MODEL_KINDS if kind != "oracle"]


@pytest.mark.parametrize("other_values", [[1], [1, 2], [-1, 1]])
@pytest.mark.parametrize("kind", FITTED_KINDS)
def test_predict_distinguishes_zero_from_missing(kind, other_values):
    values = np.repeat([np.nan, 0, *other_values], 100)
    training = make_training_data(pd.DataFrame({"x": values}), np.isnan(values))
    model = MODEL_KINDS[kind](folds=0)
    predictions = predict_in_sample(model, replace(training, is_binary=False)).values
    assert predictions[0] > 0.95
    assert abs(predictions[100]) < 0.05


@pytest.mark.parametrize("kind", FITTED_KINDS)
def test_predict_unweighted_equals_fit_with_equal_weights(kind):
    covariates, training, _ = build_contract_dataset(is_binary=True, size=600)
    settings = {"trees": 20} if kind == "forest" else {}
    unweighted_model = MODEL_KINDS[kind](weighted=False, **settings)
    unweighted = unweighted_model.predict(training, covariates, STREAM).values
    model = MODEL_KINDS[kind](**settings)
    equally_weighted = replace(training, weights=np.ones(400))
    assert np.array_equal(unweighted, model.predict(equally_weighted, covariates, STREAM).values)
    assert not np.allclose(unweighted, model.predict(training, covariates, STREAM).values)


@pytest.mark.parametrize(
    "model",
    [
        BoostingModel(),
        PluginModel(estimator=RandomForestRegressor(3)),
        LogisticModel(folds=4),
        ForestModel(trees=20),
    ],
)
def test_cross_fitted_prediction_is_independent_of_same_cluster_targets(model):
    covariates, training, _ = build_contract_dataset(is_binary=False, size=300)
    before = model.predict(training, covariates, STREAM).values
    shift = np.where(training.covariates.cluster_ids == 7, 100, 0)
    after = model.predict(
        replace(training, target=training.target + shift), covariates, STREAM
    ).values
    in_cluster = covariates.cluster_ids == 7
    assert np.array_equal(before[in_cluster], after[in_cluster])
    assert (before != after).mean() > 0.02
