"""The type I error rate of the rankings. tests/reporting/test_rankings.py has worked examples."""

import numpy as np
import pytest

from nrsim.results.ranking import RankCategory
from tests.results.synthetic_runs import WARNINGS_AS_ERRORS, make_run, read_summary

pytestmark = WARNINGS_AS_ERRORS


@pytest.mark.parametrize("replication_count", [10, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("bias", [0, 1])
def test_rank_methods_separates_equal_methods_at_nominal_rate(tmp_path, replication_count, bias):
    rng = np.random.default_rng(1)
    study_count = 1000
    common_noise = rng.normal(size=(replication_count, 1, study_count))
    noise = common_noise + rng.normal(size=(replication_count, 4, study_count))
    estimates = 10 + noise + bias * np.array([[1], [-1], [1], [-1]])
    ranks = read_summary(make_run(tmp_path, estimates, [10.0] * study_count)).ranks
    for name in ("rmse_category", "bias_category"):
        assert (ranks[name][0] == RankCategory.WORSE).any(axis=0).mean() < 0.06
