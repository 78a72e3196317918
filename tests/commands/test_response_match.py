"""The comparison of simulated and real response rates that `check` prints."""

import pandas as pd
import pytest

import nrsim
from nrsim.commands.response_match import COMPARISON_COLUMNS, format_response_match
from tests.simulation.fitted_studies import LOGISTIC_FIT, get_real_sample, make_fitted_study


def test_format_response_match_shows_denominator_of_z():
    table = pd.DataFrame([("s", "", "few", 12, 1.0, 0.0, 0.9, -1.25)], columns=COMPARISON_COLUMNS)
    _, displayed = format_response_match(table)
    assert "8.0%" in displayed.to_numpy()


def test_response_match_agrees_under_correct_model(tmp_path):
    comparison = nrsim.check(make_fitted_study(tmp_path)).response_match
    assert comparison.z.abs().max() < 3
    # This subgroup is one stratum with equal weights, so the textbook formulas apply.
    south = get_real_sample().query("region == 'south'")
    [row] = comparison.query("group == 'region=south'").itertuples()
    assert (row.asked, row.real) == (len(south), pytest.approx(south.done.mean()))
    assert row.standard_error == pytest.approx(south.done.sem())
    assert row.simulated == pytest.approx(row.real, abs=row.standard_error)


def test_response_match_detects_omitted_covariate(tmp_path):
    result = nrsim.check(make_fitted_study(tmp_path, LOGISTIC_FIT | {"covariates": ["region"]}))
    worst_row = result.response_match.iloc[0]
    assert "age" in worst_row.group
    assert abs(worst_row.z) > 20
    assert worst_row.group in repr(result)
