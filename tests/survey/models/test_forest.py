"""The random forest's out-of-bag predictions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor

from nrsim.base.errors import MethodError
from nrsim.survey.models.forest import ForestModel
from tests.survey.models.samples import (
    STREAM,
    make_synthetic_sample,
    make_training_data,
    predict_in_sample,
)


def test_forest_matches_scikit_learn_out_of_bag():
    frame, target, _ = make_synthetic_sample(0, 800, is_binary=False, missing_rate=0)
    frame = frame.drop(columns="group")
    settings = {"min_samples_leaf": 20, "max_features": 2, "oob_score": True}
    expected, reseeded = (
        RandomForestRegressor(**settings, random_state=seed).fit(frame, target).oob_prediction_
        for seed in (0, 1)
    )
    actual = predict_in_sample(ForestModel(), make_training_data(frame, target)).values
    assert np.std(actual - expected) < 1.15 * np.std(reseeded - expected) < 0.5 * np.std(expected)


def test_forest_out_of_bag_is_uncorrelated_with_random_household_response():
    rng = np.random.default_rng(0)
    household = np.arange(1500) // 3
    frame = pd.DataFrame(
        {"rent": rng.random(500)[household], "street": rng.integers(150, size=500)[household]}
    ).astype({"street": str})
    training = make_training_data(frame, (rng.random(500) < 0.5)[household], cluster_ids=household)

    def compute_correlation(**settings):
        values = predict_in_sample(ForestModel(trees=30, **settings), training).values
        return np.corrcoef(values, training.target)[0, 1]

    assert abs(compute_correlation()) < 0.12
    assert compute_correlation(out_of_bag=False) > 0.5


def test_forest_with_one_cluster_predicts_only_for_other_clusters():
    frame, target, _ = make_synthetic_sample(0, 100)
    training = make_training_data(frame, target, cluster_ids=np.zeros(100, np.int64))
    with pytest.raises(MethodError, match="too few clusters"):
        predict_in_sample(ForestModel(), training)
    other_cluster = replace(training.covariates, cluster_ids=np.ones(100, np.int64))
    assert np.ptp(ForestModel(trees=3).predict(training, other_cluster, STREAM).values) > 0
