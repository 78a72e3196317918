"""The covariate encoders, against dense matrices built with pandas."""

import numpy as np
import pandas as pd
import pytest

from nrsim.survey.models.encoding import MIN_ROWS_TO_SORT, DesignEncoder, OneHotEncoder
from tests.survey.models.samples import make_synthetic_sample, make_training_data


def make_edge_case_sample(seed, size=200):
    """Return training data and its frame, with constant columns and a unique last category."""
    frame, target, weights = make_synthetic_sample(seed, size)
    frame = frame.assign(
        side=np.random.default_rng(seed).choice(["left", "right"], size),
        date=2e9 + np.arange(size) % 7,
        constant_number=0.1,
        constant_category="one",
        all_missing=np.nan,
    )
    frame.loc[size - 1, "group"] = "unseen"
    return make_training_data(frame, target, weights), frame


def build_dense_design(frame, is_training):
    numeric = frame[["band", "amount", "debt", "owner", "date"]]
    centered = (numeric - numeric[is_training].mean()).fillna(0)
    scales = np.where(numeric.columns == "owner", 1, centered[is_training].std(ddof=0))
    is_missing = numeric[["band", "amount"]].isna()
    dummies = pd.get_dummies(frame[["group", "side"]])
    training_dummies = dummies.loc[:, dummies[is_training].any()]
    return np.column_stack([np.ones(len(frame)), centered / scales, is_missing, training_dummies])


@pytest.mark.parametrize("seed", range(5))
def test_design_encoder_products_match_dense_array(seed):
    sample, frame = make_edge_case_sample(seed)
    is_training = np.arange(len(frame)) < 150
    matrix = DesignEncoder.fit(sample.covariates.take(is_training)).transform(sample.covariates)
    dense = build_dense_design(frame, is_training)
    rng = np.random.default_rng(seed)
    square = rng.normal(size=(matrix.column_count, matrix.column_count))
    vectors = rng.normal(size=(3, len(dense)))
    for actual, expected in [
        (matrix.take(np.array([5, 199])) @ square, dense[[5, 199]] @ square),
        (matrix @ square[0], dense @ square[0]),
        (matrix @ square[:, :3], dense @ square[:, :3]),
        (vectors[0] @ matrix, vectors[0] @ dense),
        (vectors @ matrix, vectors @ dense),
        (matrix.compute_gram(sample.weights), dense.T * sample.weights @ dense),
        (matrix.compute_quadratic_forms(square), np.diag(dense @ square @ dense.T)),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9, strict=True)


@pytest.mark.parametrize("size", [200, 2 * MIN_ROWS_TO_SORT + 2])
def test_one_hot_encoder_matches_get_dummies(size):
    sample, frame = make_edge_case_sample(0, size)
    encoder = OneHotEncoder(sample.take(np.arange(size - 1)), sample.covariates)
    group, side = (pd.get_dummies(frame[name]) for name in ("group", "side"))
    numeric = frame[["band", "amount", "debt", "owner"]]
    expected = np.column_stack([group.drop(columns="unseen"), numeric, side, frame["date"]])
    np.testing.assert_array_equal(encoder.to_dense(sample.covariates), expected)

    odd_rows = np.arange(1, size, 2)
    matrix, row_order = encoder.to_sparse(sample.covariates, odd_rows)
    np.testing.assert_array_equal(np.sort(row_order), odd_rows)
    np.testing.assert_array_equal(matrix.toarray(), expected[row_order].astype(np.float32))
    # Only indicators omit their zeros: xgboost would read a number's absent zero as missing.
    entry_counts = np.bincount(matrix.indices)
    debt_column = len(group.columns) + 1
    assert entry_counts[debt_column] == len(odd_rows)
    assert entry_counts[debt_column + 1] == frame["owner"][odd_rows].sum()
