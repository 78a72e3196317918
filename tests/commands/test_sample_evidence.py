"""The verdict of a study that learns from a sample, from the sample's file to its wording."""

import re

import numpy as np
import pytest

import nrsim
from tests.results.synthetic_runs import normalize_whitespace
from tests.simulation.real_surveys import CELLS, METHODS, make_survey, make_survey_study

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("skip_reports")]


def run_survey_study(directory, *arguments, **options):
    study = make_survey_study(directory, *arguments, **options)
    return nrsim.run(study, directory / "run", reps=60, workers=0, progress=False)


def test_verdict_explains_gain_in_outcome_units_and_names_missed_covariate(tmp_path):
    run = run_survey_study(tmp_path, estimands=["mean", "total"])
    verdict = run.verdict()
    assert (verdict.choice, verdict.rival) == ("switch", "logistic")
    assert 0 < verdict.gain_interval[0] < verdict.gain < verdict.gain_interval[1]
    mean, total = verdict.by_outcome.itertuples()
    # Renters are half of the population and 37% of the respondents, and are higher by 6.
    assert mean.rmse_before == pytest.approx(0.8, abs=0.25)
    assert total.value == pytest.approx(23 * make_survey().w.sum(), rel=0.03)
    assert mean.gain == pytest.approx(100 * (1 - mean.rmse_after / mean.rmse_before))
    assert mean.gain_from_bias > 5 * abs(mean.gain_from_variance)
    sections = dict(verdict.points)
    assert f"is {mean.rmse_before:.2f} with “current”" in sections["What is estimated"]
    assert "“current” misses renter, which predicts both response" in sections["Why"]
    assert "Tables and plots are conditional on the" in normalize_whitespace(run.table())


def test_verdict_prefers_level_rival_that_weights_can_carry(tmp_path):
    robust = {"steps": [CELLS], "estimator": {"kind": "doubly_robust", "model": "linear"}}
    verdict = run_survey_study(
        tmp_path, methods={"current": METHODS["current"], "robust": robust}
    ).verdict()
    assert "cannot carry “robust”" in dict(verdict.points)["Weights"]
    verdict = run_survey_study(tmp_path, methods=METHODS | {"robust": robust}).verdict()
    assert (verdict.choice, verdict.rival) == ("switch", "logistic")


def test_verdict_gives_tipping_point_as_odds_ratio_and_names_undercoverage(tmp_path):
    scenario = {
        "response": {"fit": "ridge", "expression": "gap*smoker"},
        "parameters": {"gap": [0, 0.5, 1]},
    }
    survey = make_survey(renter_effect=2)
    run = run_survey_study(tmp_path, survey, scenario=scenario, outcomes={"smoker": {}})
    sections = dict(run.verdict().points)
    pattern = (
        r"If the odds of responding where smoker is 1 are over (.*) times those of similar cases"
        r" where it is 0 \(that is, gap is above (.*)\), “current” is better\."
    )
    ratio, gap = map(float, re.fullmatch(pattern, sections["Tipping point"]).groups())
    assert ratio == pytest.approx(np.exp(gap), abs=0.06)
    assert "in “s (gap=1)”" in sections["Undercoverage"]


def test_design_unlike_survey_gives_mismatch_in_check_and_verdict(tmp_path):
    scenario = {"design": {"kind": "srs", "expected_sample": 1100}}
    verdict = run_survey_study(tmp_path, scenario=scenario).verdict()
    assert (verdict.choice, verdict.rival, verdict.gain) == ("mismatch", None, None)
    check = nrsim.check(make_survey_study(tmp_path, scenario=scenario))
    assert check.fidelity.set_index("measure").mismatch["Kish's design effect"]
    real = nrsim.weight(make_survey_study(tmp_path), "current").design_effect
    for text in (dict(verdict.points)["Likeness to the real survey"], check.notes[-1]):
        assert text.startswith(f"Kish's design effect is {real:.2f} in the real sample, and 1.0")
        assert 'design = { kind = "from_sample" }' in text


