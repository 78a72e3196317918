"""Dense and factored influence matrices, against direct numpy expressions."""

import numpy as np
import pytest

from nrsim.survey.variance import influence
from nrsim.survey.variance.influence import FactoredInfluence


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("factored", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_influence_operations_match_numpy(seed, factored):
    rng = np.random.default_rng(seed)
    case_count, class_count = rng.integers(1, 200), rng.integers(1, 30)
    domain_indices = np.sort(rng.choice(12, rng.integers(1, 10), replace=False))
    domain_codes, class_codes = (
        rng.integers(12, size=case_count),
        rng.integers(class_count, size=case_count),
    )
    (y, w), (a, b) = rng.normal(size=(2, case_count)), rng.normal(size=(2, len(domain_indices), 1))
    if seed % 4 == 0:
        a[0] = np.nan  # As for an empty domain.
    indicators, dense = (
        influence.build_domain_indicators(domain_codes, domain_indices, factored=factored),
        domain_codes == domain_indices[:, None],
    )
    assert isinstance(indicators, FactoredInfluence) == factored
    in_class = class_codes[:, None] == np.arange(class_count)

    matrix = (indicators * y - indicators * a) / b - influence.broadcast_rows(
        indicators, b[:, 0], case_count
    )
    matrix = (matrix + influence.distribute_class_sums(matrix, class_codes, w)) / -w
    dense = (dense * y - a * dense) / b - b
    dense = -(dense + (dense @ in_class)[:, class_codes] * w) / w
    assert_close(matrix, dense)
    assert_close(matrix @ y, dense @ y)
    assert_close(influence.sum_by_class(matrix, class_codes, class_count), dense @ in_class)
    assert_close(influence.sum_weighted_squares(matrix, w**2), dense**2 @ w**2)

    indices = np.flatnonzero(y > 0)
    scattered = influence.scatter_columns(
        influence.gather_columns(matrix, indices), indices, case_count
    )
    assert_close(matrix + scattered, dense * (1 + (y > 0)))

    groups, weights = rng.integers(3, size=class_count), rng.random(class_count)
    centers = rng.normal(size=(len(domain_indices), 3))
    expected = (dense @ in_class - centers[:, groups]) ** 2 @ weights
    assert_close(
        influence.sum_unit_squares(matrix, class_codes, weights, centers, groups), expected
    )
