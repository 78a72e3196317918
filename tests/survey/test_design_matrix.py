"""The products of a `DesignMatrix`, against those of the equivalent dense array."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from nrsim.survey import design_matrix
from nrsim.survey.design_matrix import DesignMatrix


def make_matrix(rng, row_count, category_counts, continuous_count):
    """Return a random `DesignMatrix` and the equivalent dense array."""
    codes = [rng.integers(count, size=row_count) for count in category_counts]
    values = rng.normal(size=(continuous_count, row_count))
    indicators = [np.eye(count)[code] for count, code in zip(category_counts, codes, strict=True)]
    dense = np.hstack([*indicators, values.T])
    return DesignMatrix.from_codes(codes, category_counts, values), dense


@pytest.mark.parametrize("by_household", [False, True])
@pytest.mark.parametrize("continuous_counts", [(0, 0), (0, 2), (3, 0), (3, 1)])
def test_design_matrix_products_match_dense_array(continuous_counts, by_household, monkeypatch):
    monkeypatch.setattr(design_matrix, "BLOCK_VALUE_COUNT", 800)
    rng = np.random.default_rng(1)
    row_count = 4146
    x, dense_x = make_matrix(rng, row_count, [3, 5, 2], continuous_counts[0])
    z, dense_z = make_matrix(rng, row_count, [1, 4], continuous_counts[1])
    if by_household:
        household_ids = rng.integers(900, size=row_count)
        shares = csr_array((rng.random(row_count), (household_ids, range(row_count))))
        x, z = x.average_by_household(shares), z.average_by_household(shares)
        dense_x, dense_z = shares @ dense_x, shares @ dense_z
    weights = rng.random((2, len(x)))
    coefficients = rng.normal(size=(2, x.column_count))
    square = rng.normal(size=(x.column_count, x.column_count))
    rows = np.array([7, 0, 7, len(x) - 1])
    for actual, expected in [
        (x.multiply_coefficients(coefficients), coefficients @ dense_x.T),
        (x.multiply_transpose(weights), weights @ dense_x),
        (x.compute_gram(weights[0]), dense_x.T * weights[0] @ dense_x),
        (x.compute_cross_product(z, weights[0]), dense_x.T * weights[0] @ dense_z),
        (x.compute_quadratic_forms(square), (dense_x @ square * dense_x).sum(axis=1)),
        (x.take(rows) @ square, dense_x[rows] @ square),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10, strict=True)