@pytest.mark.parametrize("response", [{"fit": "ridge", "rate": 0.55}, {"rate": 0.5}])
def test_covariate_that_records_fieldwork_gives_mismatch(tmp_path, response):
    survey = make_survey()
    is_unreached = (survey.done == 0) & (survey.index % 3 > 0)
    survey["last_call"] = np.where(is_unreached, "no answer", "contact")
    population = {"covariates": ["region", "renter", "last_call"]}
    verdict = run_survey_study(
        tmp_path, survey, population=population, scenario={"response": response}
    ).verdict()
    assert verdict.choice == "mismatch"
    assert re.search("last_call=no answer is 0.0% .* result of fieldwork", verdict.points[0][1])


def test_response_that_omits_an_interaction_gives_mismatch_in_a_crossed_cell(tmp_path):
    survey = make_survey(psu_count=150)
    is_likely = (survey.region == "north") == (survey.renter == 1)
    survey["done"] = 1 * (np.random.default_rng(0).random(len(survey)) < 0.25 + 0.5 * is_likely)
    survey["y"] = survey.age.where(survey.done == 1) + survey.index % 7
    assert not nrsim.check(make_survey_study(tmp_path, survey)).fidelity.mismatch.any()
    scenario = {"response": {"fit": "logistic", "covariates": ["region"]}}
    fidelity = nrsim.check(make_survey_study(tmp_path, survey, scenario=scenario)).fidelity
    assert re.search(r"region=\w+, renter=", fidelity.measure[fidelity.mismatch].iloc[0])


@pytest.mark.parametrize(
    "scenario",
    [{"hidden": ["renter"]}, {"response": {"fit": "ridge", "expression": "3*renter", "rate": 0.2}}],
)
def test_deliberate_departure_from_survey_is_no_mismatch(tmp_path, scenario):
    survey = make_survey(renter_effect=3)
    study = make_survey_study(tmp_path, survey, scenario=scenario, reference="logistic")
    fidelity = nrsim.check(study).fidelity
    assert "Kish's design effect" in set(fidelity.measure)
    assert not fidelity.mismatch.any()


def test_one_design_like_survey_is_enough_for_no_mismatch(tmp_path):
    designs = {"proposed": {"kind": "srs"}, "today": {"kind": "pps", "size": "1/w"}}
    scenarios = {
        name: {"design": design | {"expected_sample": 1100}, "response": {"fit": "ridge"}}
        for name, design in designs.items()
    }
    assert not nrsim.check(make_survey_study(tmp_path, scenarios=scenarios)).fidelity.mismatch.any()


def test_estimate_that_calibration_fixes_counts_as_tenfold_gain(tmp_path):
    methods = {"current": METHODS["current"], "raked": {"rake": ["renter"]}}
    verdict = run_survey_study(
        tmp_path, methods=methods, outcomes={}, statistics={"renters": "mean(renter)"}
    ).verdict()
    assert verdict.gain == pytest.approx(100 * (1 - 10**-0.5))


def test_rival_with_respondent_only_margin_is_inconclusive_and_not_stay(tmp_path):
    survey, population = make_survey(renter_effect=0), {"respondent_only": ["smoker"]}
    steps = METHODS["logistic"]["steps"]
    methods = {
        "current": {"steps": steps},
        "raked": {"steps": [*steps, {"kind": "calibrate", "margins": ["smoker"]}]},
    }
    survey["y"] -= 6 * survey.renter
    verdict = run_survey_study(tmp_path, survey, population=population, methods=methods).verdict()
    assert verdict.gain_interval[1] < 10
    assert verdict.choice == "inconclusive"
    assert "Only “raked” calibrates to “smoker”" in dict(verdict.points)["Not compared"]


def test_run_without_sample_file_keeps_its_verdict(tmp_path):
    study = make_survey_study(tmp_path)
    options = {"reps": 60, "workers": 0, "progress": False}
    expected = nrsim.run(study, tmp_path / "run", **options).verdict()
    (tmp_path / "survey.parquet").unlink()
    assert nrsim.run(study, tmp_path / "run", **options).verdict() == expected
    assert nrsim.replay(tmp_path / "run", replicate=3).matches
