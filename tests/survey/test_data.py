"""Survey data that is built from plain arrays, and its replicates."""

import numpy as np
import pytest

from nrsim.survey.data import SurveyData


@pytest.fixture
def data():
    return SurveyData.from_arrays(
        weights=np.array([1.0, 2, 3, 4, 5]),
        responded=np.array([True, False, True, True, False]),
        outcomes={"y": np.array([10, np.nan, 30, 40, 50]), "flag": np.array([0, 9, 1, 1, 9])},
        covariates={"age": np.array([21.0, 22, 23, 24, 25]), "size": np.ones(5)},
    )


def test_from_arrays_keeps_outcomes_only_for_respondents(data):
    [phase] = data.phases
    assert data.outcomes.tolist() == [[10, 30, 40], [0, 1, 1]]
    assert data.outcome_is_binary == (False, True)
    assert data.respondent_indices.tolist() == [0, 2, 3]
    assert phase.fielded_cases.covariates.values.shape == (5, 2)
    assert phase.eligible_respondents.covariates.values[:, 0].tolist() == [21, 23, 24]
    assert data.sample.degrees_of_freedom == 4


def test_from_arrays_accepts_no_covariates():
    data = SurveyData.from_arrays(np.ones(2), np.array([True, False]), {"y": np.ones(2)})
    assert data.phases[0].fielded_cases.covariates.values.shape == (2, 0)


def test_apply_replicate_factors_scales_weights_and_drops_zero_factors(data):
    replicate = data.apply_replicate_factors(np.array([0, 2, 1, 0.5, 0]))
    [phase] = replicate.phases
    assert replicate.sample.weights.tolist() == [4, 3, 2]
    assert phase.responded.tolist() == [False, True, True]
    assert phase.eligible_respondents.replicate_factors.tolist() == [1, 0.5]
    assert replicate.outcomes[0].tolist() == [30, 40]
    assert replicate.respondent_indices.tolist() == [1, 2]
    assert replicate.get_full_sample_respondent_indices(data).tolist() == [2, 3]
