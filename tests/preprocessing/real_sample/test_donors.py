"""Donor pools, against the distributions that they should reproduce."""

import numpy as np
import pytest

from nrsim.preprocessing.real_sample.donors import DonorPools


def draw_values(scores, values, weights):
    rng = np.random.default_rng(1)
    pools = DonorPools.from_scores(scores[:, None], scores[:, None], weights, values, rng)
    recipients = np.arange(len(scores)).repeat(20)
    return values[pools.select_donors(recipients, rng.random(len(recipients)))].reshape(-1, 20)


def test_select_donors_keeps_regression_and_residual_variance():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=3000)
    values = scores + rng.normal(size=3000)
    drawn = draw_values(scores, values, np.ones(3000))
    assert np.polyfit(scores, drawn.mean(axis=1), 1)[0] == pytest.approx(1, abs=0.05)
    assert drawn.var(axis=1, ddof=1).mean() == pytest.approx(1, abs=0.06)


def test_select_donors_does_not_undo_shrinkage_of_scores():
    values = np.random.default_rng(0).normal(size=3000)
    drawn = draw_values(1e-4 * values, values, np.ones(3000))
    assert np.corrcoef(values, drawn.mean(axis=1))[0, 1] < 0.15


def test_select_donors_is_proportional_to_weights():
    values = np.arange(2000) % 2 * 1.0
    assert draw_values(np.zeros(2000), values, 1 + 3 * values).mean() == pytest.approx(
        0.8, abs=0.01
    )
