"""`check`: its theory against simulation, and the notes that it prints."""

import pytest
from sklearn.linear_model import Ridge

import nrsim
from tests.studies import invoke_cli, make_households, make_study, simulate_estimates


@pytest.mark.slow
def test_check_theoretical_values_match_simulation():
    study = make_study(
        outcomes={"spend": {}}, design={"kind": "pps", "size": "size", "expected_sample": 500}
    )
    result = nrsim.check(study)
    estimates = simulate_estimates(study, 1500)
    scenario = result.scenarios.iloc[0]
    errors = estimates["estimate"] - estimates["truth"]
    assert result.truths["truth"].item() == pytest.approx(make_households()["spend"].mean())
    assert scenario["expected_sample"] == pytest.approx(estimates["sample_size"].mean(), rel=0.005)
    response_rates = 1 / estimates["largest_factor"]
    assert scenario["response_rate"] == pytest.approx(response_rates.mean(), abs=0.004)
    assert result.bias["bias"].item() == pytest.approx(errors.mean(), abs=3.5 * errors.sem())
    assert abs(errors.mean()) > 20 * errors.sem()


def test_check_reports_clipping_hidden_columns_and_failures():
    class FailingRidge(Ridge):
        def fit(self, *args, **kwargs):
            raise ValueError("on purpose")

    study = make_study(
        {
            "<b>": {"response_model": FailingRidge()},
            "raked": {"rake": [["region", "female"]], "bootstrap": 50},
        },
        response={"expression": "0.5 + female", "link": "identity"},
        scenario={"hidden": ["female"]},
    )
    result = nrsim.check(study, reps=7200)
    assert result.scenarios["share_clipped"].item() == make_households()["female"].mean()
    assert result.core_hours == pytest.approx(2 * result.scenarios["seconds"].item())
    assert "do not see female" in str(result)
    assert "raked rakes on region." in str(result)
    assert "<b> failed in s, replication 0: ValueError" in str(result)
    assert "<b>" not in result._repr_html_()


@pytest.mark.slow
def test_check_command_prints_paper_scenarios():
    result = invoke_cli("check", "paper")
    assert result.exit_code == 0
    [mcar_row] = [line.split() for line in result.stdout.splitlines() if "66.8%" in line]
    assert mcar_row[:6] == ["MCAR", "630", "66.8%", "0.668", "0.668", "0.0%"]
    assert "Population: nhis-synthetic" in result.stdout
    assert "core-hours" in result.stdout
