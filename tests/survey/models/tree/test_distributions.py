"""The compiled tail probabilities, against scipy."""

import math
from itertools import product

import pytest
from scipy import stats

from nrsim.survey.models.tree.distributions import compute_log_chi_square_tail, compute_log_f_tail

STATISTICS_AND_DFS = list(product([1e-9, 0.3, 1, 3.84, 20, 250, 1300], [1, 2, 3, 8, 49]))


def test_log_chi_square_tail_matches_scipy():
    for statistic, df in STATISTICS_AND_DFS:
        expected = stats.chi2.logsf(statistic, df)
        assert compute_log_chi_square_tail(float(statistic), df) == pytest.approx(
            expected, abs=1e-9
        )
    expected = math.log(2) + stats.norm.logsf(1e5**0.5)
    assert compute_log_chi_square_tail(1e5, 1) == pytest.approx(expected)


@pytest.mark.parametrize("denominator_df", [0.4, 7.0, 180.5, 3e4])
def test_log_f_tail_matches_scipy(denominator_df):
    for statistic, df in STATISTICS_AND_DFS:
        ratio = statistic / df
        if statistic < 1:
            # Near 1, the upper tail of scipy 1.14 is accurate to only eight digits.
            expected = math.log1p(-stats.f.cdf(ratio, df, denominator_df))
        else:
            expected = stats.f.logsf(ratio, df, denominator_df)
        actual = compute_log_f_tail(ratio, float(df), denominator_df)
        assert actual == pytest.approx(expected, abs=1e-8)
