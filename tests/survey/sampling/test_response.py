"""Response mechanisms against their formulas."""

import numpy as np
import pytest
from scipy.special import expit, logit

from tests.studies import make_builder, make_households, make_study


def build_scenario(**response):
    return make_builder(make_study(response=response)).simulation.scenarios["s"]


def test_compute_propensities_matches_link_formulas():
    age = make_households()["age"]
    logistic = build_scenario(expression="age/30 - 1").responses[0]
    identity = build_scenario(expression="age/30 - 1", link="identity").responses[0]
    np.testing.assert_allclose(logistic.propensities, expit(age / 30 - 1))
    np.testing.assert_allclose(identity.propensities, (age / 30 - 1).clip(0, 1))
    assert identity.clipped_fraction == pytest.approx(((age < 30) | (age > 60)).mean())


@pytest.mark.parametrize("link", ["logit", "identity"])
@pytest.mark.parametrize("rate", [0.02, 0.6, 0.99])
def test_compute_propensities_meets_rate_by_intercept_only(link, rate):
    propensities = build_scenario(expression="age/50", link=link, rate=rate).propensities
    assert propensities.mean() == pytest.approx(rate, abs=1e-10)
    is_unclipped = (propensities > 0) & (propensities < 1)
    predictor = logit(propensities[is_unclipped]) if link == "logit" else propensities[is_unclipped]
    assert np.ptp(predictor - make_households()["age"][is_unclipped] / 50) < 1e-9


def test_household_level_response_is_unanimous_at_mean_propensity():
    scenario = build_scenario(expression="age/30 - 1.5", level="household")
    frame = make_households()
    expected = expit(frame["age"] / 30 - 1.5).groupby(frame["household"]).transform("mean")
    np.testing.assert_allclose(scenario.propensities, expected)
    replication = scenario.run_replication(0, 0)
    household_response_rates = np.bincount(
        replication.sample.psu_indices, replication.is_respondent
    ) / np.bincount(replication.sample.psu_indices)
    assert set(household_response_rates) == {0, 1}


def test_draw_responses_can_depend_on_outcome():
    replication = build_scenario(expression="1 - smokes", link="identity").run_replication(0, 0)
    assert np.array_equal(
        replication.is_respondent, make_households()["smokes"].iloc[replication.sample.rows] == 0
    )
