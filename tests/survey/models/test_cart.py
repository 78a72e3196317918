"""CART, against R's rpart and against exhaustive search."""

import numpy as np
import pandas as pd
import pytest

from nrsim.survey.models.cart import CartModel
from tests.survey.models.samples import (
    REAL_COVARIATES,
    count_splits,
    list_class_members,
    load_real_sample,
    make_synthetic_sample,
    make_training_data,
    predict_in_sample,
    run_r_script,
)

RPART_SCRIPT = """
fit <- rpart::rpart(y ~ . - w, d, w, method = 'anova', minbucket = 50, cp = 0, xval = 0)
cat(predict(rpart::prune(fit, cp = 0.01)))
"""


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("name", REAL_COVARIATES)
def test_cart_matches_rpart(shared, tmp_path, name, is_binary):
    """Omit what the two treat differently: missing values, and three or more categories."""
    frame, target, weights = load_real_sample(shared, name, is_binary=is_binary)
    frame = frame.dropna(axis=1)
    frame = frame.loc[:, (frame.dtypes != "category") | (frame.nunique() == 2)]
    prediction = predict_in_sample(CartModel(), make_training_data(frame, target, weights))
    expected = run_r_script(RPART_SCRIPT, frame.assign(y=target, w=weights), tmp_path)
    np.testing.assert_allclose(prediction.values, expected, rtol=1e-9)
    assert len(prediction.classes.neighbor_distances) > 1


def test_cart_categorical_split_matches_exhaustive_search():
    frame, target, weights = make_synthetic_sample(2, is_binary=False)

    def compute_squared_error(goes_left):
        return sum(
            np.cov(target[side], aweights=weights[side], ddof=0) * weights[side].sum()
            for side in (goes_left, ~goes_left)
            if side.any()
        )

    codes = pd.factorize(frame["group"])[0]
    best_split = min((subset >> codes & 1 == 1 for subset in range(32)), key=compute_squared_error)
    training = make_training_data(frame[["group"]], target, weights)
    prediction = predict_in_sample(CartModel(depth=1, min_leaf=1), training)
    assert list_class_members(prediction.classes.codes) == list_class_members(best_split)


def test_cart_cp_is_minimum_r_squared_gain_per_leaf():
    """Neither covariate has a main effect, so only bottom-up pruning can keep the splits."""
    first, second, noise = np.indices((2, 2, 100)).reshape(3, -1)
    # Three more leaves give an R^2 of 1/2.
    target = 1e-9 * ((first ^ second) + noise % 2)
    training = make_training_data(pd.DataFrame({"a": first, "b": second}), target)
    assert [count_splits(CartModel(cp=cp), training) for cp in (0.166, 0.167)] == [3, 0]


def test_cart_separates_values_that_tie_in_float32():
    values = 2e9 + np.arange(200) / 1000
    training = make_training_data(pd.DataFrame({"x": values}), values > values[119])
    rules = predict_in_sample(CartModel(), training).classes.describe_classes()
    assert rules == ["x <= 2000000000.119", "x > 2000000000.119"]
